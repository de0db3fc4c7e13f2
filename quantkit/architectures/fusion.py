"""Modules that engines concatenate at load. They must share a scheme, and under per-tensor FP8 a scale."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from quantkit.architectures.record import Fusion
from quantkit.architectures.registry import known_modules
from quantkit.core.checkpoint import Weight

MLA_PAIR = ("q_a_proj", "kv_a_proj_with_mqa")
# Granite's and Step's stacks have no `experts` in their names.
_STACK_BESIDE_ROUTER = re.compile(
    r"(?:(.*\.block_sparse_moe)\.\w+_linear|(.*\.moe)\.(?:gate|up|down)_proj)(?:\.weight)?"
)


class FusedGroup(NamedTuple):
    names: tuple[str, ...]
    """What the engines call the fused module."""
    modules: tuple[str, ...]


@cache
def _fusions() -> list[Fusion]:
    """Every family's fusions. The largest come first, because the first that matches takes its shards."""
    fusions = (fusion for modules in known_modules() for fusion in modules.fusions)
    return sorted(fusions, key=lambda fusion: -len(fusion.shards + fusion.optional))


def fused_groups(modules: Iterable[str]) -> list[FusedGroup]:
    """Find the modules that engines fuse. Names are given and returned in full."""
    children: dict[str, set[str]] = defaultdict(set)
    for module in modules:
        parent, dot, leaf = module.rpartition(".")
        children[parent + dot].add(leaf)
    groups = []
    for prefix, leaves in children.items():
        for fusion in _fusions():
            if leaves.issuperset(fusion.shards):
                shards = [leaf for leaf in fusion.shards + fusion.optional if leaf in leaves]
                leaves.difference_update(shards)
                names = tuple(prefix + name for name in fusion.names)
                groups.append(FusedGroup(names, tuple(prefix + leaf for leaf in shards)))
    return groups


def expert_layer(module: str) -> str | None:
    """Return `….experts` for a routed expert or a stack. Engines build all of a layer's experts as one module."""
    prefix, experts, _ = module.partition(".experts.")
    if not experts and (stack := _STACK_BESIDE_ROUTER.fullmatch(module)):
        return f"{stack[1] or stack[2]}.experts"
    return prefix + ".experts" if experts else None


def is_later_expert(name: str) -> bool:
    """Whether a tensor belongs to a routed expert other than a layer's first."""
    return "1" <= name.partition(".experts.")[2][:1] <= "9"


def fused_modules(modules: Iterable[str]) -> list[tuple[str, ...]]:
    """Return the groups of these modules that engines concatenate and load as one."""
    return [group.modules for group in fused_groups(modules)]


def fused_rows(weights: Iterable[Weight]) -> dict[str, int]:
    """Return, for each matrix outside the routed experts, the rows of the module that engines load it into."""
    rows = {each.module: each.shape[0] for each in weights if len(each.shape) == 2 and not expert_layer(each.name)}
    totals = {group: sum(map(rows.__getitem__, group)) for group in fused_modules(rows)}
    return rows | {module: total for group, total in totals.items() for module in group}
