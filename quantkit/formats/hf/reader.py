"""From the tensors of a folder to a `Checkpoint`. Dtypes and sibling scales decide, never the skip list."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from math import prod

from quantkit.architectures.config import QUANTIZATION_SIDECARS, without_quantization
from quantkit.architectures.embeddings import has_head, ties_embeddings
from quantkit.checkpoint import Activations, Checkpoint, Omission, Weight
from quantkit.dtypes import FLOATS
from quantkit.encodings.dense import dense_weight
from quantkit.encodings.scaled import CODES, FP8, INT8, SCALES, Scaled
from quantkit.errors import CheckpointError
from quantkit.formats.hf import kv_cache
from quantkit.kernels import CHANNEL, TENSOR, Block
from quantkit.source import Source
from quantkit.stored import Shape, StoredTensor

_SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale", ".scale", ".qscale_weight")
_STACK_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale", *_SCALE_SUFFIXES)
_ONLY_WEIGHT_SCALES = ("_scale_inv", "weight_scale", "qscale_weight")
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_FOREIGN = frozenset({"qweight", "weight_packed", "weight_scale_2", "weight_g_idx", "pre_quant_scale"})


@dataclass(frozen=True)
class Declared:
    """What a quantization config says about the tensors."""

    label: str
    blocks: Mapping[str, tuple[Block, ...]] = field(default_factory=dict)
    """The scale layouts that each dtype of codes may have."""
    activations: Activations | None = None
    fp8_cache: bool = True
    """False if the config gives the KV cache another type."""


def main_dtype(tensors: Iterable[tuple[str | None, Shape]]) -> str | None:
    """The float type that holds the most numbers, among tensors given by dtype and shape."""
    counts: Counter[str] = Counter()
    for dtype, shape in tensors:
        if dtype in FLOATS:
            counts[str(dtype)] += prod(shape)
    return max(counts, key=counts.__getitem__, default=None)


def read_checkpoint(source: Source, declared: Declared) -> Checkpoint:
    tensors = dict(source.shards.tensors)
    weights = {
        name: _take_scaled(name, tensors, declared)
        for name, tensor in source.shards.tensors.items()
        if tensor.dtype in (FP8, INT8) and (name.endswith(".weight") or _is_stack(name, tensor))
    }
    attention = [name for name in tensors if name.rpartition(".")[2] in kv_cache.LEAVES]
    kv_scales, dropped = kv_cache.take_kv_scales(tensors, attention, declared.fp8_cache)
    quantized = bool(weights)

    input_scales = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if quantized and leaf.endswith(_INPUT_SCALES):
            input_scales[module if leaf in _INPUT_SCALES else name.rsplit("_", 2)[0]] = tensor
        elif quantized and leaf in ("weight_zero_point", "input_zero_point"):
            dropped.append(Omission(name, "a zero point, which symmetric schemes do not use"))
        else:
            _check_dense(name, leaf, tensor, tensors)
            weights[name] = dense_weight(name, tensor)

    warnings = []
    if declared.blocks and not quantized:
        warnings.append(f"config.json declares {declared.label}, but no weight is quantized.")
    if not source.config:
        warnings.append("There is no config.json, so no engine can load this as a model.")
    generates = "ForCausalLM" in str(source.config.get("architectures"))
    if generates and not ties_embeddings(source.config, weights) and not has_head(weights):
        warnings.append("config.json does not tie the embeddings, yet there is no lm_head: loaders will make one up.")
    side_files = [name for name in source.inventory.side_files if name not in QUANTIZATION_SIDECARS]
    sidecars = sorted({*source.inventory.side_files} - {*side_files})
    dropped += [Omission(name, "it describes the source's quantization") for name in sidecars]
    return Checkpoint(
        format=declared.label,
        config=without_quantization(source.config),
        weights=weights,
        side_files={name: source.folder / name for name in side_files},
        activations=declared.activations,
        input_scales=input_scales,
        kv_scales=kv_scales,
        dropped=[*source.inventory.ignored, *source.shards.stale, *dropped],
        warnings=warnings,
    )


def _is_stack(name: str, tensor: StoredTensor) -> bool:
    return len(tensor.shape) == 3 and not name.endswith("_zero_point")


def _take_scaled(name: str, tensors: dict[str, StoredTensor], declared: Declared) -> Weight:
    """Remove a quantized weight and its scale from `tensors`."""
    codes = tensors.pop(name)
    module = name.removesuffix(".weight")
    if codes.dtype not in declared.blocks:
        if not declared.blocks:
            raise CheckpointError(
                f"{name} is {codes.dtype}, but there is no quantization config to say how it is scaled. "
                "Restore the quantization_config in config.json."
            )
        hint = " (perhaps packed FP4)" if codes.dtype == INT8 else ""
        raise CheckpointError(
            f"{name} is {codes.dtype}{hint}, which {declared.label} does not cover. "
            "`quantkit formats` lists what can be read."
        )
    suffixes = _STACK_SCALE_SUFFIXES if len(codes.shape) == 3 else _SCALE_SUFFIXES
    found = [scale for suffix in suffixes if (scale := module + suffix) in tensors]
    if len(found) != 1:
        fault = f"two scales, {' and '.join(found[:2])}" if found else "no scale beside it"
        raise CheckpointError(f"{module} has {codes.dtype} weights and {fault}. Fetch or export the model again.")

    scales = tensors.pop(found[0])
    if scales.dtype == "U8":
        scales = scales._replace(dtype="F8_E8M0")
    if scales.dtype not in (*FLOATS, "F8_E8M0"):
        raise CheckpointError(f"{found[0]} is {scales.dtype}, where scales are floats or E8M0 exponents.")
    blocks = declared.blocks[codes.dtype]
    fit = _fit(codes.dtype, codes.shape, scales.dtype, scales.shape, blocks)
    if fit is None:
        grids = [list(block.grid((codes.shape[-2], codes.shape[-1]))) for block in blocks if len(codes.shape) > 1]
        raise CheckpointError(
            f"{module} has weights of {list(codes.shape)} and scales of {list(scales.shape)}, but its config "
            f"calls for a matrix with scales of {' or '.join(map(str, grids)) or 'two dimensions'}. "
            "Check the block size or strategy in config.json."
        )
    return Weight(name, codes.shape, fit[0], {CODES: codes, SCALES: scales.reshaped(fit[1])})


@cache
def _fit(
    codes: str, shape: Shape, scale_dtype: str, scale_shape: Shape, blocks: tuple[Block, ...]
) -> tuple[Scaled, Shape] | None:
    """The one encoding that the shapes allow, and the full shape of its scales."""
    if len(shape) not in (2, 3):
        return None
    stack, matrix = shape[:-2], (shape[-2], shape[-1])
    if stack and CHANNEL in blocks:
        blocks = (*blocks, Block(None, 1))  # output channels of a transposed stack
    fits: dict[Shape, tuple[Scaled, Shape]] = {}
    for block in blocks:
        grid = (*stack, *block.grid(matrix))
        squeezed = {TENSOR: (stack, (*stack, 1)), CHANNEL: (grid[:-1],)}.get(block, ())
        # Squeezed, the channel scales of a stack of square matrices could belong to either axis.
        ambiguous = bool(stack) and block == CHANNEL and matrix[0] == matrix[1]
        if scale_shape == grid or (scale_shape in squeezed and not ambiguous):
            extent = tuple(min(size or whole, whole) for size, whole in zip(block, matrix, strict=True))
            fits.setdefault(extent, (Scaled(codes, block, scale_dtype, scale_dtype == "F8_E8M0"), grid))
    return next(iter(fits.values())) if len(fits) == 1 else None


def _check_dense(name: str, leaf: str, tensor: StoredTensor, tensors: Mapping[str, StoredTensor]) -> None:
    """Refuse what would be taken for plain numbers but is not."""
    sibling = name.removesuffix(leaf) + "weight"
    if leaf.endswith(_ONLY_WEIGHT_SCALES) or (leaf == "scale" and len(tensor.shape) == 2 and sibling in tensors):
        beside = f"a weight of {tensors[sibling].dtype}" if sibling in tensors else "no weight"
        raise CheckpointError(
            f"{name} is a weight scale beside {beside}, where FP8 E4M3 or INT8 codes are expected. "
            "If the weight already includes the scale, remove the scale."
        )
    unknown_codes = (leaf == "weight" or leaf.endswith("_blocks")) and tensor.dtype not in (*FLOATS, "F64")
    if leaf in _FOREIGN or unknown_codes or tensor.dtype.startswith("F8_") or tensor.dtype == INT8:
        raise CheckpointError(
            f"{name} ({tensor.dtype}) belongs to a quantization scheme that no installed format reads. "
            "`quantkit formats` lists those that are."
        )
