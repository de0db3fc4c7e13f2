"""Checks that hold for a model in any format. Those of a format and its engines are in `Format.validate`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from quantkit.commands.validate.checks.files import check_pointers
from quantkit.commands.validate.checks.head import check_head
from quantkit.commands.validate.checks.tensors import check_rope, check_tensors
from quantkit.commands.validate.checks.tokens import check_tokens
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import Scope
from quantkit.core.errors import CheckpointError, Finding
from quantkit.formats.base import Format
from quantkit.io.inventory import CONFIG
from quantkit.io.source import Source


def check_model(checkpoint: Checkpoint) -> list[Finding]:
    """From headers and JSON files, but for a sample of a head that should equal the embedding."""
    checks = check_tensors, check_rope, check_pointers, check_tokens, check_head
    return [finding for check in checks for finding in collect(CONFIG, partial(check, checkpoint))]


def check_format(format: Format, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterator[Finding]:
    """The format's own findings, less those that concern only engines outside the scope."""
    findings = collect(source.name, lambda: format.validate(source, checkpoint, scope))
    return (each for each in findings if not each.engines or scope.among(*each.engines))


def for_any_engine(findings: Iterable[Finding], scope: Scope) -> list[Finding]:
    """If some engine of the scope has no error among them, the errors of the others become warnings."""
    findings = list(findings)
    failing = {engine for each in findings if each.severity == "error" for engine in each.engines or scope.engines}
    if failing.issuperset(scope.engines):
        return findings
    return [each._replace(severity="warning") for each in findings]


def collect(subject: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """What a check finds, and then the refusal that stopped it, if one did."""
    try:
        yield from check()
    except CheckpointError as error:
        yield from findings_of(error, subject)


def findings_of(error: CheckpointError, subject: str) -> list[Finding]:
    return list(error.findings) or [Finding("unreadable", subject, str(error), "Mend that, and validate it again.")]
