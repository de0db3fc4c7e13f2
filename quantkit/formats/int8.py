"""compressed-tensors INT8 W8A8, with SmoothQuant when it is calibrated."""

from dataclasses import replace

from pydantic import Field

from quantkit.core.checkpoint import Checkpoint
from quantkit.core.hookspecs import API_VERSION, hookimpl
from quantkit.core.layout import Layout
from quantkit.encodings.scaled import INT8
from quantkit.formats.base import Format, Request
from quantkit.formats.compressed.eight_bit import EightBitFormat, EightBitScheme
from quantkit.formats.compressed.format import CacheOptions, require_calibration
from quantkit.formats.hf.scheme import Scheme
from quantkit.kernels.operand import CHANNEL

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
    summary = "compressed-tensors W8A8: a scale per channel, and activations per token."
    options = Int8Options
    codes = INT8

    def scheme(self, checkpoint: Checkpoint, request: Request) -> Scheme:
        return EightBitScheme(checkpoint, request, INT8, CHANNEL)

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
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
