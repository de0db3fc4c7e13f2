"""llama.cpp's quantization mixes, such as Q4_K_M, and the options that override their types."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydantic import Field, field_validator

from quantkit.core.dtypes import FLOATS
from quantkit.encodings.ggml_fp4 import MXFP4, NVFP4
from quantkit.encodings.ggml_writable import WRITABLE
from quantkit.formats.base import Options
from quantkit.formats.patterns import parse_rules
from quantkit.io.containers.gguf import TensorInfo


class Mix(NamedTuple):
    file_type: int
    base: str


MIXES = {
    "q8_0": Mix(7, "Q8_0"),
    "q6_k": Mix(18, "Q6_K"),
    "q5_k_m": Mix(17, "Q5_K"),
    "q5_k_s": Mix(16, "Q5_K"),
    "q5_1": Mix(9, "Q5_1"),
    "q5_0": Mix(8, "Q5_0"),
    "q4_k_m": Mix(15, "Q4_K"),
    "q4_k_s": Mix(14, "Q4_K"),
    "q4_1": Mix(3, "Q4_1"),
    "q4_0": Mix(2, "Q4_0"),
    "iq4_nl": Mix(25, "IQ4_NL"),
    "iq4_xs": Mix(30, "IQ4_XS"),
    "q3_k_l": Mix(13, "Q3_K"),
    "q3_k_m": Mix(12, "Q3_K"),
    "q3_k_s": Mix(11, "Q3_K"),
    "iq3_m": Mix(27, "IQ3_S"),
    "iq3_s": Mix(26, "IQ3_S"),
    "iq3_xs": Mix(22, "IQ3_S"),
    "iq3_xxs": Mix(23, "IQ3_XXS"),
    "q2_k": Mix(10, "Q2_K"),
    "q2_k_s": Mix(21, "Q2_K"),
    "iq2_m": Mix(29, "IQ2_S"),
    "iq2_xs": Mix(20, "IQ2_XS"),
    "iq2_s": Mix(28, "IQ2_XS"),
    "iq2_xxs": Mix(19, "IQ2_XXS"),
    "iq1_m": Mix(31, "IQ1_M"),
    "iq1_s": Mix(24, "IQ1_S"),
    "tq2_0": Mix(37, "TQ2_0"),
    "tq1_0": Mix(36, "TQ1_0"),
    "nvfp4": Mix(39, NVFP4),
    "mxfp4": Mix(38, MXFP4),
    "mxfp4_moe": Mix(38, MXFP4),
    "bf16": Mix(32, "BF16"),
    "f16": Mix(1, "F16"),
    "f32": Mix(0, "F32"),
}
ALIASES = {"q5_k": "q5_k_m", "q4_k": "q4_k_m", "q3_k": "q3_k_m"}
FILE_TYPE_NAMES = {mix.file_type: name for name, mix in MIXES.items()} | {40: "q1_0", 41: "q2_0", 42: "f8_e4m3"}
"""The name of every `general.file_type`, including the mixes that quantkit reads but cannot write."""

INDICES = "I32"
TYPES = (*WRITABLE, *FLOATS)
_ALWAYS_F32 = (
    *("ffn_gate_inp", "position_embd", "ssm_conv1d", "shortconv.conv.", "_norm.weight"),
    *("altup", "laurel", "per_layer_model_proj"),
)


class GgufOptions(Options):
    types: str | None = Field(
        default=None,
        description="Types for some tensors, as PATTERN=TYPE,... such as attn_v=q8_0,token_embd=f16. A pattern is as "
        "for --skip, on GGUF or module names. The last that matches wins.",
    )
    pure: bool = Field(default=False, description="Give every matrix the mix's base type.")
    mtp: bool = Field(default=True, description="Keep the layers for multi-token prediction, where llama.cpp has them.")
    mmproj: Literal["none", "f32", "f16", "bf16", "q8_0"] | None = Field(
        default=None,
        description="The type of a vision model's projector, or none to leave it out. By default it is f16, or the "
        "model's type if that is f32 or bf16.",
    )

    @field_validator("types")
    @classmethod
    def _check_types(cls, text: str | None) -> str | None:
        if unknown := [type for _, type in parse_rules(text) if type.upper() not in TYPES]:
            raise ValueError(f"{unknown[0]} is not one of {', '.join(TYPES).lower()}")
        return text


def mix_with_base(type: str) -> str:
    return next(name for name in (*ALIASES.values(), *MIXES) if MIXES[name].base == type)


def is_index_table(name: str) -> bool:
    """Whether a tensor holds integers, of the type `INDICES`: the experts that DeepSeek V4 gives each token."""
    return name.endswith(".ffn_gate_tid2eid.weight")


def is_always_f32(name: str, rank: int) -> bool:
    """Whether no mix applies to the tensor. It is then F32, unless it is a table of indices."""
    return rank < 2 or is_index_table(name) or not name.endswith(".weight") or any(part in name for part in _ALWAYS_F32)


def recipe_types(tensors: Mapping[str, TensorInfo]) -> dict[str, str]:
    return {name: each.type.lower() for name, each in tensors.items() if not is_always_f32(name, len(each.shape))}
