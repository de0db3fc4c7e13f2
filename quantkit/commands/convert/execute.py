"""The steps of `conversion.carry_out`, in its order. Those that need numpy or torch import them late."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from quantkit.commands import html_page
from quantkit.commands.convert import preflight
from quantkit.commands.convert.args import ConvertArgs
from quantkit.commands.convert.plan import Plan
from quantkit.commands.convert.report import ConvertReport, as_dry_run, describe_plan, with_outcome
from quantkit.commands.perplexity.report import describe_failed_gate
from quantkit.core.errors import QualityError, UsageError
from quantkit.executor.outcome import Progress
from quantkit.executor.output.fingerprint import take_fingerprint
from quantkit.executor.output.staging import Stage, staged
from quantkit.io.hub.cache import is_offline
from quantkit.io.source import Source, hub_address, reach

if TYPE_CHECKING:
    from quantkit.calibration.calibrator import Calibrator


def reached_source(args: ConvertArgs) -> AbstractContextManager[Source]:
    src, revision, token, stream = args.origin
    on_hub, download = hub_address(src, revision), not (args.dry_run or stream)
    if stream and not on_hub:
        raise UsageError(f"--stream is for a hub id, and {src} is a path here. Leave it out.")
    if args.ray and on_hub and download and not is_offline():
        from quantkit.executor.ray.driver import check_before_download

        check_before_download(args.ray, args.devices[0])
    return reach(src, revision, token, download=download, to_copy=not args.dry_run)


def describe(args: ConvertArgs, plan: Plan, warnings: list[str]) -> ConvertReport:
    """The report as far as it is known beforehand. Refuses what would fail only after the work."""
    destination = plan.check_destination()
    device, warnings = ",".join(args.devices), [*warnings, *destination.warnings]
    report = describe_plan(plan.source, plan.checkpoint, plan.layout, plan.jobs, args.to, device, warnings)
    report.notes.extend(args.notes)
    if args.trial:
        from quantkit.commands.convert import check as checking

        checking.check_source(plan.checkpoint, args.trial)
    return as_dry_run(report, plan.jobs, destination) if args.dry_run else report


def calibrator_for(args: ConvertArgs, plan: Plan) -> Calibrator | None:
    """Made before anything is staged, since it may refuse the model or the text."""
    if not args.corpus:
        return None
    from quantkit.calibration.calibrator import Calibrator

    return Calibrator(plan.checkpoint, plan.layout, plan.jobs, args.corpus, args.max_memory)


def staged_output(args: ConvertArgs, plan: Plan) -> AbstractContextManager[Stage]:
    files = plan.layout.files
    fingerprint = take_fingerprint(plan.source, plan.stamps, plan.checkpoint, args.to, args.request, files, plan.jobs)
    return staged(plan.check_destination, files, plan.jobs, fingerprint)


def execute(
    args: ConvertArgs,
    plan: Plan,
    calibrator: Calibrator | None,
    stage: Stage,
    report: ConvertReport,
    progress: Progress | None,
) -> ConvertReport:
    jobs, devices, budget_bytes = plan.jobs, args.devices, args.budget_bytes
    if args.ray:
        from quantkit.executor.ray.driver import execute_on_cluster

        outcome = execute_on_cluster(args.ray, jobs, plan.layout.files, stage, devices[0], budget_bytes, progress)
    else:
        from quantkit.executor.local import execute as execute_here

        prelude = calibrator.run if calibrator else None
        outcome = execute_here(jobs, stage.locate, stage.completed, devices, budget_bytes, progress, prelude)
    return with_outcome(calibrator.added_to(report) if calibrator else report, jobs, outcome)


def check(
    args: ConvertArgs, plan: Plan, stage: Stage, report: ConvertReport, progress: Progress | None
) -> ConvertReport:
    """Validate the staged files, and score them if the order has a trial."""
    stage.check_intact()  # or validation would blame the output
    with preflight.opened_output(plan.layout.files, stage.locate, bool(args.format.suffix), args.allow) as output:
        report.warnings.extend(output.warnings)
        if not args.trial:
            return report
        from quantkit.commands.convert import check as checking

        return checking.check_output(report, plan.checkpoint, output, args.trial, progress)


def conclude(args: ConvertArgs, report: ConvertReport) -> ConvertReport:
    """Write the page, and raise if the check failed."""
    failed = report.check if report.check and not report.check.passed else None
    if args.page:
        if (report.dry_run or failed) and not args.format.suffix and args.page.is_relative_to(args.destination):
            report.warnings.append(f"{args.page} was not written, since it would be alone in the destination.")
        else:
            html_page.write(args.page, html_page.of_conversion(report, str(args.origin.src)))
    if failed:
        raise QualityError(
            f"{describe_failed_gate(failed)}. Nothing was published. Raise the limit, or use --skip.", report
        )
    return report
