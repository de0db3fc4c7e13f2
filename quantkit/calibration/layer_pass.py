"""The layer-by-layer pass: run all the calibration text through one layer at a time, ending with the output head."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quantkit.architectures.roles import Role, role_of
from quantkit.calibration.observer import InputStats, Observer
from quantkit.core.errors import CheckpointError
from quantkit.runner.linear import MatmulHook
from quantkit.runner.lockstep import Caller, PendingCalls
from quantkit.runner.memory import BATCH_TOKENS, MAX_BATCHES
from quantkit.runner.model import Runner
from quantkit.runner.views import Matrix


class _WrappedOSError(BaseException):
    """Carries an `OSError` out through the runner, which would otherwise report it as a fault of the model."""


class Layer(NamedTuple):
    """A layer, or the output head, with every batch paused at its input."""

    name: str
    module: nn.Module
    matrices: list[int]
    """The indices in `Observer.matrices` of the layer's matrices."""
    calls: Sequence["partial[Any]"]
    """The call that each batch is waiting on. The list is emptied when the layer advances."""
    advance: Callable[..., None]
    """Runs every batch through the layer and on to the next, by a `Caller` if one is given. Call it exactly once."""
    takes_last_output: bool = False
    """Whether the hidden states come unchanged from the module before."""

    def dry_call(self, batch: int) -> "partial[Any]":
        """Return a batch's call for a dry forward. Its arguments are copies, since a layer may change them in place."""
        call = self.calls[batch]
        return partial(call.func, *tree_map_only(Tensor, Tensor.clone, call.args), **call.keywords)

    def observed(self, observer: Observer) -> list[InputStats]:
        return [inputs for index in self.matrices if (inputs := observer.inputs.get(index))]

    def check_finite(self, observed: Iterable[InputStats]) -> None:
        stats = set(observed)
        if stats and not torch.stack([inputs.absmax.square().sum() for inputs in stats]).isfinite().all():
            raise CheckpointError(
                f"The inputs of a projection in {self.name} are not finite. `quantkit validate --deep` finds damaged "
                "weights; a float16 model may overflow where bf16 would not."
            )


@contextmanager
def hooking_matmuls(runner: Runner, matmul_hook: MatmulHook | None) -> Iterator[None]:
    before, runner.ops.matmul_hook = runner.ops.matmul_hook, matmul_hook
    try:
        yield
    finally:
        runner.ops.matmul_hook = before


def hidden_bytes(runner: Runner, windows: Tensor) -> int:
    """Return the bytes that the hidden states of all the windows take during the pass."""
    return 2 * windows.numel() * runner.hidden_size * runner.dtype.itemsize


def batches_of(runner: Runner, windows: Tensor) -> Sequence[Tensor]:
    """The order of float sums decides the last bits, so the batch size does not depend on the memory limit."""
    tokens = max(BATCH_TOKENS[runner.store.device.type], -(-windows.numel() // MAX_BATCHES))
    return torch.split(windows, -(-tokens // windows.shape[1]))


def run_layer_by_layer(
    runner: Runner,
    batches: Sequence[Tensor],
    observer: Observer,
    visit: Callable[[Layer], None],
    weight_bytes: int = sys.maxsize,
) -> None:
    """Call `visit` for each layer. Memory holds the hidden states and one layer's weights, up to `weight_bytes`."""
    names = {module: name for name, module in runner.sequential_targets.items()}
    head = runner.views.get(f"{runner.head_name}.weight")  # a reward or embedding model has none
    runner.store.capacity_bytes = weight_bytes  # the store is cleared after each layer

    def visit_layer(name: str, module: nn.Module, matrices: list[int], *calls: Any) -> None:
        visit(Layer(name, module, matrices, *calls))
        for index in matrices:
            observer.inputs.pop(index, None)

    def on_module(pending: PendingCalls) -> None:
        weights = runner.weights_in(name := names[pending.module], pending.module)
        matrices = observer.indices_in(weight for weight in weights if role_of(weight) != Role.EMBEDDING)
        try:
            visit_layer(name, pending.module, matrices, pending.calls, pending.advance, pending.takes_last_output)
        except OSError as error:
            raise _WrappedOSError(error) from None

    try:
        with hooking_matmuls(runner, observer.observe):
            hidden = runner.hidden_states(batches, streamed=True, on_module=on_module)
    except _WrappedOSError as wrapped:
        raise wrapped.args[0] from None
    if isinstance(head, Matrix):

        def observe_head(*, states: Tensor) -> None:
            observer.observe(states, head, lambda values: values)

        def advance(caller: Caller = operator.call) -> None:
            for call in calls:
                caller(call)

        calls = [partial(observe_head, states=states) for states in hidden]
        with torch.no_grad():
            visit_layer(runner.head_name, runner.head, observer.indices_in(head.weights), calls, advance)
