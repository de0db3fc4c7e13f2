"""The tensors that config.json calls for, in the model types that are built like Llama.

A key that the config leaves out takes a default of its model class, so the sizes that need it stay unknown.
"""

import re
from collections.abc import Collection

from quantkit.architectures.config import integer, language_settings, model_type
from quantkit.architectures.roles import tower_of
from quantkit.core.checkpoint import Json

Sizes = tuple[int | None, ...]
"""A shape, with None for each size that is not known."""

# Where head_dim is left out, the first kind divides the hidden size and the second has a number of its own.
_EVEN_HEADS = "llama mistral mixtral qwen2 qwen2_moe qwen3_moe phi3 granite smollm3 olmo2 olmoe "
_EVEN_HEADS += "qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text"
_OWN_HEADS = "qwen3 qwen3_vl_text gemma gemma2 gemma3_text glm4 glm4_moe deepseek_v2 deepseek_v3 kimi_k2"
KNOWN_TYPES = frozenset(f"{_EVEN_HEADS} {_OWN_HEADS}".split())

_LATENT = ("kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
ATTENTIONS = (
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("qkv_proj", "o_proj"),
    ("q_proj", *_LATENT),
    ("q_a_proj", "q_b_proj", *_LATENT),
)
MLPS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("gate", "experts"))
EXPERTS = (*MLPS[:2], ("w1", "w3", "w2"))
"""The ways to make up a layer's attention, its MLP, and an expert."""
_LEAVES = "|".join(sorted({leaf for leaves in (*ATTENTIONS, *MLPS) for leaf in leaves}))
_ATTENTION = re.compile(r"layers\.\d+\.\w*(attn|attention)\.(?!.*norm).+\.weight")
_PROJECTION = re.compile(rf"layers\.\d+\.(self_attn|mlp|block_sparse_moe)\.({_LEAVES})\.")


def is_known(config: Json, names: Collection[str]) -> bool:
    """Whether the tables apply. Some publishers store these models under names of their own."""
    return model_type(language_settings(config)) in KNOWN_TYPES and not _is_renamed(names)


def _is_renamed(names: Collection[str]) -> bool:
    """Whether no projection has a usual name. Some rename only the attention's, so those decide if there are any."""
    attention = [name for name in names if "att" in name and _ATTENTION.search(name) and not tower_of(name)]
    usual = (name for name in attention or names if _PROJECTION.search(name) and not tower_of(name))
    return any(".0." in name for name in names) and not any(usual)


def expert_count(config: Json) -> int | None:
    return integer(language_settings(config), "n_routed_experts", "num_local_experts", "num_experts")


def _times(*factors: int | None) -> int | None:
    product = 1
    for factor in factors:
        if factor is None:
            return None
        product *= factor
    return product


def _plus(first: int | None, second: int | None) -> int | None:
    return first and second and first + second


def layer_shapes(config: Json) -> dict[str, Sizes]:
    """By a weight's name within its layer, less `.weight`, with `*` for an expert's number."""
    settings = language_settings(config)
    hidden, inner = integer(settings, "hidden_size"), integer(settings, "intermediate_size")
    shapes: dict[str, Sizes] = {f"self_attn.{leaf}": shape for leaf, shape in _attention(settings, hidden).items()}
    shapes |= {f"{place}_layernorm": (hidden,) for place in ("input", "post_attention")}
    shapes |= {"mlp.gate_up_proj": (_times(2, inner), hidden), "mlp.gate": (expert_count(config), hidden)}
    for parent, leaves, size in (
        ("mlp", MLPS[0], inner),
        ("mlp.experts.*", MLPS[0], integer(settings, "moe_intermediate_size")),
        ("block_sparse_moe.experts.*", EXPERTS[2], inner),
    ):
        gate, up, down = (f"{parent}.{leaf}" for leaf in leaves)
        shapes |= {gate: (size, hidden), up: (size, hidden), down: (hidden, size)}
    return shapes


def _attention(settings: Json, hidden: int | None) -> dict[str, Sizes]:
    heads = integer(settings, "num_attention_heads")
    if rank := integer(settings, "kv_lora_rank"):
        plain, rotary, value = (integer(settings, f"{key}_head_dim") for key in ("qk_nope", "qk_rope", "v"))
        queries, query_rank = _times(heads, _plus(plain, rotary)), integer(settings, "q_lora_rank")
        return {
            "q_proj": (queries, hidden),
            "q_a_proj": (query_rank, hidden),
            "q_b_proj": (queries, query_rank),
            "kv_a_proj_with_mqa": (_plus(rank, rotary), hidden),
            "kv_b_proj": (_times(heads, _plus(plain, value)), rank),
            "o_proj": (hidden, _times(heads, value)),
        }
    size = integer(settings, "head_dim")
    if not size and hidden and heads and model_type(settings) in _EVEN_HEADS.split():
        size = hidden // heads
    queries, keys = _times(heads, size), _times(integer(settings, "num_key_value_heads"), size)
    return {
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "qkv_proj": (_plus(queries, _times(2, keys)), hidden),
        "o_proj": (hidden, queries),
    }
