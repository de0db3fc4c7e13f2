"""A pool of worker threads that share task queues, and all stop at the first failure."""

import threading
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Self, TypeVar

_Task = TypeVar("_Task")


class WorkerPool:
    """Leaving the `with` block waits for all threads, and raises the first error of any of them."""

    def __init__(self, on_failure: Callable[[], None] = lambda: None) -> None:
        """`on_failure` is called at each error, to wake threads that are blocked on something slow."""
        self._on_failure = on_failure
        # Events replace `Thread.join`, which after Ctrl-C may return for a running thread in some versions of Python.
        self._done_events: list[threading.Event] = []
        self._errors: list[BaseException] = []

    def start(self, tasks: Iterator[_Task], count: int, make_worker: Callable[[], Callable[[_Task], None]]) -> None:
        """Start `count` threads, each of which calls `make_worker` once. Tasks are started in order."""
        lock = threading.Lock()

        def take() -> _Task | None:
            with lock:
                return None if self._errors else next(tasks, None)

        def run(done: threading.Event) -> None:
            self._done_events.append(done)  # here too, in case Ctrl-C interrupts `start`
            try:
                worker = make_worker()
                for task in iter(take, None):
                    worker(task)
            except BaseException as error:
                self._fail(error)
            finally:
                done.set()

        for _ in range(count):
            done = threading.Event()
            threading.Thread(target=run, args=(done,), name="quantkit-worker").start()
            self._done_events.append(done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error:
            self._fail(error)
        for done in self._done_events:
            while not done.is_set():
                try:
                    done.wait()
                except KeyboardInterrupt as interrupt:  # nothing may write once the caller cleans up
                    self._fail(interrupt)
        if self._errors and not error:
            raise self._errors[0]

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._on_failure()
