"""compressed-tensors INT8: W8A8 with SmoothQuant, or the weights alone."""

from dataclasses import replace

from pydantic import Field

from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import UsageError
from quantkit.core.hookspecs import API_VERSION, hookimpl
from quantkit.core.layout import Layout
from quantkit.encodings.scaled import INT8
from quantkit.formats.base import Format, Request
from quantkit.formats.compressed.config import Group
from quantkit.formats.compressed.eight_bit import EightBitFormat, EightBitScheme
from quantkit.formats.compressed.format import CacheOptions, require_calibration
from quantkit.formats.compressed.w8a16 import W8A16Scheme, is_packed_int8, take_packed_int8
from quantkit.formats.hf.reader import Folder
from quantkit.formats.hf.scheme import Scheme
from quantkit.kernels.operand import CHANNEL

_W8A16 = "w8a16"
_ALPHA = 0.5  # SmoothQuant's default migration strength


class Int8Options(CacheOptions):
    smoothing: float | None = Field(
        None,
        ge=0,
        le=1,
        description=f"With --calibrate: how far outliers move from inputs to weights, 0 to 1. By default {_ALPHA}.",
    )


class Int8(EightBitFormat):
    name = "int8"
    summary = "compressed-tensors W8A8: a scale per channel, and activations per token. w8a16 has weights only."
    variants = ("", _W8A16)
    options = Int8Options
    codes = INT8

    def reads(self, group: Group) -> bool:
        return group.is_eight_bit or is_packed_int8(group)

    def take(self, folder: Folder, groups: list[Group]) -> None:
        take_packed_int8(folder, groups)

    def variant(self, groups: list[Group]) -> str:
        return "" if any(group.input_activations for group in groups) else _W8A16

    def scheme(self, checkpoint: Checkpoint, request: Request) -> Scheme:
        if request.variant == _W8A16:
            return W8A16Scheme(checkpoint, request)
        return EightBitScheme(checkpoint, request, INT8, CHANNEL)

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        if request.variant == _W8A16:
            if request.options_as(Int8Options).smoothing:
                raise UsageError("-o smoothing is for quantized activations, and int8:w8a16 has none. Leave it out.")
            return super().layout(checkpoint, request)
        require_calibration(request, "smoothing")
        layout = super().layout(checkpoint, request)
        if not request.calibrated:
            return layout
        requested = request.options_as(Int8Options).smoothing
        smoothing = _ALPHA if requested is None else requested
        return replace(layout, smoothing=smoothing, options={"smoothing": smoothing})


QUANTKIT_API = API_VERSION


@hookimpl
def quantkit_formats() -> list[Format]:
    return [Int8()]
