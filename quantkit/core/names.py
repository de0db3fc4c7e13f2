"""Many tensor names in few words."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

_INDEX = re.compile(r"\.\d+(?=\.|$)")
_NUMBER = re.compile(r"\d+")
_MOST_NAMED = 5
_MOST_LISTED = 30


def without_indices(name: str) -> str:
    """`model.layers.*.mlp.gate` for the gate of any layer."""
    return _INDEX.sub(".*", name)


def without_wrappers(name: str) -> str:
    """A name less the prefixes that depend on which class saved the model."""
    return name.replace("language_model.", "", 1).removeprefix("model.").removeprefix("transformer.")


def natural_key(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return _NUMBER.sub(lambda number: number[0].zfill(8), name)


def printable(text: str) -> str:
    """With escapes for what could steer a terminal, reorder a line or fail to encode. Names come from anywhere."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def some_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def listed(names: Sequence[str]) -> str:
    """File names in full, unless there are more than a screen can show."""
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def by_reason(omissions: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The names of (name, reason) pairs, grouped under each reason."""
    groups: dict[str, list[str]] = {}
    for name, reason in omissions:
        groups.setdefault(reason, []).append(name)
    return groups


def collapse(names: Iterable[str]) -> list[str]:
    """Names that differ only in layer or expert number, as one: `model.layers.*.mlp.gate (58)`."""
    first: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for name in names:
        pattern = without_indices(name)
        first.setdefault(pattern, name)
        counts[pattern] += 1
    return [first[pattern] if count == 1 else f"{pattern} ({count:,})" for pattern, count in counts.items()]


def first_few(items: Iterable[Any]) -> str:
    """Tokens or ids, quoted for a message. Empty if there are none."""
    first = list(islice(items, _MOST_NAMED + 1))
    return ", ".join(map(repr, first[:_MOST_NAMED])) + (" and more" if len(first) > _MOST_NAMED else "")
