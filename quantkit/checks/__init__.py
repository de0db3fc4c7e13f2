"""Checks that hold for a model in any format. Those of a format and its engines are in `Format.validate`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from quantkit.checkpoint import Checkpoint
from quantkit.checks.head import check_head
from quantkit.checks.tensors import check_tensors
from quantkit.checks.tokens import check_tokens
from quantkit.errors import CheckpointError
from quantkit.findings import Finding
from quantkit.format import Format
from quantkit.inventory import CONFIG
from quantkit.names import natural, without_indices
from quantkit.scope import Scope
from quantkit.source import Source


class Group(NamedTuple):
    """Findings that differ only in layer or expert."""

    first: Finding
    others: list[str]
    """Their subjects."""


def check_model(checkpoint: Checkpoint) -> list[Finding]:
    """From headers and JSON files, but for a sample of a head that should equal the embedding."""
    checks = check_tensors, check_tokens, check_head
    return [finding for check in checks for finding in collect(CONFIG, partial(check, checkpoint))]


def check_format(format: Format, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterator[Finding]:
    """The format's own findings. One that leaves some engine of the scope able to load the model is a warning."""
    for finding in collect(source.name, lambda: format.validate(source, checkpoint, scope)):
        if not finding.engines or (set(scope.engines) <= set(finding.engines) and scope.engines):
            yield finding
        elif scope.among(*finding.engines):
            yield finding._replace(severity="warning")


def collect(subject: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """What a check finds, and then the refusal that stopped it, if one did."""
    try:
        yield from check()
    except CheckpointError as error:
        yield from findings_of(error, subject)


def findings_of(error: CheckpointError, subject: str) -> list[Finding]:
    return list(error.findings) or [Finding("unreadable", subject, str(error), "Mend that, and validate it again.")]


def grouped(findings: Iterable[Finding]) -> list[Group]:
    """Errors first."""
    kinds: dict[object, dict[str, Finding]] = defaultdict(dict)
    seen = set()
    for each in sorted(findings, key=lambda finding: finding.severity):
        # A key of a config can be wrong in several ways at once.
        if (identity := (each.code, each.subject, each.engines, each.message * ("." not in each.subject))) not in seen:
            seen.add(identity)
            kinds[each.severity, each.code, without_indices(each.subject), *identity[2:]][each.subject] = each
    groups = [(kind, sorted(kind, key=natural)) for kind in kinds.values()]
    return [Group(kind[subjects[0]], subjects[1:]) for kind, subjects in groups]
