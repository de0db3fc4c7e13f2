"""compressed-tensors W8A8."""

from dataclasses import replace

from pydantic import Field

from quantkit.checkpoint import Checkpoint
from quantkit.encodings.scaled import INT8
from quantkit.format import Format, Request
from quantkit.formats.compressed_tensors import (
    CacheOptions,
    CompressedTensorsFormat,
    CompressedTensorsScheme,
    open_checkpoint,
    read_config,
    require_calibration,
)
from quantkit.formats.hf.quantized import lay_out_quantized
from quantkit.hookspecs import hookimpl
from quantkit.kernels import CHANNEL
from quantkit.layout import Layout
from quantkit.source import Source

_SMOOTHING = 0.5


class Int8Options(CacheOptions):
    smoothing: float | None = Field(
        None,
        ge=0,
        le=1,
        description=f"With --calibrate: how far outliers move from inputs to weights, 0 to 1. By default {_SMOOTHING}.",
    )


class Int8(CompressedTensorsFormat):
    name = "int8"
    summary = "compressed-tensors W8A8: a scale per channel, and activations per token."
    options = Int8Options
    codes = INT8

    def open(self, source: Source) -> Checkpoint:
        config = read_config(source, INT8)
        assert config
        return open_checkpoint(source, config, self.name)

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        assert isinstance(request.options, Int8Options)
        require_calibration(request, "smoothing")
        layout = lay_out_quantized(CompressedTensorsScheme(checkpoint, INT8, CHANNEL, request), request)
        if not request.calibrated:
            return layout
        smoothing = _SMOOTHING if request.options.smoothing is None else request.options.smoothing
        return replace(layout, smoothing=smoothing, options={"smoothing": smoothing})


@hookimpl
def quantkit_formats() -> list[Format]:
    return [Int8()]
