"""Moving outliers from a layer's inputs into its weights, as in SmoothQuant.

Dividing a channel by s where it is made, and multiplying the columns that take it by s, leaves a model as it was, if
nothing else reads the channel and all between is linear in it. Names only suggest where that holds. Each fold is
tried on the layer itself, with powers of two, under which a sound one gives the same output.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quantkit.architectures.config import integer
from quantkit.architectures.roles import Role, role_of
from quantkit.calibration.layer_pass import Layer, watching
from quantkit.calibration.observer import Observer
from quantkit.core.checkpoint import Weight
from quantkit.core.names import without_indices
from quantkit.formats.hf.kv_cache import has_own
from quantkit.runner.model import Runner
from quantkit.runner.views import Matrix

_PRODUCERS = {"down_proj": ("up_proj", "gate_up_proj"), "w2": ("w3",), "o_proj": ("v_proj", "qkv_proj")}
_TOLERANCE = 1e-4  # of what the layer adds to its input


class Norm(NamedTuple):
    name: str
    module: nn.Module
    shift: float
    """It multiplies by its weight plus this."""


class Fold(NamedTuple):
    producer: Norm | int
    """A norm, or the matrix whose last rows make the channels."""
    consumers: list[int]
    channels: Tensor
    """For each column of the consumers. Under grouped queries, several take one."""

    @property
    def width(self) -> int:
        return int(self.channels.max()) + 1


def find_folds(runner: Runner, layer: Layer, observer: Observer) -> list[Fold]:
    if not layer.matrices:
        return []
    expected, given, folds = _rehearse_with_norms(runner, layer, observer)
    held = runner.weights_in(layer.name, layer.module)
    folds = [fold for fold in folds if not _has_unseen_reader(fold, held, observer)]
    added = expected[0] - given if given is not None and given.shape == expected[0].shape else expected[0]
    # One batch does not reach every expert, so those of a kind stand or fall together.
    kinds: dict[object, list[Fold]] = defaultdict(list)
    for fold in (*folds, *_between_projections(runner, layer, observer)):
        kinds[isinstance(fold.producer, Norm), without_indices(observer.matrices[fold.consumers[0]].name)].append(fold)

    def are_sound(some: list[Fold]) -> bool:
        found = _rehearse_folded(runner, layer, observer, some)
        return all((a - b).norm() <= _TOLERANCE * added.norm() for a, b in zip(found, expected, strict=True))

    everything = [fold for kind in kinds.values() for fold in kind]
    sound = [everything] if are_sound(everything) else filter(are_sound, kinds.values())
    return [fold for kind in sound for fold in kind]


def _outputs(result: Any) -> list[Tensor]:
    return [leaf.float() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _rehearse_with_norms(
    runner: Runner, layer: Layer, observer: Observer
) -> tuple[list[Tensor], Tensor | None, list[Fold]]:
    """The layer's outputs and input, and a fold for each norm whose output goes straight into matrices."""
    norms = {module: name for name, module in layer.module.named_modules(prefix=layer.name) if _has_gains(module)}
    calls: dict[nn.Module, tuple[tuple[Any, ...], Tensor]] = {}
    consumers: dict[nn.Module, list[int]] = {}

    def watch(values: Tensor, product: Matrix, multiply: Callable[[Tensor], Tensor | None]) -> Tensor | None:
        for module, (_, output) in calls.items():
            if (output.data_ptr(), output.numel(), output.shape[-1]) == (
                values.data_ptr(),
                values.numel(),
                values.shape[-1],
            ):
                consumers.setdefault(module, []).extend(u.matrix for u in observer.uses(product) if not u.flipped)
        return multiply(values)

    def remember(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor):
            calls[module] = args, output

    with ExitStack() as hooks, watching(runner, watch):
        for module in norms:
            hooks.enter_context(module.register_forward_hook(remember))
        expected = _outputs(layer.dry_forwards[0]())
    given = next(iter(_outputs([args for args, _ in calls.values()])), None)
    folds = []
    for module, matrices in consumers.items():
        args, output = calls[module]
        if matrices and (shift := _shift_of(module, args, output)) is not None:
            channels = torch.arange(output.shape[-1], device=output.device)
            folds.append(Fold(Norm(norms[module], module, shift), sorted(set(matrices)), channels))
    return expected, given, folds


def _has_gains(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 1 and module._parameters.keys() <= {"weight", "bias"}


def _shift_of(norm: nn.Module, args: tuple[Any, ...], output: Tensor) -> float | None:
    """The norm's form, if it is one of the two whose gains can take a divisor. The probes are exact in any dtype."""
    stored = {key: value for key, value in norm._parameters.items() if value is not None}
    if len(args) != 1 or stored["weight"].shape != output.shape[-1:]:
        return None

    def with_weight(value: float) -> Tensor:
        probe = {key: torch.full_like(tensor, value * (key == "weight")) for key, tensor in stored.items()}
        found: Tensor = torch.func.functional_call(norm, probe, args).float()
        return found

    for shift in (0.0, 1.0):
        if not with_weight(-shift).any() and with_weight(2 - shift).allclose(2 * with_weight(1 - shift), atol=1e-6):
            return shift
    return None


def _has_unseen_reader(fold: Fold, held: list[Weight], observer: Observer) -> bool:
    """Whether a matrix that stays as it is may read a norm before attention without a trace in one short batch.

    The indexer of sparse attention does: it has no effect until a text is longer than its limit.
    """
    consumers = [observer.matrices[index].name for index in fold.consumers]
    parent = consumers[0].rsplit(".", 2)[0] + "."
    return ".mlp." not in parent and any(
        "index" in weight.name or (weight.name.startswith(parent) and role_of(weight) in (Role.UNKNOWN, Role.AUXILIARY))
        for weight in held
        if weight.shape[1:] == (fold.width,) and weight.name not in consumers
    )


def _between_projections(runner: Runner, layer: Layer, observer: Observer) -> Iterator[Fold]:
    config, device = runner.checkpoint.config, runner.store.device
    indices = {observer.matrices[index].module: index for index in layer.matrices}
    heads = integer(config, "num_attention_heads") or 1
    groups = heads // (integer(config, "num_key_value_heads") or heads) or 1
    for module, index in indices.items():
        parent, _, leaf = module.rpartition(".")
        columns = observer.matrices[index].shape[1]
        channels = torch.arange(columns, device=device)
        if leaf == "o_proj" and (runner.checkpoint.kv_scales or not has_own(runner.checkpoint, "v_proj")):
            continue  # stored cache scales, or other layers, take the values as they are
        if leaf == "o_proj" and (size := columns // heads):
            channels = channels // (size * groups) * size + channels % size
        for producer in (indices.get(f"{parent}.{each}") for each in _PRODUCERS.get(leaf, ())):
            if producer is not None and observer.matrices[producer].shape[0] > channels.max():
                yield Fold(producer, [index], channels)


def _rehearse_folded(runner: Runner, layer: Layer, observer: Observer, folds: list[Fold]) -> list[Tensor]:
    base = 4.0 if runner.dtype == torch.float16 else 256.0  # enough to run into any clamp on the way

    def divisors(fold: Fold) -> Tensor:
        return base ** (torch.arange(fold.width, device=fold.channels.device) % 3 - 1)

    gains = {index: divisors(fold)[fold.channels] for fold in folds for index in fold.consumers}
    losses: Mapping[object, Tensor] = {fold.producer: divisors(fold) for fold in folds}

    def watch(values: Tensor, product: Matrix, multiply: Callable[[Tensor], Tensor | None]) -> Tensor | None:
        uses = observer.uses(product)
        gain = next((gains[use.matrix] for use in uses if use.matrix in gains), None)
        out = multiply(values if gain is None else values * gain.to(values.dtype))
        for use in uses:
            end = use.first_output + observer.matrices[use.matrix].shape[0]
            if (loss := losses.get(use.matrix)) is not None and out is not None and end <= out.shape[-1]:
                out[..., end - len(loss) : end] /= loss.to(out.dtype)
        return out

    with ExitStack() as hooks, watching(runner, watch):
        for norm, loss in losses.items():
            if isinstance(norm, Norm):
                hook = norm.module.register_forward_hook(lambda _, __, out, by=loss: out / by.to(out.dtype))
                hooks.enter_context(hook)
        return _outputs(layer.dry_forwards[0]())
