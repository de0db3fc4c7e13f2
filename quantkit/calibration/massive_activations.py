"""Find the MLPs that add or cancel a massive activation, which is what makes a token an attention sink.

Such an MLP writes a vector that is hundreds of times longer than the residual stream, so it amplifies the rounding of
its inputs as much. SmoothQuant cannot help, since its factors are for channels and these outliers belong to tokens.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantkit.architectures.roles import Role, is_dense_mlp, role_of
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.runner.lockstep import PendingCalls, first_tensor
from quantkit.runner.model import Runner
from quantkit.runner.store import opened_store

_WINDOWS, _CONTEXT = 4, 128  # sinks form at a window's first token and at its first delimiters
_MASSIVE = 50.0  # times the median token's norm; sinks reach 80 to 1,500 in SmolLM2 and Granite, and other tokens 11
_LEAST_SHARE = 0.1  # of the sink's largest norm, that a layer must add or take away
_LEAST_RATIO = 4.0  # to the layer's median update, since late layers add much to every token


class _Norms(NamedTuple):
    """The L2 norms of one layer's outputs, and of what it added to its inputs, for each token."""

    layer: nn.Module
    outputs: Tensor
    updates: Tensor


def find_sink_mlps(checkpoint: Checkpoint, windows: Tensor, device_name: str) -> set[str]:
    """Run the start of some windows through the model, and return the projections of those MLPs, by module name."""
    found: list[_Norms] = []

    def measure(layer: nn.Module, call: "partial[Any]") -> Any:
        before = first_tensor(call.args)
        before = None if before is None else before.to(torch.float32, copy=True)  # a layer may change it in place
        after = first_tensor(output := call())
        if mlps[layer] and before is not None and after is not None and before.shape == after.shape:
            found.append(_Norms(layer, *(each.norm(dim=-1) for each in (after.float(), after - before))))
        return output

    def on_module(pending: PendingCalls) -> None:
        pending.advance(partial(measure, pending.module))

    with opened_store(device_name) as (_, store):
        runner = Runner("the source", checkpoint, store, weights_only=True, cpu_bf16=True)
        mlps = {each: _mlp_modules(runner.weights_in(name, each)) for name, each in runner.sequential_targets.items()}
        runner.hidden_states([windows[:_WINDOWS, :_CONTEXT]], streamed=True, on_module=on_module)
    alike = [each for each in found if each.outputs.shape == found[0].outputs.shape]  # an encoder's may differ
    return {module for layer in _moving_sinks(alike) for module in mlps[layer]}


def _mlp_modules(layer: list[Weight]) -> list[str]:
    """A layer with experts has none, because engines may load its shared and routed experts as one module."""
    has_experts = any(role_of(weight) in (Role.ROUTER, Role.EXPERT) for weight in layer)
    return [] if has_experts else [weight.module for weight in layer if is_dense_mlp(weight)]


def _moving_sinks(layers: list[_Norms]) -> set[nn.Module]:
    if not layers:
        return set()
    is_sink = torch.stack([each.outputs > _MASSIVE * each.outputs.median() for each in layers]).any(0)
    least = _LEAST_SHARE * torch.stack([each.outputs for each in layers]).amax(0)
    return {
        each.layer
        for each in layers
        if (is_sink & (each.updates > least) & (each.updates > _LEAST_RATIO * each.updates.median())).any()
    }
