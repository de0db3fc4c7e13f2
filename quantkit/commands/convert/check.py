"""Step 6, check: validate the staged output before it is published, and with `--check` score it against the source."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from quantkit.commands.convert.args import ConvertArgs
from quantkit.commands.convert.open import as_warning, blocking_errors
from quantkit.commands.convert.plan import Plan
from quantkit.commands.convert.report import ConvertReport
from quantkit.commands.validate.checks import check_format, check_model, findings_of
from quantkit.commands.validate.checks.grouping import grouped
from quantkit.commands.validate.checks.scales import read_scalar
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import Scope
from quantkit.core.errors import CheckpointError
from quantkit.executor.outcome import Progress
from quantkit.executor.output.staging import Stage
from quantkit.formats import registry
from quantkit.io.source import resolve

_INVALID = "The output fails validation, so nothing was published."


def check_output(
    args: ConvertArgs, plan: Plan, stage: Stage, report: ConvertReport, progress: Progress | None
) -> ConvertReport:
    stage.check_intact()  # A source that changed during the run must not be reported as an invalid output.
    with TemporaryDirectory(prefix="quantkit-") as folder:
        # Links give the staged files their final names, so that they open as a user's copy would.
        for file in plan.layout.files:
            link = Path(folder, file.name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(stage.locate(file.name))
        output, warnings = _validate(Path(folder, plan.layout.files[-1].name if args.format.suffix else ""), args.allow)
        report.warnings.extend(warnings)
        if not args.check:
            return report
        from quantkit.commands.perplexity.evaluate import evaluate

        check = evaluate([("the output", output), ("the source", plan.checkpoint)], args.check, progress)
    warnings = list(dict.fromkeys([*report.warnings, *check.warnings]))
    return report.model_copy(update={"check": check, "warnings": warnings})


def _validate(path: Path, allow: Collection[str]) -> tuple[Checkpoint, list[str]]:
    """Open the output and refuse it if it has an error. Return it with the warnings that are new to the report."""
    try:
        output = resolve(path)
        format, checkpoint = registry.identify(output)
    except CheckpointError as error:
        raise CheckpointError(f"{_INVALID} {error}", findings_of(error, "the output")) from None
    # A fault in only some engines can come from the source's shapes, and the layout has already warned of it.
    own = list(check_format(format, output, checkpoint, Scope(format.engines, scalar=read_scalar)))
    general = (each for each in own if not each.engines or set(each.engines).issuperset(format.engines))
    if errors := [group.first for group in blocking_errors([*check_model(checkpoint), *general], allow)]:
        advice = f"To publish it as it is, pass --allow {errors[0].code}."
        raise CheckpointError(f"{_INVALID} {errors[0].message} {advice}", errors)
    # A fault that no conversion repairs comes from the values, which the layout has not seen.
    warnings = [as_warning(group) for group in grouped(each for each in own if each.engines and not each.repairable)]
    return replace(checkpoint, warnings=warnings), warnings
