"""compressed-tensors INT8: W8A8 with SmoothQuant, or the weights alone."""

from dataclasses import replace

from pydantic import Field

from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import UsageError
from quantkit.core.hookspecs import API_VERSION, hookimpl
from quantkit.core.layout import Layout
from quantkit.encodings.scaled import INT8, Scaled
from quantkit.formats.base import Format, Request
from quantkit.formats.compressed.config import Group, compressed_config
from quantkit.formats.compressed.eight_bit import EightBitFormat, EightBitScheme
from quantkit.formats.compressed.scheme import CacheOptions
from quantkit.formats.compressed.w8a16 import W8A16, W8A16Scheme, is_packed_int8, take_packed_int8
from quantkit.formats.hf.reader import Folder
from quantkit.formats.hf.scheme import Scheme
from quantkit.io.source import Source
from quantkit.kernels.operand import CHANNEL, TENSOR

_ALPHA = 0.5  # SmoothQuant's default migration strength
_COPIED = "The source is int8 already, so its weights are copied. -o smoothing=0.5 would smooth and requantize them."
_UNSMOOTHED = "Nothing is smoothed, and engines round the activations, which ruins some models. Use --check."


class Int8Options(CacheOptions):
    smoothing: float | None = Field(
        None,
        ge=0,
        le=1,
        description=f"How far outliers move from inputs to weights, 0 to 1. By default {_ALPHA}.",
    )


class Int8(EightBitFormat):
    name = "int8"
    summary = "compressed-tensors W8A8: a scale per channel, and activations per token. w8a16 has weights only."
    variants = ("", W8A16)
    options = Int8Options
    codes = INT8

    def reads(self, group: Group) -> bool:
        return group.is_eight_bit or is_packed_int8(group)

    def detect(self, source: Source) -> bool:
        groups = config.groups.values() if (config := compressed_config(source)) else ()
        return super().detect(source) or (any(map(is_packed_int8, groups)) and all(map(self.reads, groups)))

    def take(self, folder: Folder, groups: list[Group]) -> None:
        take_packed_int8(folder, groups)

    def variant(self, groups: list[Group]) -> str:
        integers = (group for group in groups if group.weights and group.weights.codes == INT8)
        return "" if any(group.input_activations for group in integers) else W8A16

    def scheme(self, checkpoint: Checkpoint, request: Request) -> Scheme:
        if request.variant == W8A16:
            return W8A16Scheme(checkpoint, request)
        return EightBitScheme(checkpoint, request, INT8, CHANNEL)

    def default_smoothing(self, checkpoint: Checkpoint, request: Request) -> float:
        return 0.0 if request.calibrated else _strength(checkpoint, request)

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        strength, layout = _strength(checkpoint, request), super().layout(checkpoint, request)
        if not layout.is_quantized:  # under a --size that has room for the whole source
            return layout
        if strength or (request.calibrated and request.variant != W8A16):
            return replace(layout, smoothing=strength, options={"smoothing": strength})
        if request.variant == W8A16:
            return layout
        note = _COPIED if _is_w8a8(checkpoint) else _UNSMOOTHED
        return replace(layout, notes=[*layout.notes, note])


def _strength(checkpoint: Checkpoint, request: Request) -> float:
    """Return SmoothQuant's migration strength: the option's value, or else the default for this conversion."""
    requested = request.options_as(Int8Options).smoothing
    if requested and request.variant == W8A16:
        raise UsageError("-o smoothing is for quantized activations, and int8:w8a16 has none. Leave it out.")
    if requested and request.plain_rounding:
        raise UsageError("-o smoothing is measured on text, and --calibrate none runs no text. Give one of the two.")
    if requested is not None:
        return requested
    return 0.0 if request.variant == W8A16 or request.plain_rounding or _is_w8a8(checkpoint) else _ALPHA


def _is_w8a8(checkpoint: Checkpoint) -> bool:
    """Whether the source rounds its activations to INT8 already, and has codes that the output can copy."""
    encodings = {weight.encoding for weight in checkpoint.weights.values() if weight.encoding.quantized}
    blocks = CHANNEL, CHANNEL[::-1], TENSOR  # in a transposed stack, the output channels are the columns
    copied = all(isinstance(e, Scaled) and e.codes == INT8 and e.block in blocks for e in encodings)
    return bool(encodings and copied and checkpoint.activations and checkpoint.activations.dtype == INT8)


QUANTKIT_API = API_VERSION


@hookimpl
def quantkit_formats() -> list[Format]:
    return [Int8()]
