"""The errors quantkit raises. Each message names its subject, what was found and the way out."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

Severity = Literal["error", "warning"]


class Finding(NamedTuple):
    code: str
    """Stable, in lower case with hyphens. docs/cli.md lists the built-in ones."""
    subject: str
    """The file, tensor, module or key."""
    message: str
    """What was found, as a sentence that names the subject."""
    remedy: str
    severity: Severity = "error"
    engines: tuple[str, ...] = ()
    """Those that it concerns, if it is not a fault of the checkpoint wherever it is loaded."""
    repairable: bool = False
    """Whether a conversion leaves it behind, so that it is no reason to refuse the source."""

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}"


class QuantkitError(Exception):
    """Base of every error that quantkit raises on purpose."""


class UsageError(QuantkitError):
    """The arguments are wrong whatever the checkpoint: an unknown format, option or size."""


class CheckpointError(QuantkitError):
    """The source is missing, damaged, or cannot be written in the requested format."""

    def __init__(self, message: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = findings


class OutputError(QuantkitError):
    """The destination is unsafe or cannot be written."""


class DeviceError(QuantkitError):
    """The requested device or memory budget cannot do the work."""


class PluginError(QuantkitError):
    """An installed format plugin is broken."""


class PluginWarning(UserWarning):
    """An installed plugin cannot be used. The others can."""


class TextError(QuantkitError):
    """The text or prompt cannot be read, or does not suit the model's windows."""


class QualityError(QuantkitError):
    """A model scored worse than was allowed. `report` is what the command would have returned."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def refusal(first: Finding, *others: Finding) -> CheckpointError:
    """The error to raise for findings that stop a checkpoint from being read or converted."""
    more = f" `quantkit validate` lists this fault and {len(others):,} more." if others else ""
    return CheckpointError(f"{first}{more}", [first, *others])


FETCH_AGAIN = "Fetch the file again."


def refuse(code: str, subject: object, fault: str, remedy: str = FETCH_AGAIN) -> CheckpointError:
    """The error for one finding, where `fault` goes on from the subject: "is missing"."""
    return refusal(Finding(code, str(subject), f"{subject} {fault}.", remedy))


def damaged(path: object, kind: str, fault: str) -> CheckpointError:
    return refuse("damaged-file", path, f"is not a sound {kind}: {fault}")


def truncated(path: object, missing_bytes: int, exact: bool = True) -> CheckpointError:
    amount = f"{'' if exact else 'at least '}{missing_bytes:,}"
    return refuse("truncated-file", path, f"is truncated: {amount} bytes are missing")
