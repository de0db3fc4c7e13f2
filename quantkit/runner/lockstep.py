"""Run many forward passes through a model in lockstep, one module at a time, so that each layer is loaded once.

Each pass runs the model's own `forward` on a thread that acts as a coroutine. When the pass calls one of the chosen
modules, its thread pauses, and the main thread makes the call. No tracing is needed: whatever the model passes from
layer to layer arrives unchanged. Only one thread runs at any time.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_Result = TypeVar("_Result")
Caller = Callable[["partial[Any]"], Any]
"""A function that makes a call and returns its result. It may do work of its own before and after."""


class PendingCalls(NamedTuple):
    """The calls to one module that the paused forward passes are waiting on, one call for each pass."""

    module: nn.Module
    calls: list[partial[Any]]
    passes: Sequence[_ForwardPass[Any]]

    @property
    def takes_last_output(self) -> bool:
        """Whether each call's first argument is the first tensor that the pass's previous call returned."""
        outputs = (each.last_output() for each in self.passes)
        pairs = zip(self.calls, outputs, strict=True)
        return all(output is not None and call.args and call.args[0] is output for call, output in pairs)

    def advance(self, caller: Caller = operator.call) -> None:
        """Make the calls, and resume each pass until it reaches the next module."""
        self.calls.clear()  # so that each pass's input is freed as soon as its output exists
        for each in self.passes:
            each.advance(caller)


def first_tensor(output: Any) -> Tensor | None:
    return next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)), None)


class _Cancelled(BaseException):
    """Raised inside a forward pass to unwind it, when its result is no longer wanted."""


class _ForwardPass(threading.Thread, Generic[_Result]):
    result: _Result
    module: nn.Module

    def __init__(self, forward: Callable[[], _Result]) -> None:
        super().__init__(name="quantkit-pass", daemon=True)
        self._forward = forward
        self._requests: SimpleQueue[partial[Any] | BaseException | None] = SimpleQueue()
        self._outputs: SimpleQueue[Any] = SimpleQueue()
        self.request: partial[Any] | None = None
        self.last_output: Callable[[], Tensor | None] = lambda: None

    def run(self) -> None:
        try:
            with torch.no_grad():
                self.result = self._forward()
            self._requests.put(None)
        except BaseException as error:
            self._requests.put(error)

    def wait_for_call(self, module: nn.Module, call: partial[Any]) -> Any:
        self.module = module
        self._requests.put(call)
        if (output := self._outputs.get()) is _Cancelled:
            raise _Cancelled
        return output

    def advance(self, caller: Caller = operator.call) -> None:
        """Make the pending call, or start the thread, and wait until the pass makes its next call or ends."""
        if self.request:
            output, self.request = caller(self.request), None
            hidden = first_tensor(output)
            self.last_output = (lambda: None) if hidden is None else weakref.ref(hidden)
            self._outputs.put(output)
            del output, hidden
        else:
            self.start()
        request = self._requests.get()
        if isinstance(request, BaseException):
            raise request
        self.request = request

    def cancel(self) -> None:
        if self.is_alive():
            self._outputs.put(_Cancelled)
            self.join()


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before:
            module.forward = before


def _paused_forward(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.current_thread()
    call = partial(forward, *args, **kwargs)
    return thread.wait_for_call(module, call) if isinstance(thread, _ForwardPass) else call()


def run_in_lockstep(
    forwards: Sequence[Callable[[], _Result]], modules: Sequence[nn.Module], on_module: Callable[[PendingCalls], None]
) -> list[_Result]:
    """Run `forwards` and return their results, pausing all at each of `modules`. `on_module` must call `advance`."""
    passes = [_ForwardPass(forward) for forward in forwards]
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(replaced_forward(module, partial(_paused_forward, module, module.forward)))
        for each in passes:
            stack.callback(each.cancel)
            each.advance()
        while waiting := [each for each in passes if each.request]:
            calls = [each.request for each in waiting if each.request]
            on_module(PendingCalls(waiting[0].module, calls, waiting))
    return [each.result for each in passes]
