"""Grouped integer weights for quantkit: compressed-tensors W4A16, and reading its other integers, AWQ and GPTQ."""

from quantkit.api import Format, hookimpl
from quantkit_int4.awq import Awq
from quantkit_int4.gptq import Gptq
from quantkit_int4.integers import CompressedIntegers
from quantkit_int4.w4a16 import W4A16

QUANTKIT_API = 1


@hookimpl
def quantkit_formats() -> list[Format]:
    return [W4A16(), CompressedIntegers(), Awq(), Gptq()]
