"""compressed-tensors FP8 with dynamic activations."""

from quantkit.checkpoint import Checkpoint
from quantkit.encodings.scaled import FP8
from quantkit.errors import UsageError
from quantkit.format import Format, Request
from quantkit.formats.compressed_tensors import (
    CompressedTensorsFormat,
    CompressedTensorsScheme,
    open_checkpoint,
    read_config,
)
from quantkit.formats.hf.quantized import lay_out_quantized
from quantkit.formats.hf.scaled_scheme import BlockOptions, choose_block
from quantkit.hookspecs import hookimpl
from quantkit.kernels import CHANNEL, TENSOR
from quantkit.layout import Layout
from quantkit.source import Source


class CtFp8(CompressedTensorsFormat):
    name = "ct-fp8"
    summary = "compressed-tensors FP8 with a scale per channel, block or tensor, and dynamic activations."
    variants = ("channel", "block", "tensor")
    options = BlockOptions
    codes = FP8

    def open(self, source: Source) -> Checkpoint:
        config = read_config(source, FP8)
        assert config
        layout = config.weights[0].layout if config.weights else ""
        return open_checkpoint(source, config, self.spell("block" if layout == "group" else layout))

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        if request.variant == "block":
            block = choose_block(checkpoint, request.options)
        elif request.options.model_dump(exclude_none=True):
            raise UsageError(f"The option block applies to ct-fp8:block, not to {self.spell(request.variant)}.")
        else:
            block = CHANNEL if request.variant == "channel" else TENSOR
        return lay_out_quantized(CompressedTensorsScheme(checkpoint, FP8, block), request)


@hookimpl
def quantkit_formats() -> list[Format]:
    return [CtFp8()]
