"""Step 5, execute: stage the output files and fill their byte ranges, on this machine or on a Ray cluster."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

from quantkit.calibration.corpus import QEP
from quantkit.commands.convert.plan import Plan
from quantkit.commands.convert.report import ConvertReport, with_outcome
from quantkit.executor.outcome import Outcome, Progress
from quantkit.executor.output.fingerprint import Fingerprint, Stamps, take_fingerprint
from quantkit.executor.output.staging import Stage, staged


class Staged(NamedTuple):
    plan: Plan
    stage: Stage
    report: ConvertReport

    def updated(self, warnings: Iterable[str], **fields: object) -> "Staged":
        warnings = list(dict.fromkeys([*self.report.warnings, *warnings]))
        return self._replace(report=self.report.model_copy(update={**fields, "warnings": warnings}))

    def with_outcome(self, outcome: Outcome) -> "Staged":
        return self._replace(report=with_outcome(self.report, self.plan.jobs, outcome))


def fingerprint_of(plan: Plan, stamps: Stamps) -> Fingerprint:
    args = plan.args
    return take_fingerprint(plan.source, stamps, plan.checkpoint, args.to, args.request, plan.layout.files, plan.jobs)


def stage_output(plan: Plan, stamps: Stamps) -> AbstractContextManager[Stage]:
    """Create the staged files, or resume those of an earlier run that has the same fingerprint."""
    return staged(plan.check_destination, plan.layout.files, plan.jobs, fingerprint_of(plan, stamps))


def execute(outputs: Sequence[Staged], progress: Sequence[Progress | None]) -> list[Staged]:
    """Calibrated outputs share one pass through the model, except where calibration changes what later layers see."""
    passes: dict[int | None, list[int]] = {}
    for index, (plan, _, _) in enumerate(outputs):
        is_shared = plan.is_calibrated and plan.args.corpus and plan.args.corpus.method != QEP
        passes.setdefault(None if is_shared and not plan.layout.smoothing else index, []).append(index)
    done: dict[int, Staged] = {}
    for indices in passes.values():
        group, callbacks = [outputs[index] for index in indices], [progress[index] for index in indices]
        results = map(_on_cluster, group, callbacks) if group[0].plan.args.ray else _locally(group, callbacks)
        done.update(zip(indices, results, strict=True))
    return [done[index] for index in range(len(outputs))]


def _on_cluster(output: Staged, progress: Progress | None) -> Staged:
    from quantkit.executor.ray.driver import execute_on_cluster

    plan, args = output.plan, output.plan.args
    assert args.ray
    settings = args.devices[0], args.budget_bytes, progress
    return output.with_outcome(execute_on_cluster(args.ray, plan.jobs, plan.layout.files, output.stage, *settings))


def _locally(outputs: Sequence[Staged], progress: Sequence[Progress | None]) -> list[Staged]:
    from quantkit.executor.local import LocalRun

    first, args = outputs[0].plan, outputs[0].plan.args
    runs = [
        LocalRun(plan.jobs, stage.locate, stage.completed, args.devices, callback, plan.is_calibrated)
        for (plan, stage, _), callback in zip(outputs, progress, strict=True)
    ]
    with ExitStack() as stack:
        for each in outputs:
            stack.enter_context(each.stage.completed.recording())
        if first.is_calibrated and args.corpus and (sample := first.measurements.sample):
            from quantkit.calibration.calibrator import Calibrator, Output

            pairs = zip(outputs, runs, strict=True)
            targets = [Output(plan.layout, plan.jobs, stage.locate, run.tracker) for (plan, stage, _), run in pairs]
            runs[0].tracker.show_progress()  # calibration can take minutes to finish its first job
            [device, *_] = [run.open_devices()[0] for run in runs]  # each journal records the device
            calibrator = Calibrator(first.checkpoint, targets, sample, args.corpus.method, args.max_memory)
            calibrator.run(outputs[0].stage.folder, device)
            reports = zip(outputs, map(calibrator.report, targets), strict=True)
            outputs = [each.updated(warnings, calibration=report) for each, (report, warnings) in reports]
        return [each.with_outcome(run.fill(args.budget_bytes)) for each, run in zip(outputs, runs, strict=True)]
