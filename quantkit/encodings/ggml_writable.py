"""The encoding of each of ggml's quantized types, and which of them quantkit can write."""

from quantkit.encodings.ggml import ENCODABLE, Ggml
from quantkit.encodings.ggml_fp4 import GgmlFp4
from quantkit.encodings.ggml_iq import GgmlIq
from quantkit.encodings.ggml_ternary import TERNARY_TYPES, GgmlTernary
from quantkit.kernels.fp4 import FP4_TYPES
from quantkit.kernels.iq import IQ_TYPES

WRITABLE: dict[str, type[Ggml]] = {
    **dict.fromkeys(ENCODABLE, Ggml),
    **dict.fromkeys(IQ_TYPES, GgmlIq),
    **dict.fromkeys(FP4_TYPES, GgmlFp4),
    **dict.fromkeys(TERNARY_TYPES, GgmlTernary),
}


def ggml_encoding(type: str) -> Ggml:
    return WRITABLE.get(type, Ggml)(type)
