"""Read a Hugging Face folder into a `Checkpoint`.

A weight's dtype and the scales stored with it decide whether it is quantized; the skip list never does.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod

from quantkit.architectures.registry import quirks_of
from quantkit.core.checkpoint import Activations, Checkpoint, InputScale, Omission, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.encoding import Encoding
from quantkit.core.errors import Finding, refusal, refuse
from quantkit.core.stored_tensor import Shape, StoredTensor
from quantkit.encodings.dense import dense_weight
from quantkit.encodings.scaled import CODES, FP8, INT8, SCALES, Scaled
from quantkit.formats.hf import kv_cache
from quantkit.formats.hf.configs import QUANTIZATION_SIDECARS, without_quantization
from quantkit.io.source import Source
from quantkit.kernels.operand import CHANNEL, TENSOR, Block

_SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale", ".scale", ".qscale_weight")
_STACK_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale", *_SCALE_SUFFIXES)
_WEIGHT_SCALE_ENDINGS = ("_scale_inv", "weight_scale", "qscale_weight")
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_STALE_FILES = (*QUANTIZATION_SIDECARS, "quantization_config.json")  # the last is auto-round's copy of its config
_NAMED_WEIGHTS = "transformers_weights"  # the file or index that transformers loads in place of the usual one
_EXPORT_AGAIN = "Fetch or export the model again."
_CHECK_CONFIG = "Check the bits and the group size in the quantization config."
_FOREIGN_LEAVES = frozenset({"qweight", "weight_packed", "weight_scale_2", "weight_g_idx", "pre_quant_scale"})


@dataclass(frozen=True)
class DeclaredScheme:
    """What a quantization config says about the tensors."""

    label: str
    blocks: Mapping[str, tuple[Block, ...]] = field(default_factory=dict)
    """The scale layouts that the config allows, by the dtype of the codes."""
    activations: Activations | None = None
    fp8_cache: bool = True
    """False if the config declares a KV cache that is not FP8."""
    has_config: bool = False
    """True if the source has a quantization config, even when `blocks` is empty."""


def read_checkpoint(
    source: Source, declared: DeclaredScheme, rest: Mapping[str, StoredTensor] | None = None
) -> Checkpoint:
    """Read all the source's tensors, or only the `rest` that remain after a plugin has taken its own."""
    given = source.shards.tensors if rest is None else rest
    tensors = dict(given)
    weights: dict[str, Weight] = {}
    findings = list(_check_named_weights(source))
    for name, tensor in given.items():
        if tensor.dtype in (FP8, INT8) and (name.endswith(".weight") or _is_stack(name, tensor)):
            if isinstance(taken := _take_scaled(name, tensors, declared), Finding):
                findings.append(taken)
            else:
                weights[name] = taken
    kv_scales, dropped = kv_cache.take_kv_scales(tensors, declared.fp8_cache)
    quantized = bool(weights) or len(given) < len(source.shards.tensors)

    input_scales = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if quantized and leaf.endswith(_INPUT_SCALES):
            input_scales[module if leaf in _INPUT_SCALES else name.rsplit("_", 2)[0]] = InputScale(name, tensor)
        elif quantized and leaf in ("weight_zero_point", "input_zero_point"):
            dropped.append(Omission(name, "a zero point, which symmetric schemes do not use"))
        elif quantized and leaf == "input_scale_ub":
            dropped.append(Omission(name, "FBGEMM's bound on the scales of activations"))
        elif fault := _check_unquantized(name, leaf, tensor, tensors):
            findings.append(fault)
        else:
            weights[name] = dense_weight(name, tensor)

    if findings:
        raise refusal(*findings)
    side_files = [name for name in source.inventory.side_files if name not in _STALE_FILES]
    sidecars = sorted({*source.inventory.side_files} - {*side_files})
    dropped += [Omission(name, "it describes the source's quantization") for name in sidecars]
    return Checkpoint(
        format=declared.label,
        config={key: value for key, value in without_quantization(source.config).items() if key != _NAMED_WEIGHTS},
        weights=weights,
        side_files={name: source.folder / name for name in side_files},
        activations=declared.activations,
        input_scales=input_scales,
        kv_scales=kv_scales,
        dropped=[*source.inventory.ignored, *source.shards.stale, *dropped],
    )


def _check_named_weights(source: Source) -> Iterator[Finding]:
    named, inventory = source.config.get(_NAMED_WEIGHTS), source.inventory
    if named and named not in (inventory.index_file, *inventory.shards):
        message = f"config.json has transformers load {named}, but the weights found are {inventory.shards[0]}."
        yield Finding("index-mismatch", _NAMED_WEIGHTS, message, f"Remove the other weights, or {_NAMED_WEIGHTS}.")


def _is_stack(name: str, tensor: StoredTensor) -> bool:
    return len(tensor.shape) == 3 and not name.endswith("_zero_point")


def scale_names(module: str, shape: Shape, names: Collection[str]) -> list[str]:
    suffixes = _STACK_SCALE_SUFFIXES if len(shape) == 3 else _SCALE_SUFFIXES
    spellings = [module + suffix for suffix in suffixes]
    if len(shape) == 3 and (fused := module.replace(".gate_up_proj", ".w13").replace(".down_proj", ".w2")) != module:
        spellings.append(f"{fused}_weight_scale_inv")  # vLLM loads gpt-oss's block scales only under its own names
    return [scale for scale in spellings if scale in names]


def _take_scaled(name: str, tensors: dict[str, StoredTensor], declared: DeclaredScheme) -> Weight | Finding:
    """Remove a quantized weight and its scale from `tensors`."""
    codes, module = tensors.pop(name), name.removesuffix(".weight")
    found = {scale: tensors.pop(scale) for scale in scale_names(module, codes.shape, tensors)}
    if not declared.blocks and not declared.has_config:
        message = f"{name} is {codes.dtype}, but there is no quantization config to say how it is scaled."
        return Finding("codes-without-config", module, message, "Restore the quantization_config in config.json.")
    if codes.dtype not in declared.blocks:
        hint = " (perhaps packed FP4)" if codes.dtype == INT8 else ""
        return _unknown_format(name, f"{name} is {codes.dtype}{hint}, which {declared.label} does not cover.")
    if len(found) != 1:
        fault = f"two scales, {' and '.join(list(found)[:2])}" if found else "no scale beside it"
        message = f"{module} has {codes.dtype} weights and {fault}."
        return Finding("stray-scale" if found else "missing-scale", module, message, _EXPORT_AGAIN)

    [(scale_name, scales)] = found.items()
    if scales.dtype == "U8":
        scales = scales._replace(dtype="F8_E8M0")
    if scales.dtype not in (*FLOATS, "F8_E8M0"):
        message = f"{scale_name} is {scales.dtype}, where scales are floats or E8M0 exponents."
        return Finding("scale-dtype", scale_name, message, _EXPORT_AGAIN)
    blocks = declared.blocks[codes.dtype]
    if (inferred := _infer_encoding(codes.dtype, codes.shape, scales.dtype, scales.shape, blocks)) is None:
        grids = [list(block.grid((codes.shape[-2], codes.shape[-1]))) for block in blocks if len(codes.shape) > 1]
        message = (
            f"{module} has weights of {list(codes.shape)} and scales of {list(scales.shape)}, but its config "
            f"calls for a matrix with scales of {' or '.join(map(str, grids)) or 'two dimensions'}."
        )
        return Finding("scale-shape", module, message, "Check the block size or strategy in config.json.")
    return Weight(name, codes.shape, inferred[0], {CODES: codes, SCALES: scales.reshaped(inferred[1])})


def _unknown_format(name: str, message: str) -> Finding:
    return Finding("unknown-format", name, message, "Start from the unquantized model, or use a plugin for it.")


@cache
def _infer_encoding(
    codes: str, shape: Shape, scale_dtype: str, scale_shape: Shape, blocks: tuple[Block, ...]
) -> tuple[Scaled, Shape] | None:
    """Return the only encoding that fits the shapes, with the full shape of its scales, or else None."""
    if len(shape) not in (2, 3):
        return None
    stack, matrix = shape[:-2], (shape[-2], shape[-1])
    if stack and CHANNEL in blocks:
        blocks = (*blocks, Block(None, 1))  # output channels of a transposed stack
    fits: dict[Shape, tuple[Scaled, Shape]] = {}
    for block in blocks:
        grid = (*stack, *block.grid(matrix))
        spread = (*grid[:-1], 1, grid[-1], 1)  # ModelOpt keeps an axis for the rows and the columns within a block
        squeezed = {TENSOR: (stack, (*stack, 1)), CHANNEL: (grid[:-1],)}.get(block, (spread,))
        # In a stack of square matrices, squeezed channel scales could belong to either axis.
        ambiguous = bool(stack) and block == CHANNEL and matrix[0] == matrix[1]
        if scale_shape == grid or (scale_shape in squeezed and not ambiguous):
            extent = tuple(min(size or whole, whole) for size, whole in zip(block, matrix, strict=True))
            fits.setdefault(extent, (Scaled(codes, block, scale_dtype, scale_dtype == "F8_E8M0"), grid))
    return next(iter(fits.values())) if len(fits) == 1 else None


def _check_unquantized(
    name: str, leaf: str, tensor: StoredTensor, tensors: Mapping[str, StoredTensor]
) -> Finding | None:
    """Return a finding if the tensor is a stray scale or holds unknown codes, and so is no unquantized weight."""
    sibling = name.removesuffix(leaf) + "weight"
    if leaf.endswith(_WEIGHT_SCALE_ENDINGS) or (leaf == "scale" and len(tensor.shape) == 2 and sibling in tensors):
        beside = f"a weight of {tensors[sibling].dtype}" if sibling in tensors else "no weight"
        message = f"{name} is a weight scale beside {beside}, where FP8 E4M3 or INT8 codes are expected."
        return Finding("stray-scale", name, message, "If the weight already includes the scale, remove the scale.")
    unknown_codes = (leaf == "weight" or leaf.endswith("_blocks")) and tensor.dtype not in (*FLOATS, "F64")
    if leaf in _FOREIGN_LEAVES or unknown_codes or tensor.dtype.startswith("F8_") or tensor.dtype == INT8:
        message = f"{name} ({tensor.dtype}) belongs to a quantization scheme that no installed format reads."
        return _unknown_format(name, message)
    return None


class Folder:
    """A plugin's reader for a Hugging Face folder: the plugin takes its own tensors, then calls `checkpoint`.

    Every method refuses a tensor that is missing or has the wrong dtype or shape, and names it in the message.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._remaining = dict(source.shards.tensors)
        self._conv1d = quirks_of(source.config).conv1d
        self._weights: dict[str, Weight] = {}
        self._input_scales: dict[str, InputScale] = {}
        self._is_listed: Callable[[str], bool] = bool

    def only(self, is_listed: Callable[[str], bool]) -> "Folder":
        """Return a view whose `modules` lists only those that `is_listed` accepts. Both share the taken tensors."""
        view = copy(self)
        view._is_listed = is_listed
        return view

    def __contains__(self, name: str) -> bool:
        """Return whether this tensor is stored and has not been taken."""
        return name in self._remaining

    def modules(self, *suffixes: str) -> list[str]:
        """Return the modules that have an untaken tensor with one of these suffixes, such as ".codes"."""
        found = (name.removesuffix(suffix) for suffix in suffixes for name in self._remaining if name.endswith(suffix))
        return list(filter(self._is_listed, dict.fromkeys(found)))

    def peek(self, name: str, dtypes: Collection[str] = (), rank: int | None = None) -> StoredTensor:
        """Return a tensor without taking it. Check its dtype and rank against `dtypes` and `rank`, if given."""
        if (tensor := self._remaining.get(name)) is None:
            raise refuse("missing-tensor", name, "is missing, though its module is quantized", _EXPORT_AGAIN)
        if dtypes and tensor.dtype not in dtypes:
            fault = f"is {tensor.dtype}, where {' or '.join(dtypes)} is expected"
            raise refuse("wrong-dtype", name, fault, _EXPORT_AGAIN)
        if rank is not None and (len(tensor.shape) != rank or not all(tensor.shape)):
            raise refuse("wrong-shape", name, f"is {list(tensor.shape)}, where {rank} axes are expected", _EXPORT_AGAIN)
        return tensor

    def take(self, name: str, dtypes: Collection[str], shape: Shape) -> StoredTensor:
        """Take a tensor that has one of `dtypes` and this shape. A one-element tensor may have any rank."""
        tensor = self.peek(name, dtypes)
        if tensor.shape != shape and not prod(tensor.shape) == prod(shape) == 1:
            fault = f"is {list(tensor.shape)}, but the config and its module's other tensors call for {list(shape)}"
            raise refuse("wrong-shape", name, fault, _CHECK_CONFIG)
        return self._remaining.pop(name).reshaped(shape)

    def take_weight(
        self, module: str, shape: tuple[int, int], encoding: Encoding, transposed: Collection[str] = ()
    ) -> None:
        """Take the tensor `{module}.{key}` for each of the encoding's parts, and add them as the module's weight.

        `transposed` lists the keys of the parts that are stored transposed.
        """
        if shape[0] % encoding.multiples[0] or shape[1] % encoding.multiples[1]:
            fault = f"is {shape[0]}x{shape[1]}, which {encoding.label} cannot hold"
            raise refuse("wrong-shape", module, fault, _CHECK_CONFIG)
        parts = {}
        for key, part in encoding.parts(shape).items():
            is_transposed = key in transposed
            tensor = self.take(f"{module}.{key}", [part.dtype], part.shape[::-1] if is_transposed else part.shape)
            parts[key] = tensor.transposed() if is_transposed else tensor
        self.add(Weight(f"{module}.weight", shape, encoding, parts))

    def add(self, weight: Weight) -> None:
        """Add a weight that the plugin has assembled from tensors that it took."""
        if self._conv1d:
            fault = "is a Conv1D weight, which quantizers store either way round"
            raise refuse("unknown-format", weight.name, fault, "Start from the unquantized model.")
        self._weights[weight.name] = weight

    def take_input_scale(self, module: str, name: str, dtypes: Collection[str]) -> None:
        """Take the module's static input scale, the scalar that is passed to `InputRounding.round`."""
        self._input_scales[module] = InputScale(name, self.take(name, dtypes, (1,)))

    def checkpoint(
        self,
        format: str,
        activations: Activations | None = None,
        fp8_cache: bool = True,
        fp8_blocks: Collection[tuple[int | None, int | None]] = (),
    ) -> Checkpoint:
        """Return the checkpoint, with its side files. Untaken tensors become unquantized weights or KV scales.

        Untaken FP8 weights are read too if `fp8_blocks` lists the (rows, columns) that share a scale. None means all.
        """
        blocks = {FP8: tuple(Block(*each) for each in fp8_blocks)} if fp8_blocks else {}
        return self.read_rest(DeclaredScheme(format, blocks, activations, fp8_cache))

    def read_rest(self, declared: DeclaredScheme) -> Checkpoint:
        """Like `checkpoint`, but the untaken tensors may include FP8 or INT8 weights. Not part of the plugin API."""
        rest = read_checkpoint(self.source, replace(declared, has_config=True), self._remaining)
        modules = {weight.module for weight in self._weights.values()}
        # Any other tensor of a quantized module, except a bias, would change its values, so it cannot be ignored.
        strays = [
            Finding("unknown-format", name, f"{name} has no place in {declared.label}.", "Use a model without it.")
            for name in rest.weights
            if name in self._weights or (name.rpartition(".")[0] in modules and not name.endswith(".bias"))
        ]
        if strays:
            raise refusal(*strays)
        return replace(rest, weights=rest.weights | self._weights, input_scales=rest.input_scales | self._input_scales)
