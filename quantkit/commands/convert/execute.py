"""Step 5, execute: stage the output files and fill their byte ranges, on this machine or on a Ray cluster."""

from contextlib import AbstractContextManager
from functools import partial

from quantkit.commands.convert.args import ConvertArgs
from quantkit.commands.convert.plan import Plan
from quantkit.commands.convert.report import ConvertReport, with_outcome
from quantkit.executor.outcome import Progress
from quantkit.executor.output.fingerprint import Stamps, take_fingerprint
from quantkit.executor.output.staging import Stage, staged


def stage_output(args: ConvertArgs, plan: Plan, stamps: Stamps) -> AbstractContextManager[Stage]:
    """Create the staged files, or resume those of an earlier run that has the same fingerprint."""
    files = plan.layout.files
    fingerprint = take_fingerprint(plan.source, stamps, plan.checkpoint, args.to, args.request, files, plan.jobs)
    return staged(plan.check_destination, files, plan.jobs, fingerprint)


def execute(
    args: ConvertArgs, plan: Plan, stage: Stage, report: ConvertReport, progress: Progress | None
) -> ConvertReport:
    jobs, devices, budget_bytes = plan.jobs, args.devices, args.budget_bytes
    if args.ray:
        from quantkit.executor.ray.driver import execute_on_cluster

        outcome = execute_on_cluster(args.ray, jobs, plan.layout.files, stage, devices[0], budget_bytes, progress)
        return with_outcome(report, jobs, outcome)

    from quantkit.executor.local import execute_locally

    calibrator = None
    if args.corpus and (sample := plan.measurements.sample):
        from quantkit.calibration.calibrator import Calibrator

        calibrator = Calibrator(plan.checkpoint, plan.layout, jobs, sample, args.corpus.method, args.max_memory)
    calibrate = partial(calibrator.run, stage.folder) if calibrator else None
    outcome = execute_locally(jobs, stage.locate, stage.completed, devices, budget_bytes, progress, calibrate)
    if calibrator:
        update = {"calibration": calibrator.report, "warnings": [*report.warnings, *calibrator.warnings]}
        report = report.model_copy(update=update)
    return with_outcome(report, jobs, outcome)
