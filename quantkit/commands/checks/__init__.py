"""Run the checks that apply to any format, and group their findings. A format adds its own in `Format.validate`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from quantkit.commands.checks.config import check_config
from quantkit.commands.checks.files import check_lfs_pointers
from quantkit.commands.checks.head import check_tied_head
from quantkit.commands.checks.tensors import check_tensors
from quantkit.commands.checks.tokens import check_tokens
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import Scope
from quantkit.core.errors import CheckpointError, Finding
from quantkit.core.names import natural_key, without_indices
from quantkit.formats.base import Format
from quantkit.io.files import CONFIG
from quantkit.io.source import Source


def check_model(checkpoint: Checkpoint) -> list[Finding]:
    """Check the headers and JSON files. The only weights read are a tied head and its embedding."""
    checks = check_tensors, check_config, check_lfs_pointers, check_tokens, check_tied_head
    return [finding for check in checks for finding in run_check(CONFIG, partial(check, checkpoint))]


def check_format(format: Format, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterator[Finding]:
    """Return the format's own findings, except those that apply only to engines outside `scope`."""
    findings = run_check(source.name, lambda: format.validate(source, checkpoint, scope))
    return (each for each in findings if not each.engines or scope.among(*each.engines))


def run_check(subject: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """Yield the findings of `check`. If it raises a `CheckpointError`, yield that as findings too."""
    try:
        yield from check()
    except CheckpointError as error:
        yield from findings_of(error, subject)


def findings_of(error: CheckpointError, subject: str) -> list[Finding]:
    return list(error.findings) or [Finding("unreadable", subject, str(error), "Fix that, and validate it again.")]


class Group(NamedTuple):
    """Findings that differ only in their layer or expert: the first in full, and the subjects of the others."""

    first: Finding
    others: list[str]


def grouped(findings: Iterable[Finding]) -> list[Group]:
    """Drop duplicate findings and group the rest, with errors before warnings."""
    kinds: dict[object, dict[str, Finding]] = defaultdict(dict)
    seen = set()
    for each in sorted(findings, key=lambda finding: finding.severity):
        # A subject without a dot is a config key. It can be wrong in several ways, so keep each of its messages.
        message = "" if "." in each.subject else each.message
        if (identity := (each.code, each.subject, each.engines, message)) not in seen:
            seen.add(identity)
            kinds[each.severity, each.code, without_indices(each.subject), each.engines, message][each.subject] = each
    groups = [(kind, sorted(kind, key=natural_key)) for kind in kinds.values()]
    return [Group(kind[subjects[0]], subjects[1:]) for kind, subjects in groups]
