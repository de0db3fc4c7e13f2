"""Runs a plan on this machine."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

from quantkit.executor.devices import Device, check_alike, combine, open_device
from quantkit.executor.outcome import Outcome, Progress
from quantkit.executor.output.completed import CompletedRanges
from quantkit.executor.progress import ProgressTracker
from quantkit.executor.tasks import Job
from quantkit.executor.workers import Workers


class JobTracker(Protocol):
    def is_finished(self, job: Job) -> bool: ...

    def finish(self, job: Job, squared_error: float, squared_values: float) -> None:
        """All of the job has been written, so no worker is to do it."""


def execute_locally(
    jobs: Sequence[Job],
    locate: Callable[[str], Path],
    completed: CompletedRanges,
    device_names: Sequence[str],
    budget_bytes: int,
    progress: Progress | None,
    calibrate: Callable[[Device, Callable[[str], Path], JobTracker], None] | None = None,
) -> Outcome:
    """Fill the jobs' byte ranges in the files that `locate` gives, except those that `completed` has.

    `calibrate` runs on the first device before any worker, and may do whole jobs in its own way.
    """

    @cache
    def start() -> list[Device]:
        devices = list(map(open_device, device_names))
        if len(devices) > 1 and (calibrate or any(job.depends_on_device for job in jobs)):
            check_alike(device.description for device in devices)
        completed.run_on(combine(devices).description)
        return devices

    warnings = completed.continue_on(combine(start()).description) if completed.bound_to else []
    tracker = ProgressTracker(jobs, completed, progress)
    workers = Workers(locate, tracker.note, start)
    with completed.recording():
        if calibrate:
            tracker.show_progress()  # its first result can be minutes away
            completed.all_depends_on_device = True
            calibrate(start()[0], locate, tracker)
        workers.fill(jobs, tracker.finished, budget_bytes)

    device = combine(start())
    warnings += [device.warning] if device.warning else []
    return Outcome(device, tracker.errors, completed.resumed_bytes, [*warnings, *workers.warnings])
