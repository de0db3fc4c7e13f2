"""llama.cpp's named mixes: which type each tensor gets, and what it falls back to when its rows do not divide."""

from collections.abc import Iterable
from typing import NamedTuple

from quantkit.io.containers.ggml_types import GGML_TYPES, is_quantized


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
    "bf16": Mix(32, "BF16"),
    "f16": Mix(1, "F16"),
    "f32": Mix(0, "F32"),
}
ALIASES = {"q5_k": "q5_k_m", "q4_k": "q4_k_m", "q3_k": "q3_k_m"}
LABELS = {mix.file_type: name for name, mix in MIXES.items()} | {
    **{19: "iq2_xxs", 20: "iq2_xs", 22: "iq3_xs", 23: "iq3_xxs", 24: "iq1_s", 26: "iq3_s", 27: "iq3_m", 28: "iq2_s"},
    **{29: "iq2_m", 31: "iq1_m", 36: "tq1_0", 37: "tq2_0", 38: "mxfp4_moe", 39: "nvfp4", 40: "q1_0"},
}
"""Every `general.file_type`, with those that are only read."""

_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
_ALWAYS_F32 = ("ffn_gate_inp", "position_embd", "ssm_conv1d")
_VALUES = (".attn_v.", ".attn_qkv.", ".attn_kv_b.")
_IQ4 = ("iq4_nl", "iq4_xs")


class Traits(NamedTuple):
    """What the rules need to know of the model."""

    layers: int
    queries_per_key: int
    experts: int
    is_70b: bool
    tied: bool
    has_imatrix: bool


def is_always_f32(name: str, rank: int) -> bool:
    return rank < 2 or not name.endswith(".weight") or any(part in name for part in _ALWAYS_F32)


def choose_types(mix: str, row_lengths: dict[str, int], traits: Traits) -> dict[str, str]:
    """Before any fallback. `row_lengths` holds the tensors that may be quantized, layer by layer."""
    base = MIXES[mix].base
    if not is_quantized(base):
        return dict.fromkeys(row_lengths, base)
    values = _numbered(name for name in row_lengths if any(part in name for part in _VALUES))
    types = {}
    for name, length in row_lengths.items():
        chosen = None
        if name == "output.weight" or (name == "token_embd.weight" and traits.tied):
            chosen = "Q8_0" if base == "Q8_0" or length % 256 else "Q6_K"
        elif traits.experts == 8 and (name in values or ".attn_k." in name):
            chosen = "Q8_0"
        elif name in values:
            chosen = _value_type(mix, values[name], len(values), traits) or base
            chosen = "Q5_K" if traits.is_70b and chosen in ("Q3_K", "Q4_K") else chosen
        elif "ffn_down" in name:
            chosen = _down_type(mix, int(name.split(".")[1]), traits)
        elif ".attn_output." in name and traits.experts == 8:
            chosen = "Q5_K" if mix in ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", *_IQ4) else None
        elif ".attn_output." in name:
            chosen = {"q2_k": "Q3_K", "q3_k_m": "Q4_K", "q3_k_l": "Q5_K"}.get(mix)
        types[name] = chosen or base
    return types


def _numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def _gets_more(index: int, count: int) -> bool:
    """The first and last eighth, and every third layer between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _value_type(mix: str, index: int, count: int, traits: Traits) -> str | None:
    grouped = traits.queries_per_key >= 4
    return {
        "q2_k": "Q4_K" if grouped else "Q3_K",
        "q2_k_s": "Q4_K" if grouped else None,
        "q3_k_m": "Q5_K" if index < 2 else "Q4_K",
        "q3_k_l": "Q5_K",
        "q4_k_s": "Q5_K" if index < 4 else None,
        **dict.fromkeys(("q4_k_m", "q5_k_m"), "Q6_K" if _gets_more(index, count) else None),
        **dict.fromkeys(_IQ4, "Q5_K" if grouped else None),
    }.get(mix)


def _down_type(mix: str, layer: int, traits: Traits) -> str | None:
    early = {"q2_k_s": "Q4_K", "q4_k_s": "Q5_K"}
    early |= {"q4_0": "Q4_1", "q5_0": "Q5_1"} if traits.has_imatrix else dict.fromkeys(_IQ4, "Q5_K")
    return {
        "q2_k": "Q3_K",
        "q3_k_m": "Q5_K" if layer < traits.layers // 16 else "Q4_K",
        "q3_k_l": "Q5_K",
        **dict.fromkeys(("q4_k_m", "q5_k_m"), "Q6_K" if _gets_more(layer, traits.layers) else None),
        **(early if layer < traits.layers // 8 else {}),
    }.get(mix)


def fitting_type(wanted: str, row_length: int) -> str:
    """`wanted`, or the nearest type whose blocks divide the rows."""
    choices = wanted, _FALLBACKS.get(wanted, "F16"), "F16"
    return next(each for each in choices if row_length % GGML_TYPES[each].block_size == 0)
