"""llama.cpp's quantization mixes, such as Q4_K_M: the type of each tensor, and the options that override it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydantic import Field, field_validator

from quantkit.core.dtypes import FLOATS
from quantkit.encodings.ggml import ENCODABLE
from quantkit.encodings.ggml_mxfp4 import MXFP4
from quantkit.formats.base import Options
from quantkit.formats.patterns import parse_rules
from quantkit.io.containers.ggml_types import GGML_TYPES, is_quantized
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
    "q2_k": Mix(10, "Q2_K"),
    "q2_k_s": Mix(21, "Q2_K"),
    "mxfp4_moe": Mix(38, MXFP4),
    "bf16": Mix(32, "BF16"),
    "f16": Mix(1, "F16"),
    "f32": Mix(0, "F32"),
}
ALIASES = {"q5_k": "q5_k_m", "q4_k": "q4_k_m", "q3_k": "q3_k_m"}
FILE_TYPE_NAMES = {mix.file_type: name for name, mix in MIXES.items()} | {
    **{19: "iq2_xxs", 20: "iq2_xs", 22: "iq3_xs", 23: "iq3_xxs", 24: "iq1_s", 26: "iq3_s", 27: "iq3_m", 28: "iq2_s"},
    **{29: "iq2_m", 31: "iq1_m", 36: "tq1_0", 37: "tq2_0", 39: "nvfp4", 40: "q1_0", 41: "q2_0", 42: "f8_e4m3"},
}
"""The name of every `general.file_type`, including the mixes that quantkit reads but cannot write."""

INDICES = "I32"
TYPES = (*ENCODABLE, MXFP4, *FLOATS)
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
_ALWAYS_F32 = (
    *("ffn_gate_inp", "position_embd", "ssm_conv1d", "shortconv.conv.", "_norm.weight"),
    *("altup", "laurel", "per_layer_model_proj"),
)
_ATTN_V_LIKE = (".attn_v.", ".attn_qkv.", ".attn_kv_b.")
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_IQ4 = ("iq4_nl", "iq4_xs")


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

    @property
    def overrides(self) -> list[tuple[str, str]]:
        return [(pattern, type.upper()) for pattern, type in parse_rules(self.types)]


class Traits(NamedTuple):
    """The properties of a model on which llama-quantize's choice of types depends."""

    layers: int
    gqa_ratio: int
    experts: int
    is_70b: bool
    tied: bool
    has_imatrix: bool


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


def mix_types(mix: str, row_lengths: dict[str, int], traits: Traits) -> dict[str, str]:
    """Choose types as llama-quantize does, before fallbacks. `row_lengths` has the quantizable tensors, by layer."""
    base = MIXES[mix].base
    if not is_quantized(base):
        return dict.fromkeys(row_lengths, base)
    if base == MXFP4:
        return {name: base if "_exps." in name else "Q8_0" for name in row_lengths}
    v_names = (name for name in row_lengths if any(part in name for part in _ATTN_V_LIKE))
    v_indices = {name: index for index, name in enumerate(v_names)}
    down_indices = {name: index for index, name in enumerate(name for name in row_lengths if "ffn_down" in name)}
    types = {}
    for name, length in row_lengths.items():
        chosen = None
        if name == "output.weight" or (name in _EMBEDDINGS and traits.tied):
            chosen = "Q8_0" if base == "Q8_0" or length % 256 else "Q6_K"
        elif traits.experts == 8 and (name in v_indices or ".attn_k." in name):
            chosen = "Q8_0"
        elif name in v_indices:
            chosen = _attn_v_type(mix, v_indices[name], len(v_indices), traits) or base
            chosen = "Q5_K" if traits.is_70b and chosen in ("Q3_K", "Q4_K") else chosen
        elif name in down_indices:  # without experts, llama-quantize counts these tensors, though layers may lack one
            chosen = _ffn_down_type(mix, int(name.split(".")[1]) if traits.experts > 1 else down_indices[name], traits)
        elif ".attn_output." in name and traits.experts == 8:
            chosen = "Q5_K" if mix in ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", *_IQ4) else None
        elif ".attn_output." in name:
            chosen = {"q2_k": "Q3_K", "q3_k_m": "Q4_K", "q3_k_l": "Q5_K"}.get(mix)
        types[name] = chosen or base
    return types


def _gets_more_bits(index: int, count: int) -> bool:
    """Return whether a layer is in the first or last eighth of the model, or is every third layer in between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _attn_v_type(mix: str, index: int, count: int, traits: Traits) -> str | None:
    high_gqa = traits.gqa_ratio >= 4
    return {
        "q2_k": "Q4_K" if high_gqa else "Q3_K",
        "q2_k_s": "Q4_K" if high_gqa else None,
        "q3_k_m": "Q5_K" if index < 2 else "Q4_K",
        "q3_k_l": "Q5_K",
        "q4_k_s": "Q5_K" if index < 4 else None,
        **dict.fromkeys(("q4_k_m", "q5_k_m"), "Q6_K" if _gets_more_bits(index, count) else None),
        **dict.fromkeys(_IQ4, "Q5_K" if high_gqa else None),
    }.get(mix)


def _ffn_down_type(mix: str, layer: int, traits: Traits) -> str | None:
    early = {"q2_k_s": "Q4_K", "q4_k_s": "Q5_K"}
    early |= {"q4_0": "Q4_1", "q5_0": "Q5_1"} if traits.has_imatrix else dict.fromkeys(_IQ4, "Q5_K")
    return {
        "q2_k": "Q3_K",
        "q3_k_m": "Q5_K" if layer < traits.layers // 16 else "Q4_K",
        "q3_k_l": "Q5_K",
        **dict.fromkeys(("q4_k_m", "q5_k_m"), "Q6_K" if _gets_more_bits(layer, traits.layers) else None),
        **(early if layer < traits.layers // 8 else {}),
    }.get(mix)


def type_with_fallback(wanted: str, row_length: int) -> str:
    """Return `wanted` if its block size divides the row length, or else llama.cpp's fallback type, or else F16."""
    choices = wanted, _FALLBACKS.get(wanted, "F16"), "F16"
    return next(each for each in choices if row_length % GGML_TYPES[each].block_size == 0)
