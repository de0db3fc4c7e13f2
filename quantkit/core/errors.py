"""The errors quantkit raises. Each message names its subject, what was found and the way out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantkit.commands.reports import ConvertReport, PerplexityReport
    from quantkit.core.findings import Finding


class QuantkitError(Exception):
    """Base of every error that quantkit raises on purpose."""


class UsageError(QuantkitError):
    """The arguments are wrong whatever the checkpoint: an unknown format, option or size."""


class CheckpointError(QuantkitError):
    """The source is missing, damaged, or cannot be written in the requested format."""

    def __init__(self, message: str, findings: "Sequence[Finding]" = ()) -> None:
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

    def __init__(self, message: str, report: "PerplexityReport | ConvertReport | None" = None) -> None:
        super().__init__(message)
        self.report = report
