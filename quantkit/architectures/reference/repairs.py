"""Work out the right names for tensors that are stored under a stray prefix, or under their in-memory names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from quantkit.architectures.reference.names import NameMap, stacks_experts

_BEFORE_LAYER = re.compile(r".*?\.\d+\.")


def shortened_names(
    names: NameMap, unused: Collection[str], absent: Collection[str], filled: Collection[str]
) -> dict[str, str]:
    """Remove stray prefixes from the unused names, if that gives each absent parameter exactly one tensor.

    A cut applies to all the unused names that start alike, so it cannot fill a gap with a draft layer's tensor.
    """
    renamed: dict[str, str] = {}
    remaining = set(absent)
    while remaining:
        cuts: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for name in unused:
            for old, new in _cuts(name) if name not in renamed else ():
                cuts[old, new][name] = new + name.removeprefix(old)
        gains = {cut: _keys(names, new_names.values()) for cut, new_names in cuts.items()}
        gains = {cut: keys for cut, keys in gains.items() if keys & remaining and keys.isdisjoint(filled)}
        if not gains:
            return {}
        # The cut that finds the most parameters wins, and then the shortest.
        best = max(gains, key=lambda cut: (len(gains[cut] & remaining), len(cut[1]) - len(cut[0])))
        rivals = (cut for cut in gains if gains[cut] & gains[best] and cuts[cut].keys().isdisjoint(cuts[best]))
        if any(rivals):  # two copies, such as a student and a teacher
            return {}
        renamed |= cuts[best]
        remaining -= gains[best] | names.tied_to(gains[best])
    return renamed


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Yield the ways to shorten a name, as (old prefix, new prefix). The layer's number and all after it are kept."""
    parts = name.removesuffix(".weight").removesuffix(".bias").split(".")[:-1]
    ends = (index - part.isdecimal() for index, part in enumerate(parts) if part.isdecimal() or part == "mtp")
    parts = parts[: max(0, next(ends, len(parts)))]
    for stop in range(1, len(parts) + 1):
        for start in range(stop):
            yield "".join(f"{part}." for part in parts[:stop]), "".join(f"{part}." for part in parts[:start])


def _keys(names: NameMap, stored: Collection[str]) -> set[str]:
    """Return the parameters that these tensors fill. A converter that splits a tensor fills several."""
    keys: set[str] = set()
    for key, pattern in map(names.in_memory, stored):
        targets = names.converter_of[pattern].target_patterns if pattern else [key]
        keys.update(key.replace(targets[0], target) for target in targets)
    return keys & names.state.keys()


def saved_names(names: NameMap, direct: dict[str, str], ships_stacks: bool) -> dict[str, list[str]]:
    """Return `Comparison.saved_names`. `direct` maps the tensors that load without a converter to their parameters.

    A checkpoint counts as a raw state dict only if it has a stack of experts that transformers would save otherwise.
    Other in-memory names prove nothing, since some families are published under them. With `ships_stacks`, the family
    is published with stacks too.
    """
    # transformers' renamings are not one to one. If any tensor has its name on disk already, only stacks are renamed.
    on_disk = any(_within_layer(name) != _within_layer(key) for name, key in direct.items())
    found: dict[str, list[str]] = {}
    is_raw = False
    for name, key in direct.items():
        is_stack = names.state[key].ndim == 3 and "experts" in key
        saved, converter = names.saved(key)
        if ships_stacks if is_stack else on_disk:
            continue
        if converter and not stacks_experts(converter.operations):
            found[name] = []
        elif all(names.in_memory(each.replace("*", "0"))[0] == key for each in saved):
            found[name] = saved
        is_raw |= is_stack and name in found and _within_layer(saved[0]) != _within_layer(name)
    return found if is_raw else {}


def _within_layer(name: str) -> str:
    return name[match.end() :] if (match := _BEFORE_LAYER.match(name)) else ""
