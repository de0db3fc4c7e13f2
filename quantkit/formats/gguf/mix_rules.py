"""The type that a mix gives each tensor, by llama-quantize's rules."""

import re
from collections.abc import Collection
from typing import NamedTuple

from quantkit.encodings.ggml_fp4 import MXFP4, NVFP4
from quantkit.formats.gguf.mixes import MIXES
from quantkit.io.containers.ggml_types import GGML_TYPES, is_quantized
from quantkit.kernels.iq import IQ_TYPES

_FALLBACKS = {
    **dict.fromkeys(("Q2_K", "Q3_K", "TQ1_0", "TQ2_0"), "Q4_0"),
    **dict.fromkeys((*IQ_TYPES, "IQ4_XS", NVFP4), "IQ4_NL"),
    **{"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"},
}
_COUNTED = {
    "attn_v": (".attn_v.", ".attn_qkv.", ".attn_kv_b."),
    "attn_k": (".attn_k.",),
    "attn_q": (".attn_q.",),
    "attn_output": (".attn_output.",),
    "ffn_up": ("ffn_up",),
    "ffn_gate": ("ffn_gate",),
    "ffn_down": ("ffn_down",),
}
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_IQ4 = ("iq4_nl", "iq4_xs")
_IQ3 = ("iq3_xxs", "iq3_xs", "iq3_s", "iq3_m")
_SMALL_IQ = {**dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs"), "Q2_K"), "iq2_s": "IQ3_S", "iq2_m": "IQ3_S"}
"""The mixes under 3 bits, each with the type that its more sensitive tensors get."""


class Traits(NamedTuple):
    """The properties of a model on which llama-quantize's choice of types depends."""

    layers: int
    gqa_ratio: int
    experts: int
    is_70b: bool
    tied: bool
    has_imatrix: bool


def mix_types(mix: str, row_lengths: dict[str, int], traits: Traits, in_fp4: Collection[str]) -> dict[str, str]:
    """Choose types before fallbacks. `row_lengths` has the quantizable tensors.

    llama-quantize has no `mxfp4` or `nvfp4`. They give their type to the tensors in `in_fp4`, and Q8_0 to the others.
    """
    base = MIXES[mix].base
    if not is_quantized(base):
        return dict.fromkeys(row_lengths, base)
    if base in (MXFP4, NVFP4):
        chosen = {name for name in row_lengths if "_exps." in name} if mix == "mxfp4_moe" else in_fp4
        return {name: base if name in chosen else "Q8_0" for name in row_lengths}
    types: dict[str, str | None] = {}
    by_kind: dict[str, list[str]] = {kind: [] for kind in _COUNTED}
    for name, length in row_lengths.items():
        if name == "output.weight" or (name in _EMBEDDINGS and traits.tied):
            coarse = mix in _SMALL_IQ or mix == "iq3_xxs"
            types[name] = "Q8_0" if base == "Q8_0" or length % 256 else "Q5_K" if coarse else "Q6_K"
        elif name in _EMBEDDINGS:
            types[name] = (_SMALL_IQ | {"iq3_xxs": "IQ3_S", "tq1_0": "Q4_K", "tq2_0": "Q4_K"}).get(mix)
        elif kind := next((kind for kind, parts in _COUNTED.items() if any(part in name for part in parts)), None):
            by_kind[kind].append(name)
    for kind, names in by_kind.items():
        for index, name in enumerate(sorted(names, key=lambda name: (layer_of(name), name))):
            if mix in _SMALL_IQ:
                types[name] = _small_iq_type(mix, kind, index, traits)
            elif kind.startswith("attn"):
                types[name] = _attention_type(mix, kind, index, len(names), traits)
            else:  # without experts, llama-quantize counts these tensors, though layers may lack one
                types[name] = _ffn_type(mix, kind, layer_of(name) if traits.experts > 1 else index, traits)
    return {name: types.get(name) or base for name in row_lengths}


def layer_of(name: str) -> int:
    """Return the number of the tensor's block, or -1 if it is in none."""
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else -1


def _gets_more_bits(index: int, count: int) -> bool:
    """Return whether a layer is in the first or last eighth of the model, or is every third layer in between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _small_iq_type(mix: str, kind: str, index: int, traits: Traits) -> str | None:
    finer = _SMALL_IQ[mix]
    output = "IQ2_XXS" if mix.startswith("iq1") else finer if finer == "IQ3_S" else None
    return {
        "attn_v": "Q4_K" if traits.gqa_ratio >= 4 or traits.experts >= 4 else finer,
        "attn_k": "Q4_K" if traits.experts == 8 else None,
        "attn_output": "Q5_K" if traits.experts == 8 else output,
        "ffn_down": finer if index < traits.layers // 8 else None,
    }.get(kind)


def _attention_type(mix: str, kind: str, index: int, count: int, traits: Traits) -> str | None:
    if traits.experts == 8 and kind in ("attn_v", "attn_k"):
        return "Q8_0"
    if kind == "attn_v":
        chosen = _attn_v_type(mix, index, count, traits) or MIXES[mix].base
        return "Q5_K" if traits.is_70b and chosen in ("Q3_K", "Q4_K") else chosen
    if kind != "attn_output":
        return {"iq3_xs": "IQ3_XXS", "iq3_xxs": "IQ2_S"}.get(mix)
    if traits.experts == 8:
        return "Q5_K" if mix in ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", *_IQ3, *_IQ4) else None
    return {"q2_k": "Q3_K", "q3_k_m": "Q4_K", "q3_k_l": "Q5_K", "iq3_xxs": "IQ3_S", "iq3_m": "Q4_K"}.get(mix)


def _attn_v_type(mix: str, index: int, count: int, traits: Traits) -> str | None:
    high_gqa = traits.gqa_ratio >= 4
    return {
        "q2_k": "Q4_K" if high_gqa else "Q3_K",
        **dict.fromkeys(("q2_k_s", "iq3_xs", "iq3_s"), "Q4_K" if high_gqa else None),
        "iq3_xxs": "Q4_K" if high_gqa else None if traits.has_imatrix else "IQ3_S",
        "iq3_m": "Q4_K",
        "q3_k_m": "Q5_K" if index < 2 else "Q4_K",
        "q3_k_l": "Q5_K",
        "q4_k_s": "Q5_K" if index < 4 else None,
        **dict.fromkeys(("q4_k_m", "q5_k_m"), "Q6_K" if _gets_more_bits(index, count) else None),
        **dict.fromkeys(_IQ4, "Q5_K" if high_gqa else None),
    }.get(mix)


def _ffn_type(mix: str, kind: str, layer: int, traits: Traits) -> str | None:
    is_early, gets_more = layer < traits.layers // 8, _gets_more_bits(layer, traits.layers)
    if kind != "ffn_down":
        return "IQ3_XXS" if mix == "iq3_xs" and not is_early and layer < 7 * traits.layers // 8 else None
    early = {"q2_k_s": "Q4_K", "iq3_m": "Q4_K", "q4_k_s": "Q5_K"}
    early |= {"q4_0": "Q4_1", "q5_0": "Q5_1"} if traits.has_imatrix else dict.fromkeys(_IQ4, "Q5_K")
    return {
        "q2_k": "Q3_K",
        "iq3_xxs": None if traits.has_imatrix else "Q4_K" if is_early else "Q3_K",
        "iq3_m": "Q4_K" if traits.experts == 8 and gets_more else None,
        "q3_k_m": "Q5_K" if layer < traits.layers // 16 else "Q4_K",
        "q3_k_l": "Q5_K",
        **dict.fromkeys(("q4_k_m", "q5_k_m"), "Q6_K" if gets_more else None),
        **(early if is_early else {}),
    }.get(mix)


def needs_importance(name: str, type: str, mix: str) -> bool:
    """Whether llama-quantize refuses to give the tensor this type without an importance matrix."""
    is_coarse = (type in IQ_TYPES and type != "IQ3_S") or (mix, type) == ("q2_k_s", "Q2_K")
    return is_coarse and name not in (*_EMBEDDINGS, "output.weight")


def type_with_fallback(wanted: str, row_length: int) -> str:
    """Return `wanted` if its block size divides the row length, or else llama.cpp's fallback type, or else F16."""
    choices = wanted, _FALLBACKS.get(wanted, "F16"), "F16"
    return next(each for each in choices if row_length % GGML_TYPES[each].block_size == 0)
