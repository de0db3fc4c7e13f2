"""The errors that quantkit raises. Each message names the file or tensor, what was found and how to fix it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

Severity = Literal["error", "warning"]


class Finding(NamedTuple):
    code: str
    """A stable identifier, in lower case with hyphens. docs/checking.md lists the built-in codes."""
    subject: str
    """The file, tensor, module or config key that has the problem."""
    message: str
    """What was found, as a sentence that names the subject."""
    remedy: str
    severity: Severity = "error"
    engines: tuple[str, ...] = ()
    """The engines that the problem affects. Empty if the checkpoint is faulty in every engine."""
    repairable: bool = False
    """Whether converting the checkpoint fixes the problem, in which case `convert` accepts the source."""

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}"


class QuantkitError(Exception):
    """Base of every error that quantkit raises on purpose."""

    code = "error"
    """The kind of error, as `--json` names it."""


class UsageError(QuantkitError):
    """An argument is invalid for any checkpoint, such as an unknown format or option, or a malformed size."""

    code = "usage"


class CheckpointError(QuantkitError):
    """The source is missing or corrupt, or cannot be written in the requested format."""

    code = "checkpoint"

    def __init__(self, message: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = findings


class OutputError(QuantkitError):
    """The destination is unsafe or cannot be written."""

    code = "output"


class DeviceError(QuantkitError):
    """The requested device or memory budget cannot do the work."""

    code = "device"


class PluginError(QuantkitError):
    """An installed format plugin is broken."""

    code = "plugin"


class PluginWarning(UserWarning):
    """An installed plugin cannot be used. The other plugins still work."""


class TextError(QuantkitError):
    """The text or prompt cannot be read, or its length does not fit the context window."""

    code = "text"


class QualityError(QuantkitError):
    """A model scored worse than the allowed limit. `report` is what the command would have returned."""

    code = "quality"

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def refusal(first: Finding, *others: Finding) -> CheckpointError:
    """Build the error for findings that prevent a checkpoint from being read or converted."""
    more = f" `quantkit validate` lists this fault and {len(others):,} more." if others else ""
    return CheckpointError(f"{first}{more}", [first, *others])


FETCH_AGAIN = "Fetch the file again."


def refuse(code: str, subject: object, fault: str, remedy: str = FETCH_AGAIN) -> CheckpointError:
    """Build the error for one finding. `fault` completes a sentence that starts with `subject`, as in "is missing"."""
    return refusal(Finding(code, str(subject), f"{subject} {fault}.", remedy))


def damaged(path: object, kind: str, fault: str) -> CheckpointError:
    return refuse("damaged-file", path, f"is not a valid {kind}: {fault}")


def truncated(path: object, missing_bytes: int, exact: bool = True) -> CheckpointError:
    amount = f"{'' if exact else 'at least '}{missing_bytes:,}"
    return refuse("truncated-file", path, f"is truncated: {amount} bytes are missing")
