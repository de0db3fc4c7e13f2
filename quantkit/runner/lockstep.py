"""Takes many forward passes through a model together, one module at a time.

Each pass runs the model's own `forward` on a thread that serves only as a stack. Whenever it calls one of the
chosen modules it waits, and the calling thread makes the call. Whatever a model hands from layer to layer
therefore arrives as it always does, and only one thread is ever at work.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

import torch

_Result = TypeVar("_Result")


class Turn(NamedTuple):
    """All the passes, waiting to call one module."""

    module: torch.nn.Module
    calls: list[partial[Any]]
    advance: Callable[[], None]
    """Makes the calls, and lets each pass run on to its next."""


class _Abandoned(BaseException):
    """Unwinds a pass whose result is no longer wanted."""


class _Pass(threading.Thread, Generic[_Result]):
    result: _Result
    module: torch.nn.Module

    def __init__(self, work: Callable[[], _Result]) -> None:
        super().__init__(name="quantkit-pass", daemon=True)
        self._work = work
        self._requests: SimpleQueue[partial[Any] | BaseException | None] = SimpleQueue()
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self.request: partial[Any] | None = None

    def run(self) -> None:
        try:
            with torch.no_grad():
                self.result = self._work()
            self._requests.put(None)
        except BaseException as error:
            self._requests.put(error)

    def ask(self, module: torch.nn.Module, call: partial[Any]) -> Any:
        self.module = module
        self._requests.put(call)
        if (answer := self._answers.get()) is _Abandoned:
            raise _Abandoned
        return answer

    def advance(self) -> None:
        """Make the call that it waits for, and let it run on to its next one or to its end."""
        if self.request:
            self._answers.put(self.request())
            self.request = None
        else:
            self.start()
        request = self._requests.get()
        if isinstance(request, BaseException):
            raise request
        self.request = request

    def abandon(self) -> None:
        if self.is_alive():
            self._answers.put(_Abandoned)
            self.join()


@contextmanager
def replaced_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before:
            module.forward = before


def _forward_in_turn(module: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.current_thread()
    call = partial(forward, *args, **kwargs)
    return thread.ask(module, call) if isinstance(thread, _Pass) else call()


def _advance(passes: Sequence[_Pass[Any]], calls: list[partial[Any]]) -> None:
    calls.clear()  # so that each pass's input is freed as its output is made
    for each in passes:
        each.advance()


def in_lockstep(
    works: Sequence[Callable[[], _Result]], modules: Sequence[torch.nn.Module], take_turn: Callable[[Turn], None]
) -> list[_Result]:
    """Do all `works`, so that each calls one of `modules` before any calls the next. `take_turn` must advance them."""
    passes = [_Pass(work) for work in works]
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(replaced_forward(module, partial(_forward_in_turn, module, module.forward)))
        for each in passes:
            stack.callback(each.abandon)
            each.advance()
        while waiting := [each for each in passes if each.request]:
            calls = [each.request for each in waiting if each.request]
            take_turn(Turn(waiting[0].module, calls, partial(_advance, waiting, calls)))
    return [each.result for each in passes]
