"""The one pass of the text through the model, which stops at each layer and ends with the head."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quantkit.architectures.roles import Role, role_of
from quantkit.calibration.observer import Observer
from quantkit.core.errors import CheckpointError
from quantkit.runner.linear import Watcher
from quantkit.runner.lockstep import Turn
from quantkit.runner.memory import BATCH_TOKENS, MAX_BATCHES
from quantkit.runner.model import Runner
from quantkit.runner.views import Matrix


class _Passed(BaseException):
    """Carries an error of the disk out through the runner."""


class Layer(NamedTuple):
    """A layer, or the head, with every window waiting before it."""

    name: str
    module: nn.Module
    matrices: list[int]
    """Those of the observer's that it holds."""
    dry_forwards: Sequence[Callable[[], Any]]
    """Each runs one batch through it and changes nothing."""
    advance: Callable[[], None]
    """Runs all the batches through it for good. Call it once, after any rehearsal."""

    def check_finite(self, observer: Observer) -> None:
        seen = {inputs for index in self.matrices if (inputs := observer.inputs.get(index))}
        if seen and not torch.stack([inputs.squares.sum() for inputs in seen]).isfinite().all():
            raise CheckpointError(
                f"The inputs of a projection in {self.name} are not finite. `quantkit validate --deep` finds damaged "
                "weights; a float16 model may overflow where bf16 would not."
            )


@contextmanager
def watching(runner: Runner, watcher: Watcher | None) -> Iterator[None]:
    before, runner.arithmetic.watcher = runner.arithmetic.watcher, watcher
    try:
        yield
    finally:
        runner.arithmetic.watcher = before


def hidden_bytes(runner: Runner, windows: Tensor) -> int:
    """What the hidden states of all the windows take during the pass."""
    return 2 * windows.numel() * runner.hidden_size * runner.dtype.itemsize


def run_layer_by_layer(
    runner: Runner, windows: Tensor, observer: Observer, visit: Callable[[Layer], None], weight_bytes: int = sys.maxsize
) -> None:
    """One layer's weights are in memory at a time, up to `weight_bytes`, beside the hidden states."""
    names = {module: name for name, module in runner.steps.items()}
    head = runner.head_view
    # The order of float sums decides the last bits, so batches must not depend on the memory limit.
    tokens = max(BATCH_TOKENS[runner.store.device.type], -(-windows.numel() // MAX_BATCHES))
    batches = torch.split(windows, -(-tokens // windows.shape[1]))
    runner.store.capacity_bytes = weight_bytes  # it is cleared after each layer

    def stop_at(name: str, module: nn.Module, matrices: list[int], *calls: Any) -> None:
        visit(Layer(name, module, matrices, *calls))
        for index in matrices:
            observer.inputs.pop(index, None)

    def take_turn(turn: Turn) -> None:
        held = runner.weights_in(name := names[turn.module], turn.module)
        matrices = observer.within(weight for weight in held if role_of(weight) != Role.EMBEDDING)
        dry_forwards = [partial(_on_copies, turn.calls, index) for index in range(len(turn.calls))]
        try:
            stop_at(name, turn.module, matrices, dry_forwards, turn.advance)
        except OSError as error:  # the runner would blame it on the model
            raise _Passed(error) from None

    try:
        with watching(runner, observer.watch):
            hidden = runner.hidden_states(batches, streamed=True, take_turn=take_turn)
    except _Passed as passed:
        raise passed.args[0] from None
    if isinstance(head, Matrix):

        def through_head() -> None:
            for states in hidden:
                observer.watch(states, head, lambda values: None)

        with torch.no_grad():
            stop_at(runner.head_name, runner.head, observer.within(head.weights), [through_head], through_head)


def _on_copies(calls: Sequence["partial[Any]"], index: int) -> Any:
    """A layer may work in place on the hidden states that it is given."""
    call = calls[index]
    return call.func(*tree_map_only(Tensor, Tensor.clone, call.args), **call.keywords)
