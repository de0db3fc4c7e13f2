"""Microscaling formats for quantkit: small floats, in groups of 16 or 32 that share an 8-bit scale."""

from quantkit.api import Format, hookimpl
from quantkit_microscaling.compressed import Microscaling
from quantkit_microscaling.fp8_method import Fp8WithFp4Experts, Mxfp8Method
from quantkit_microscaling.gpt_oss import GptOssMxfp4
from quantkit_microscaling.grids import MXFP4, MXFP8, NVFP4
from quantkit_microscaling.modelopt import ModelOptMxfp8, ModelOptNvfp4

QUANTKIT_API = 1


@hookimpl
def quantkit_formats() -> list[Format]:
    return [
        *map(Microscaling, (MXFP8, MXFP4, NVFP4)),
        ModelOptNvfp4(),
        ModelOptMxfp8(),
        GptOssMxfp4(),
        Mxfp8Method(),
        Fp8WithFp4Experts(),
    ]
