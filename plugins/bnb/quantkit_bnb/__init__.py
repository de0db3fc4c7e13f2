"""Read bitsandbytes checkpoints in quantkit: NF4, FP4 and LLM.int8()."""

from quantkit.api import Format, hookimpl
from quantkit_bnb.reading import Bitsandbytes

QUANTKIT_API = 1


@hookimpl
def quantkit_formats() -> list[Format]:
    return [Bitsandbytes()]
