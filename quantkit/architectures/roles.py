"""What a tensor is to the model, from the dotted components of its name.

A header cannot tell an embedding from a linear layer, so projections are an allow-list: a matrix with an
unknown name is reported and left as it is.
"""

import re
from enum import StrEnum
from functools import cache

from quantkit.core.checkpoint import Weight
from quantkit.core.names import without_indices


class Role(StrEnum):
    PROJECTION = "projection"
    EXPERT = "expert"
    ROUTER = "router"
    EMBEDDING = "embedding"
    HEAD = "head"
    NORM = "norm"
    BIAS = "bias"
    TOWER = "vision/audio"
    AUXILIARY = "auxiliary"
    """A known linear layer that engines build unquantized, or whose shape breaks their rules."""
    STATE = "state"
    """A parameter that models keep in float32 on purpose."""
    UNKNOWN = "unknown"
    """A matrix that no table here names."""
    OTHER = "other"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COLUMN_PARALLEL = _names("""
    q_proj k_proj v_proj qkv_proj q_b_proj kv_b_proj wq wk wv wq_b wkv_b wo_a wqkv Wqkv W_pack query_key_value c_attn
    gate_proj up_proj gate_up_proj w1 w3 fc1 fc_in c_fc dense_h_to_4h in_proj_qkv in_proj_z in_proj_qkvz
""")
ROW_PARALLEL = _names("o_proj out_proj wo wo_b dense down_proj w2 fc2 fc_out c_proj dense_4h_to_h")
_REPLICATED = _names("q_a_proj kv_a_proj_with_mqa wq_a wkv wkv_a")
_PROJECTIONS = COLUMN_PARALLEL | ROW_PARALLEL | _REPLICATED

HEADS = _names("lm_head lm_heads head output embed_out output_layer score classifier")
_EMBEDDINGS = _names("wte wpe embed embedding embeddings shared")
_ROUTERS = _names("gate router shared_expert_gate")
_AUXILIARY = _names("in_proj_a in_proj_b in_proj_ba eh_proj weights_proj")
_STATE = _names("e_score_correction_bias expert_bias A_log dt_bias sinks inv_freq")
_STACKS = _names("input_linear output_linear")
_LAYER = re.compile(r"\blayers\.(\d{1,9})\.")
_TOWER = re.compile(
    r"visual|vision|audio|vit|sam_model|vpm|apm|resampler|connector|mlp1|aligner|speech_encoder|embed_(vision|audio)"
    r"|(vision|visual|image|audio|video)_\w+|\w*projector|modality_projection"
)


def tower_of(name: str) -> str | None:
    """The component that puts a tensor in a vision or audio tower, or in its projector."""
    return next((part for part in name.split(".") if _TOWER.fullmatch(part)), None)


def is_mtp_tensor(name: str, layers: int | None) -> bool:
    """Whether it belongs to multi-token prediction, in a model of so many layers. No plain forward pass runs that."""
    match = _LAYER.search(name)
    return "mtp" in name.split(".") or bool(match and layers and int(match[1]) >= layers)


def role_of(weight: Weight) -> Role:
    # Layers and experts differ only in their numbers, so few distinct names are ever classified.
    return _role(without_indices(weight.name), len(weight.shape))


def is_matrix(weight: Weight) -> bool:
    """Whether an engine could take it for a linear layer, or for a stack of them."""
    if len(weight.shape) == 2:
        return weight.name.endswith("_proj.weight") or (
            weight.name.endswith(".weight") and role_of(weight) != Role.NORM
        )
    return len(weight.shape) == 3 and role_of(weight) == Role.EXPERT


@cache
def _role(name: str, rank: int) -> Role:
    *parents, leaf = name.removesuffix(".weight").replace(".*", "").split(".")
    if tower_of(name):
        return Role.TOWER
    if leaf in _STATE:
        return Role.STATE
    if rank == 3 and (leaf in _STACKS or ("experts" in parents and not leaf.endswith("bias"))):
        return Role.EXPERT
    if leaf.endswith("bias"):
        return Role.BIAS
    if "norm" in leaf.lower() or leaf.startswith("ln_"):
        return Role.NORM
    if rank != 2 or not name.endswith(".weight"):
        return Role.OTHER
    if leaf in _ROUTERS or (parents and parents[-1] in _ROUTERS):
        return Role.ROUTER
    if leaf in HEADS or "lm_head" in parents:
        return Role.HEAD
    if leaf in _EMBEDDINGS or leaf.startswith("embed_") or leaf.endswith(("_embeddings", "_embedding", "_embed")):
        return Role.EMBEDDING
    if leaf in _AUXILIARY or (leaf == "fc" and "mtp" in parents):
        return Role.AUXILIARY
    if leaf in _PROJECTIONS:
        return Role.EXPERT if "experts" in parents else Role.PROJECTION
    return Role.UNKNOWN
