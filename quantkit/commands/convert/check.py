"""Step 6, check: validate the staged output before it is published, and with `--check` score it against the source."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from quantkit.commands.checks import check_format, check_model, findings_of, grouped
from quantkit.commands.checks.scales import read_scalar
from quantkit.commands.convert.execute import Staged
from quantkit.commands.convert.open import blocking_errors, warning_text
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import Scope
from quantkit.core.errors import CheckpointError
from quantkit.executor.outcome import Progress
from quantkit.formats import registry
from quantkit.io.source import resolve

_INVALID_OUTPUT = "The output fails validation, so nothing was written."


def check_outputs(outputs: Sequence[Staged], progress: Progress | None) -> list[Staged]:
    """Under `--check` the source is scored once for all the outputs."""
    with ExitStack() as stack:
        opened = [stack.enter_context(_validated(each)) for each in outputs]
        if not (args := outputs[0].plan.args).check:
            return list(outputs)
        from quantkit.commands.perplexity.evaluate import evaluate

        names = [each.plan.path.name if args.release else "the output" for each in outputs]
        baseline = "the source", outputs[0].plan.checkpoint
        checks = evaluate(list(zip(names, opened, strict=True)), baseline, args.check, progress)
    return [each.updated(check.warnings, check=check) for each, check in zip(outputs, checks, strict=True)]


@contextmanager
def _validated(staged: Staged) -> Iterator[Checkpoint]:
    plan, stage, report = staged
    stage.check_intact()  # A source that changed during the run must not be reported as an invalid output.
    with TemporaryDirectory(prefix="quantkit-") as folder:
        # Symlinks give the staged files their final names, so that they open as the published output will.
        for file in plan.layout.files:
            link = Path(folder, file.name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(stage.locate(file.name))
        output, warnings = _validate(Path(folder, plan.path.name if plan.args.format.suffix else ""), plan.args.allow)
        report.warnings.extend(warnings)
        yield output


def _validate(path: Path, allow: Collection[str]) -> tuple[Checkpoint, list[str]]:
    """Open the output and refuse it if it has an error. Return it with the warnings that the report lacks."""
    try:
        output = resolve(path)
        format, checkpoint = registry.identify(output)
    except CheckpointError as error:
        raise CheckpointError(f"{_INVALID_OUTPUT} {error}", findings_of(error, "the output")) from None
    # An error in only some engines does not block: the source's shapes can cause it, and the plan has warned of it.
    findings = list(check_format(format, output, checkpoint, Scope(format.engines, scalar=read_scalar)))
    general = (each for each in findings if not each.engines or set(each.engines).issuperset(format.engines))
    if errors := [group.first for group in blocking_errors([*check_model(checkpoint), *general], allow)]:
        advice = f"To write it as it is, pass --allow {errors[0].code}."
        raise CheckpointError(f"{_INVALID_OUTPUT} {errors[0].message} {advice}", errors)
    # An engine's finding that no conversion can repair comes from the values, so the plan could not warn of it.
    warnings = [warning_text(group) for group in grouped(f for f in findings if f.engines and not f.repairable)]
    return replace(checkpoint, warnings=warnings), warnings
