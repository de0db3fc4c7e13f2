"""compressed-tensors W8A8."""

from quantkit.checkpoint import Checkpoint
from quantkit.encodings.scaled import INT8
from quantkit.format import Format, Request
from quantkit.formats.compressed_tensors import (
    CompressedTensorsFormat,
    CompressedTensorsScheme,
    open_checkpoint,
    read_config,
)
from quantkit.formats.hf.quantized import lay_out_quantized
from quantkit.hookspecs import hookimpl
from quantkit.kernels import CHANNEL
from quantkit.layout import Layout
from quantkit.source import Source


class Int8(CompressedTensorsFormat):
    name = "int8"
    summary = "compressed-tensors W8A8: a scale per channel, and activations per token."
    codes = INT8

    def open(self, source: Source) -> Checkpoint:
        config = read_config(source, INT8)
        assert config
        return open_checkpoint(source, config, self.name)

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        return lay_out_quantized(CompressedTensorsScheme(checkpoint, INT8, CHANNEL), request)


@hookimpl
def quantkit_formats() -> list[Format]:
    return [Int8()]
