"""SmoothQuant: move activation outliers into the weights, with one smoothing factor for each channel.

Dividing a channel by s in the norm or matrix that produces it, and multiplying the columns that read it by s, leaves
the model unchanged, provided that nothing else reads the channel and that everything in between is linear. Mappings
are guessed from module names and then verified: scaling by powers of two must not change the layer's output.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quantkit.architectures.config import integer
from quantkit.architectures.roles import Role, role_of
from quantkit.calibration.layer_pass import Layer, hooking_matmuls
from quantkit.calibration.observer import InputStats, Observer
from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.names import without_indices
from quantkit.executor.finite import not_finite_error
from quantkit.formats.hf.kv_cache import has_own_projection
from quantkit.runner.model import Runner
from quantkit.runner.store import cut_rows
from quantkit.runner.views import Matrix

_ATTENTION_OUTPUTS = ("o_proj", "out_proj")
_PRODUCERS = {
    "down_proj": ("up_proj", "gate_up_proj"),
    "w2": ("w3",),
    "o_proj": ("v_proj", "qkv_proj"),
    "out_proj": ("v_proj",),
}
_TOLERANCE = 1e-4  # relative to the norm of what the layer adds to its input
_MIN_TOKENS = 16  # an expert that sees fewer is not smoothed
_CACHED_ELEMENTS = 1 << 17  # on a CPU, larger temporaries cost more in page faults than in arithmetic
_MAX_RATIO = 256.0  # each channel's RMS is clamped to within this ratio of the median, in both directions


class Norm(NamedTuple):
    name: str
    module: nn.Module
    offset: float
    """Offset added to the norm's weight: 1 for Gemma, else 0."""


class SmoothMapping(NamedTuple):
    """A producer whose output channels can be divided by smoothing factors, and the matrices that read them."""

    producer: Norm | int
    """A norm, or the index in `Observer.matrices` of the matrix whose last rows produce the channels."""
    consumers: list[int]
    """The matrices that read the channels. The first sees every token that the others do."""
    channels: Tensor
    """The channel that each consumer column reads. With grouped-query attention, several columns read one channel."""

    @property
    def width(self) -> int:
        return int(self.channels.max()) + 1


def shared_weights(runner: Runner) -> set[str]:
    """Return the names of the weights that several layers use. Such layers cannot be smoothed one by one."""
    holders = Counter(name for layer in runner.weights_by_target() for name in {weight.name for weight in layer})
    return {name for name, count in holders.items() if count > 1}


def may_follow(weight: Weight) -> bool:
    """Whether smoothing may rescale an unquantized weight. A router reads the same channels as its experts."""
    return len(weight.shape) == 2 and role_of(weight) not in (Role.EMBEDDING, Role.HEAD)


def find_mappings(runner: Runner, layer: Layer, observer: Observer, quantized: Container[str]) -> list[SmoothMapping]:
    """Return the mappings into `quantized` weights that a dry forward shows to leave the layer's output unchanged."""
    if not layer.matrices or layer.module is runner.head:
        return []
    expected, residual, mappings = _trace_norms(runner, layer, observer)
    weights = runner.weights_in(layer.name, layer.module)
    mappings = [mapping for mapping in mappings if not _has_unseen_reader(mapping, weights, observer)]
    added = expected[0] - residual if residual is not None and residual.shape == expected[0].shape else expected[0]
    # One batch does not reach every expert, so mappings that differ only in an index are tested together.
    groups: dict[object, list[SmoothMapping]] = defaultdict(list)
    for mapping in (*mappings, *_projection_mappings(runner, layer, observer)):
        consumers = [observer.matrices[index].name for index in mapping.consumers]
        if any(name in quantized for name in consumers):
            groups[isinstance(mapping.producer, Norm), without_indices(consumers[0])].append(mapping)

    def keeps_output(subset: list[SmoothMapping]) -> bool:
        found = _smoothed_outputs(runner, layer, observer, subset)
        return all((a - b).norm() <= _TOLERANCE * added.norm() for a, b in zip(found, expected, strict=True))

    candidates = [mapping for group in groups.values() for mapping in group]
    valid = [candidates] if keeps_output(candidates) else filter(keeps_output, groups.values())
    return [mapping for group in valid for mapping in group]


def _outputs(result: Any) -> list[Tensor]:
    return [leaf.float() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _trace_norms(
    runner: Runner, layer: Layer, observer: Observer
) -> tuple[list[Tensor], Tensor | None, list[SmoothMapping]]:
    """Return the layer's outputs, its input, and a mapping for each norm whose output goes straight into matmuls."""
    norms = {module: name for name, module in layer.module.named_modules(prefix=layer.name) if _looks_like_norm(module)}
    calls: dict[nn.Module, tuple[tuple[Any, ...], Tensor]] = {}
    consumers: dict[nn.Module, list[int]] = {}
    multiplied: set[str] = set()

    def hook_matmul(values: Tensor, operand: Matrix, multiply: Callable[[Tensor], Tensor]) -> Tensor:
        multiplied.update(weight.name for weight in operand.weights)
        identity = values.data_ptr(), values.numel(), values.shape[-1]
        for module, (_, output) in calls.items():
            if (output.data_ptr(), output.numel(), output.shape[-1]) == identity:
                consumers.setdefault(module, []).extend(u.matrix for u in observer.uses(operand) if not u.transposed)
        return multiply(values)

    def save_call(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor):
            calls[module] = args, output

    with ExitStack() as hooks, hooking_matmuls(runner, hook_matmul):
        for module in norms:
            hooks.enter_context(module.register_forward_hook(save_call))
        expected = _outputs(layer.dry_call(0)())
    layer_input = next(iter(_outputs([args for args, _ in calls.values()])), None)
    mappings = []
    for module, matrices in consumers.items():
        args, output = calls[module]
        if matrices and (offset := _weight_offset(module, args, output)) is not None:
            channels = torch.arange(output.shape[-1], device=output.device)
            readers = sorted(set(matrices))
            if any(role_of(observer.matrices[index]) == Role.ROUTER for index in readers):
                idle = (each for each in runner.weights_in(layer.name, layer.module) if each.name not in multiplied)
                readable = (each for each in idle if role_of(each) not in (Role.EXPERT, Role.BIAS))
                if any(each.shape[1:] == (len(channels),) for each in readable):
                    continue  # such as a second router, for image tokens
                readers += _routed_readers(layer, observer, len(channels), readers)
            mappings.append(SmoothMapping(Norm(norms[module], module, offset), readers, channels))
    return expected, layer_input, mappings


def _routed_readers(layer: Layer, observer: Observer, width: int, known: list[int]) -> Iterator[int]:
    """Yield the first projections of all the layer's experts, which read copies of the rows that their router reads."""
    for index in layer.matrices:
        matrix = observer.matrices[index]
        is_first = matrix.module.rpartition(".")[2] not in _PRODUCERS
        if index not in known and is_first and role_of(matrix) == Role.EXPERT and matrix.shape[1] == width:
            yield index


def _looks_like_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 1 and module._parameters.keys() <= {"weight", "bias"}


def _weight_offset(norm: nn.Module, args: tuple[Any, ...], output: Tensor) -> float | None:
    """Return 0 if the norm multiplies by weight, 1 if by 1 + weight, else None. The probes are exact in any dtype."""
    stored = {key: value for key, value in norm._parameters.items() if value is not None}
    if len(args) != 1 or stored["weight"].shape != output.shape[-1:]:
        return None

    def with_weight(value: float) -> Tensor:
        probe = {key: torch.full_like(tensor, value * (key == "weight")) for key, tensor in stored.items()}
        found: Tensor = torch.func.functional_call(norm, probe, args).float()
        return found

    for offset in (0.0, 1.0):
        if not with_weight(-offset).any() and with_weight(2 - offset).allclose(2 * with_weight(1 - offset), atol=1e-6):
            return offset
    return None


def _has_unseen_reader(mapping: SmoothMapping, weights: list[Weight], observer: Observer) -> bool:
    """Whether a norm before attention may also feed an unsmoothed matrix that the test batch does not exercise.

    The indexer of sparse attention is such a matrix: it has no effect until the text is longer than its top-k limit.
    """
    consumers = [observer.matrices[index].name for index in mapping.consumers]
    parent = consumers[0].rsplit(".", 2)[0] + "."
    return ".mlp." not in parent and any(
        "index" in weight.name or (weight.name.startswith(parent) and role_of(weight) in (Role.UNKNOWN, Role.AUXILIARY))
        for weight in weights
        if weight.shape[1:] == (mapping.width,) and weight.name not in consumers
    )


def _projection_mappings(runner: Runner, layer: Layer, observer: Observer) -> Iterator[SmoothMapping]:
    """Yield the candidate mappings from one projection to the next: up to down, and v to o."""
    config, device = runner.checkpoint.config, runner.store.device
    indices = {observer.matrices[index].module: index for index in layer.matrices}
    heads = integer(config, "num_attention_heads") or 1
    groups = heads // (integer(config, "num_key_value_heads") or heads) or 1
    for module, index in indices.items():
        parent, _, leaf = module.rpartition(".")
        columns = observer.matrices[index].shape[1]
        channels = torch.arange(columns, device=device)
        shares_values = leaf == "o_proj" and not has_own_projection(runner.checkpoint, "v_proj")
        if shares_values or (leaf in _ATTENTION_OUTPUTS and runner.checkpoint.kv_scales):
            continue  # stored KV cache scales, or other layers, depend on the unsmoothed values
        if leaf in _ATTENTION_OUTPUTS and (size := columns // heads):
            channels = channels // (size * groups) * size + channels % size
        for producer in (indices.get(f"{parent}.{each}") for each in _PRODUCERS.get(leaf, ())):
            if producer is not None and observer.matrices[producer].shape[0] > channels.max():
                yield SmoothMapping(producer, [index], channels)


def _smoothed_outputs(runner: Runner, layer: Layer, observer: Observer, mappings: list[SmoothMapping]) -> list[Tensor]:
    """Return the outputs of a dry forward in which the mappings are smoothed by test factors."""
    base = 4.0 if runner.dtype == torch.float16 else 256.0  # large enough to trigger any clamp between the modules

    def factors(mapping: SmoothMapping) -> Tensor:
        return base ** (torch.arange(mapping.width, device=mapping.channels.device) % 3 - 1)

    multipliers = {index: factors(mapping)[mapping.channels] for mapping in mappings for index in mapping.consumers}
    divisors: Mapping[object, Tensor] = {mapping.producer: factors(mapping) for mapping in mappings}

    def hook_matmul(values: Tensor, operand: Matrix, multiply: Callable[[Tensor], Tensor]) -> Tensor:
        uses = observer.uses(operand)
        multiplier = next((multipliers[use.matrix] for use in uses if use.matrix in multipliers), None)
        out = multiply(values if multiplier is None else values * multiplier.to(values.dtype))
        for use in uses:
            end = use.first_output + observer.matrices[use.matrix].shape[0]
            if (divisor := divisors.get(use.matrix)) is not None and end <= out.shape[-1]:
                out[..., end - len(divisor) : end] /= divisor.to(out.dtype)
        return out

    with ExitStack() as hooks, hooking_matmuls(runner, hook_matmul):
        for norm, divisor in divisors.items():
            if isinstance(norm, Norm):
                hook = norm.module.register_forward_hook(lambda _, __, out, by=divisor: out / by.to(out.dtype))
                hooks.enter_context(hook)
        return _outputs(layer.dry_call(0)())


@dataclass
class Smoothing:
    columns: dict[int, Tensor] = field(default_factory=dict)
    rows: dict[int, Tensor] = field(default_factory=dict)
    """The factors that multiply the columns and the rows of each matrix, by its index in `Observer.matrices`."""
    vectors: dict[str, tuple[Tensor, float]] = field(default_factory=dict)
    """The factors and offset of norm weights and biases, by name, as `Rescaling` applies them."""


def compute_smoothing(
    mappings: Iterable[SmoothMapping],
    runner: Runner,
    observer: Observer,
    vector_dtypes: Mapping[str, str],
    strength: float,
) -> Smoothing:
    """Choose each mapping's smoothing factors, and return the changes that fold them into the layer's tensors."""
    smoothing = Smoothing()

    def effective(weight: Weight, factors: Tensor, offset: float) -> Tensor:
        """Return the factors that a norm's weight is really divided by, once the result is rounded to its dtype."""
        dtype = torch_dtype(vector_dtypes[weight.name])
        old = runner.store.values(weight, torch.float32) + offset
        new = (old / factors - offset).to(dtype)
        # Keep the old value where the new one does not fit the dtype, or rounds away in Gemma's 1 + weight.
        exact = old / (new.float() + offset)
        usable = (exact / factors - 1).abs() < 0.25
        return torch.where(usable, exact, 1.0)

    for mapping in mappings:
        inputs = observer.inputs.get(mapping.consumers[0])
        norm_weight, bias = _producer_vectors(mapping, runner, observer)
        writable = all(vector.name in vector_dtypes for vector in (norm_weight, bias) if vector)
        if not inputs or inputs.tokens < _MIN_TOKENS or not writable:
            continue
        squares = torch.stack([_column_squares(runner, observer.matrices[index]) for index in mapping.consumers])
        factors = _choose_factors(mapping, inputs, squares.sum(0), strength)
        if isinstance(mapping.producer, Norm):
            assert norm_weight
            padded = factors = effective(norm_weight, factors, mapping.producer.offset)
            smoothing.vectors[norm_weight.name] = 1 / factors, mapping.producer.offset
        else:
            rows = observer.matrices[mapping.producer].shape[0]
            padded = torch.cat([factors.new_ones(rows - len(factors)), factors])
            smoothing.rows[mapping.producer] = 1 / padded
        if bias:
            smoothing.vectors[bias.name] = 1 / padded, 0.0
        smoothing.columns |= dict.fromkeys(mapping.consumers, factors[mapping.channels])
    return smoothing


def _column_squares(runner: Runner, matrix: Weight) -> Tensor:
    squares = torch.zeros(matrix.shape[1], device=runner.store.device)
    elements = runner.store.band_elements if squares.is_cuda else _CACHED_ELEMENTS
    for _, band in runner.store.bands(matrix):
        for top, bottom in cut_rows(band, elements):
            squares += band.rows(top, bottom).decode().square().sum(0)
    if not squares.isfinite().all():
        raise not_finite_error(matrix.name)
    return squares


def _choose_factors(mapping: SmoothMapping, inputs: InputStats, column_squares: Tensor, strength: float) -> Tensor:
    """Return each channel's smoothing factor: its inputs' RMS ** strength / its columns' RMS ** (1 - strength).

    RMS works better than the paper's absmax, which a few tokens decide. Inputs below the median count as the median,
    since a channel that is quiet in this text may be large in another.
    """

    def relative_rms(squares: Tensor) -> Tensor:
        rms = squares.new_zeros(mapping.width).scatter_reduce_(0, mapping.channels, squares, "amax").sqrt()
        return (rms / rms.median().clamp_min(1e-30)).clamp(1 / _MAX_RATIO, _MAX_RATIO)

    return relative_rms(inputs.squares).clamp_min(1) ** strength / relative_rms(column_squares) ** (1 - strength)


def _producer_vectors(
    mapping: SmoothMapping, runner: Runner, observer: Observer
) -> tuple[Weight | None, Weight | None]:
    """Return the producer's weight if it is a norm, and its bias if it has one."""
    if not isinstance(mapping.producer, Norm):
        return None, runner.checkpoint.weights.get(f"{observer.matrices[mapping.producer].module}.bias")
    norm_weight, bias = (runner.views.get(f"{mapping.producer.name}.{leaf}") for leaf in ("weight", "bias"))
    return norm_weight.weights[0] if norm_weight else None, bias.weights[0] if bias else None
