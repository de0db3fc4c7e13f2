"""Threads that share queues of tasks and stop together at the first failure."""

import threading
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Self, TypeVar

_Task = TypeVar("_Task")


class WorkerPool:
    """Leaving the `with` block waits for all threads, and raises the first error of any of them."""

    def __init__(self, on_failure: Callable[[], None] = lambda: None) -> None:
        """`on_failure` is for waking threads that wait on something slow."""
        self._on_failure = on_failure
        # Not `Thread.join`, which after Ctrl-C takes a running thread for finished in some versions of Python.
        self._endings: list[threading.Event] = []
        self._errors: list[BaseException] = []

    def start(self, tasks: Iterator[_Task], count: int, make_worker: Callable[[], Callable[[_Task], None]]) -> None:
        """Start `count` threads, each with a worker of its own. Tasks are begun in order."""
        taking = threading.Lock()

        def take() -> _Task | None:
            with taking:
                return None if self._errors else next(tasks, None)

        def run(ended: threading.Event) -> None:
            self._endings.append(ended)  # here too, in case Ctrl-C cuts `start` short
            try:
                worker = make_worker()
                for task in iter(take, None):
                    worker(task)
            except BaseException as error:
                self._fail(error)
            finally:
                ended.set()

        for _ in range(count):
            ended = threading.Event()
            threading.Thread(target=run, args=(ended,), name="quantkit-worker").start()
            self._endings.append(ended)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error:
            self._fail(error)
        for ended in self._endings:
            while not ended.is_set():
                try:
                    ended.wait()
                except KeyboardInterrupt as interrupt:  # nothing may write once the caller cleans up
                    self._fail(interrupt)
        if self._errors and not error:
            raise self._errors[0]

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._on_failure()
