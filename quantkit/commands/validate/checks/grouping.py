"""Findings in the order and the groups in which reports show them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from quantkit.core.errors import Finding
from quantkit.core.names import natural_key, without_indices


class Group(NamedTuple):
    """Findings that differ only in layer or expert."""

    first: Finding
    others: list[str]
    """Their subjects."""


def grouped(findings: Iterable[Finding]) -> list[Group]:
    """Errors first."""
    kinds: dict[object, dict[str, Finding]] = defaultdict(dict)
    seen = set()
    for each in sorted(findings, key=lambda finding: finding.severity):
        # A key of a config can be wrong in several ways at once.
        if (identity := (each.code, each.subject, each.engines, each.message * ("." not in each.subject))) not in seen:
            seen.add(identity)
            kinds[each.severity, each.code, without_indices(each.subject), *identity[2:]][each.subject] = each
    groups = [(kind, sorted(kind, key=natural_key)) for kind in kinds.values()]
    return [Group(kind[subjects[0]], subjects[1:]) for kind, subjects in groups]
