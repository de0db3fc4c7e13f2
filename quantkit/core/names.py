"""Normalizing, sorting and abbreviating tensor names, mostly for messages."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from itertools import chain, islice
from typing import Any

_INDEX = re.compile(r"\.\d+(?=\.|$)")
_NUMBER = re.compile(r"\d+")
# torch.compile, FSDP and activation checkpointing wrap modules at any depth. DDP, PEFT and TRL wrap the whole model.
_INNER_WRAPPERS = ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")
_OUTER_WRAPPERS = ("module.", "base_model.model.", "pretrained_model.")
_MAX_QUOTED = 5
_MAX_LISTED = 30


def without_indices(name: str) -> str:
    """Replace layer and expert numbers with `*`, as in `model.layers.*.mlp.gate`."""
    return _INDEX.sub(".*", name)


def without_wrappers(name: str) -> str:
    """Strip the prefixes that depend on which transformers class saved the model."""
    name = name.replace("language_model.", "", 1).replace("vision_tower.vision_model.", "vision_tower.")
    for prefix in ("model.", "transformer.", "backbone.", "text_model."):
        name = name.removeprefix(prefix)
    return name


def find_wrapper(names: Collection[str]) -> str | None:
    """Return a part of these names that a training wrapper added, such as `_orig_mod.`."""
    inner = (each for each in _INNER_WRAPPERS if any(each in name for name in names))
    wrapped = [name for name in names if not name.startswith("v_head.")]  # TRL's value head lies beside the model
    outer = (each for each in _OUTER_WRAPPERS if wrapped and all(name.startswith(each) for name in wrapped))
    return next(chain(inner, outer), None)


def unwrapped(name: str, wrapper: str) -> str:
    return name.replace(wrapper, "") if wrapper in _INNER_WRAPPERS else name.removeprefix(wrapper)


def natural_key(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return _NUMBER.sub(lambda number: number[0].zfill(8), name)


def printable(text: str) -> str:
    """Escape characters that could control a terminal, reorder a line or fail to encode. Names are untrusted."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def closest(typed: str, names: Iterable[str]) -> list[str]:
    """Return the name that `typed` is a misspelling of, if any. A name with other digits means something else."""
    digits = _NUMBER.findall(typed)
    return get_close_matches(typed, sorted(name for name in names if _NUMBER.findall(name) == digits), 1, cutoff=0.8)


def some_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def listed(names: Sequence[str]) -> str:
    """Join names with commas, and give only a count of those that would not fit on a screen."""
    rest = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def by_reason(omissions: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group the names in (name, reason) pairs by reason."""
    groups: dict[str, list[str]] = {}
    for name, reason in omissions:
        groups.setdefault(reason, []).append(name)
    return groups


def collapse(names: Iterable[str]) -> list[str]:
    """Merge names that differ only in layer or expert number, as in `model.layers.*.mlp.gate (58)`."""
    first: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for name in names:
        pattern = without_indices(name)
        first.setdefault(pattern, name)
        counts[pattern] += 1
    return [first[pattern] if count == 1 else f"{pattern} ({count:,})" for pattern, count in counts.items()]


def first_few(items: Iterable[Any]) -> str:
    """Quote the first few tokens or ids for a message. Return an empty string if there are none."""
    first = list(islice(items, _MAX_QUOTED + 1))
    return ", ".join(map(repr, first[:_MAX_QUOTED])) + (" and more" if len(first) > _MAX_QUOTED else "")
