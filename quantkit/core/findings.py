"""What a check says about a checkpoint. Readers raise findings, and `validate` lists them."""

from typing import Literal, NamedTuple

from quantkit.core.errors import CheckpointError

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


def refusal(first: Finding, *others: Finding) -> CheckpointError:
    """The error to raise for findings that stop a checkpoint from being read or converted."""
    more = f" `quantkit validate` lists this fault and {len(others):,} more." if others else ""
    return CheckpointError(f"{first}{more}", [first, *others])
