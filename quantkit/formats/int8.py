"""compressed-tensors W8A8."""

from quantkit.checkpoint import Checkpoint
from quantkit.encodings.scaled import INT8
from quantkit.format import Format, Request
from quantkit.formats.compressed_tensors import CompressedTensorsScheme, open_checkpoint, read_config
from quantkit.formats.hf.quantized import lay_out_quantized
from quantkit.hookspecs import hookimpl
from quantkit.kernels import CHANNEL
from quantkit.layout import Layout
from quantkit.source import Source


class Int8(Format):
    name = "int8"
    summary = "compressed-tensors W8A8: a scale per channel, and activations per token."

    def detect(self, source: Source) -> bool:
        return read_config(source, INT8) is not None

    def open(self, source: Source) -> Checkpoint:
        config = read_config(source, INT8)
        assert config
        return open_checkpoint(source, config, self.name)

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        return lay_out_quantized(CompressedTensorsScheme(checkpoint, INT8, CHANNEL), request)


@hookimpl
def quantkit_formats() -> list[Format]:
    return [Int8()]
