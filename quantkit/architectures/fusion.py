"""Modules that engines concatenate at load. They need one scheme, and under per-tensor FP8 one scale."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

MLA_PAIR = ("q_a_proj", "kv_a_proj_with_mqa")


class Fusion(NamedTuple):
    names: tuple[str, ...]
    """What the engines call the fused module."""
    shards: tuple[str, ...]
    optional: tuple[str, ...] = ()


# The first that applies claims its shards.
_FUSIONS = (
    Fusion(("in_proj_qkvgfab",), ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"), ("g_proj",)),
    Fusion(("qkv_proj",), ("q_proj", "k_proj"), ("v_proj",)),
    Fusion(("qkv_proj", "wqkv"), ("wq", "wk", "wv")),
    Fusion(("gate_up_proj",), ("gate_proj", "up_proj")),
    Fusion(("gate_up_proj", "w13"), ("w1", "w3")),
    Fusion(("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"), MLA_PAIR),
    Fusion(("in_proj_qkvz",), ("in_proj_qkv", "in_proj_z")),
    Fusion(("in_proj_ba",), ("in_proj_b", "in_proj_a")),
    Fusion(("fused_wqa_wkv",), ("wq_a", "wkv")),
)


class FusedGroup(NamedTuple):
    names: tuple[str, ...]
    modules: tuple[str, ...]


def fused_groups(modules: Iterable[str]) -> list[FusedGroup]:
    """The groups among these module names, with full names throughout."""
    children: dict[str, set[str]] = defaultdict(set)
    for module in modules:
        parent, dot, leaf = module.rpartition(".")
        children[parent + dot].add(leaf)
    groups = []
    for prefix, leaves in children.items():
        for fusion in _FUSIONS:
            if leaves.issuperset(fusion.shards):
                shards = [leaf for leaf in fusion.shards + fusion.optional if leaf in leaves]
                leaves.difference_update(shards)
                names = tuple(prefix + name for name in fusion.names)
                groups.append(FusedGroup(names, tuple(prefix + leaf for leaf in shards)))
    return groups


def expert_layer(module: str) -> str | None:
    """`….experts` for a routed expert or a stack of them. Engines build all of a layer's as one module."""
    prefix, experts, _ = module.partition(".experts.")
    return prefix + ".experts" if experts else None


def is_later_expert(name: str) -> bool:
    """Whether it belongs to a routed expert other than a layer's first."""
    return "1" <= name.partition(".experts.")[2][:1] <= "9"


def fused_modules(modules: Iterable[str]) -> list[tuple[str, ...]]:
    """The sets among these module names that engines load as one."""
    return [group.modules for group in fused_groups(modules)]
