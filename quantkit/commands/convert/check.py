"""`convert --check`: scoring a staged output against its source, before it is published."""

from quantkit.commands.convert.report import ConvertReport
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.commands.perplexity.evaluate import check_scorable, measure
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.executor.outcome import Progress

_SOURCE = "the source"


def check_source(checkpoint: Checkpoint, trial: PerplexityArgs) -> None:
    """Refuse a check that cannot run before the conversion, not after it."""
    try:
        check_scorable((_SOURCE, checkpoint), trial)
    except CheckpointError as error:
        cause = str(error).replace("--weights-only", "`quantkit perplexity --weights-only` afterwards")
        raise CheckpointError(f"This model converts without --check, but cannot be checked: {cause}") from None


def check_output(
    report: ConvertReport, source: Checkpoint, output: Checkpoint, trial: PerplexityArgs, progress: Progress | None
) -> ConvertReport:
    check = measure([("the output", output), (_SOURCE, source)], trial, progress)
    warnings = list(dict.fromkeys([*report.warnings, *check.warnings]))
    return report.model_copy(update={"check": check, "warnings": warnings})
