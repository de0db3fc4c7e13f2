"""`convert --check`: scoring a staged output against its source, before it is published."""

from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from quantkit import registry
from quantkit.checkpoint import Checkpoint
from quantkit.engine.outcome import Progress
from quantkit.errors import CheckpointError
from quantkit.layout import OutputFile
from quantkit.reports import ConvertReport
from quantkit.runner.measurement import measure, rehearse
from quantkit.source import resolve
from quantkit.trial import Trial

_SOURCE = "the source"


def check_source(checkpoint: Checkpoint, trial: Trial) -> None:
    """Refuse a check that cannot run before the conversion, not after it."""
    try:
        rehearse((_SOURCE, checkpoint), trial)
    except CheckpointError as error:
        cause = str(error).replace("--weights-only", "`quantkit perplexity --weights-only` afterwards")
        raise CheckpointError(f"Cannot check this model, though it converts without --check. {cause}") from None


def check_output(
    report: ConvertReport,
    source: Checkpoint,
    files: Iterable[OutputFile],
    locate: Callable[[str], Path],
    trial: Trial,
    progress: Progress | None,
) -> ConvertReport:
    """The output is opened from its own files, as a user's copy would be, through links that bear their names."""
    with TemporaryDirectory(prefix="quantkit-") as folder:
        for file in files:
            link = Path(folder, file.name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(locate(file.name))
        output = registry.open_checkpoint(resolve(Path(folder)))
        check = measure([("the output", output), (_SOURCE, source)], trial, progress)
    warnings = list(dict.fromkeys([*report.warnings, *check.warnings]))
    return report.model_copy(update={"check": check, "warnings": warnings})
