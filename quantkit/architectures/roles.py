"""Each tensor's role in the model, inferred from the dotted components of its name.

A header cannot tell an embedding from a linear layer, so only the projections that some family's record names are
quantized. A matrix with an unknown name is reported and left as it is.
"""

import re
from collections.abc import Collection
from enum import StrEnum
from functools import cache

from quantkit.architectures.config import integer
from quantkit.architectures.registry import known_modules
from quantkit.core.checkpoint import Json, Weight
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
    """A matrix whose name is not known."""
    OTHER = "other"


HEADS = frozenset(("lm_head", "lm_heads", "head", "output", "embed_out", "output_layer", "score", "classifier"))
_EMBEDDINGS = ("wte", "wpe", "embed", "embedding", "embeddings", "shared")
_ROUTERS = ("gate", "router", "router_mlp", "shared_expert_gate")
_LAYER = re.compile(r"\blayers\.(\d{1,9})\.")
_MLP = re.compile(r"mlp\.|ffn\.|feed_forward\.|\.(up_proj|down_proj|fc[12])$")
_TOWER = re.compile(
    r"visual|vision|audio|vit|sam_model|vpm|apm|resampler(_model)?|connector|mlp1|aligner|speech_encoder|embed_(vision|audio)"
    r"|(vision|visual|image|audio|video)_\w+|\w*projector|modality_projection|patch_merger|patch_merge_mlp"
)


@cache
def leaf_names(*fields: str) -> frozenset[str]:
    """Return the names that any family lists in these fields of its `Modules`."""
    return frozenset(name for each in known_modules() for field in fields for name in getattr(each, field).split())


def tower_of(name: str) -> str | None:
    """Return the component of a tensor's name that denotes a vision or audio tower or its projector, if any does."""
    return next((part for part in name.split(".") if _TOWER.fullmatch(part)), None)


def is_mtp_tensor(name: str, layers: int | None) -> bool:
    """Whether a tensor belongs to multi-token prediction (MTP), which an ordinary forward pass does not run."""
    match = _LAYER.search(name)
    return "mtp" in name.split(".") or bool(match and layers and int(match[1]) >= layers)


def mtp_tensors(config: Json, names: Collection[str]) -> set[str]:
    """Return the MTP tensors. A layer after the last counts only if the config or its tensors mark it as MTP."""
    layers = integer(config, "num_hidden_layers")
    found = {name: _LAYER.search(name) for name in names if is_mtp_tensor(name, layers)}
    numbers = {int(match[1]) for name, match in found.items() if match and (".eh_proj." in name or ".enorm." in name)}
    end = (layers or 0) + (integer(config, "num_nextn_predict_layers", "num_mtp_layers") or 0)
    return {
        name
        for name, match in found.items()
        if not match or is_mtp_tensor(name, None) or int(match[1]) < end or int(match[1]) in numbers
    }


def role_of(weight: Weight) -> Role:
    # Layers and experts differ only in their numbers, so few distinct names are ever classified.
    return _role(without_indices(weight.name), len(weight.shape))


def is_dense_mlp(weight: Weight) -> bool:
    """Whether the weight is a projection of an MLP that is neither a routed nor a shared expert."""
    return role_of(weight) == Role.PROJECTION and bool(_MLP.search(weight.module)) and "expert" not in weight.module


def is_row_parallel(weight: Weight) -> bool:
    """Whether the weight is the last projection of an attention or an MLP, such as o_proj or down_proj."""
    return weight.module.rpartition(".")[2] in leaf_names("row_parallel")


def is_matrix(weight: Weight) -> bool:
    """Whether an engine could take the weight for a linear layer, or for a stack of experts."""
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
    if leaf in leaf_names("state"):
        return Role.STATE
    if rank == 3 and (leaf in leaf_names("expert_stacks") or ("experts" in parents and not leaf.endswith("bias"))):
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
    if leaf in leaf_names("auxiliary") or (leaf == "fc" and "mtp" in parents):
        return Role.AUXILIARY
    if leaf in leaf_names("column_parallel", "row_parallel", "replicated"):
        return Role.EXPERT if "experts" in parents else Role.PROJECTION
    return Role.UNKNOWN
