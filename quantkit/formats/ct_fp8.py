"""compressed-tensors FP8, with a scale per channel, block or tensor."""

from typing import Literal

from pydantic import Field

from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import UsageError
from quantkit.core.hookspecs import API_VERSION, hookimpl
from quantkit.encodings.scaled import FP8
from quantkit.formats.base import Format, Request
from quantkit.formats.compressed.config import Group
from quantkit.formats.compressed.eight_bit import EightBitFormat, EightBitScheme
from quantkit.formats.compressed.scheme import CacheOptions, require_calibration
from quantkit.formats.hf.blocks import BlockOptions, choose_block
from quantkit.formats.hf.scheme import Scheme
from quantkit.kernels.operand import CHANNEL, TENSOR


class CtFp8Options(CacheOptions, BlockOptions):
    activations: Literal["dynamic", "static"] | None = Field(
        None, description="static stores a scale for each projection's inputs. For ct-fp8:tensor; needs --calibrate."
    )


class CtFp8(EightBitFormat):
    name = "ct-fp8"
    summary = "compressed-tensors FP8 with a scale per channel, block or tensor."
    variants = ("channel", "block", "tensor")
    options = CtFp8Options
    codes = FP8

    def variant(self, groups: list[Group]) -> str:
        layout = next((group.weights.layout for group in groups if group.weights), "")
        return "block" if layout == "group" else layout

    def scheme(self, checkpoint: Checkpoint, request: Request) -> Scheme:
        options = request.options_as(CtFp8Options)
        if (static := options.activations == "static") and request.variant != "tensor":
            raise UsageError(f"Static activations are for ct-fp8:tensor, not for {self.spell(request.variant)}.")
        require_calibration(request, "activations")
        if request.variant == "block":
            block = choose_block(checkpoint, options)
        elif options.block:
            raise UsageError(f"The option block applies to ct-fp8:block, not to {self.spell(request.variant)}.")
        else:
            block = CHANNEL if request.variant == "channel" else TENSOR
        return EightBitScheme(checkpoint, request, FP8, block, static)


QUANTKIT_API = API_VERSION


@hookimpl
def quantkit_formats() -> list[Format]:
    return [CtFp8()]
