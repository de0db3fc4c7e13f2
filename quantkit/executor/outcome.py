"""Track a run's progress and quantization error, and describe its outcome to the caller."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import sqrt

from quantkit.core.reports import FrozenModel
from quantkit.executor.devices import Device
from quantkit.executor.output.completed import CompletedRanges
from quantkit.executor.tasks import Job, Step, Task


class ClusterReport(FrozenModel):
    """The nodes and workers that ran a conversion with `--ray`."""

    nodes: int
    workers: int
    """Each worker has one GPU, or several cores."""
    parcels: int
    """The number of task batches. Each is an output file, or a piece of one."""


Progress = Callable[[int, int], None]
"""A callback that takes the work done and the total. Worker threads may call it, but never two at once."""


def split_progress(progress: Progress | None, totals: Sequence[int]) -> list[Progress | None]:
    """Return a callback for each of several runs with these totals, so that `progress` shows their sum."""
    done = [0] * len(totals)

    def update(report: Progress, index: int, count: int, total: int) -> None:
        done[index] = count
        report(sum(done), sum(totals))

    return [progress and partial(update, progress, index) for index in range(len(totals))]


@dataclass
class ErrorSums:
    squared_error: float = 0.0
    squared_values: float = 0.0


def relative_error(errors: Iterable[ErrorSums]) -> float:
    """Return ‖written − source‖ / ‖source‖ over these weights. Any change to an all-zero source counts as 1."""
    squared_error = squared_values = 0.0
    for error in errors:
        squared_error += error.squared_error
        squared_values += error.squared_values
    return sqrt(squared_error / squared_values) if squared_values else float(squared_error > 0)


@dataclass(frozen=True)
class Outcome:
    device: Device
    errors: dict[str, ErrorSums]
    """The error sums of each weight that was encoded rather than copied."""
    resumed_bytes: int
    warnings: list[str]
    cluster: ClusterReport | None = None


class ProgressTracker:
    """Counts the finished rows of a local or a cluster run, for the journal, the progress bar and the error report."""

    def __init__(self, jobs: Sequence[Job], completed: CompletedRanges, progress: Progress | None) -> None:
        self.finished: dict[int, list[tuple[int, int]]] = {}
        """The row ranges that workers must skip, by job number."""
        self._errors: dict[str, ErrorSums] = defaultdict(ErrorSums)
        self._completed = completed
        self._progress = progress
        self._total_bytes = sum(job.source.nbytes for job in jobs)
        self._done_bytes = self._shown_bytes = 0
        self._lock = threading.Lock()
        for number, start, stop, *sums in completed.earlier:
            self.finished.setdefault(number, []).append((start, stop))
            self._count(jobs[number].task(start, stop), *sums)
        if completed.earlier:
            self.show_progress()

    @property
    def errors(self) -> dict[str, ErrorSums]:
        return dict(sorted(self._errors.items()))

    def show_progress(self, in_flight_bytes: int = 0) -> None:
        """Update the bar. Work in flight on other nodes may be lost, so it never fills the bar, nor moves it back."""
        expected_bytes = min(self._done_bytes + in_flight_bytes, self._total_bytes - 1)
        self._shown_bytes = max(self._shown_bytes, self._done_bytes, expected_bytes)
        if self._progress:
            self._progress(self._shown_bytes, self._total_bytes)

    def is_finished(self, job: Job) -> bool:
        return job.number in self.finished

    def finish(self, job: Job, squared_error: float, squared_values: float) -> None:
        """Record a job that the caller has written in full, so that the workers skip it."""
        self.finished[job.number] = [(0, job.source.shape[0])]
        self.record(job.task(0, job.source.shape[0]), squared_error, squared_values)

    def record(self, task: Task, squared_error: float, squared_values: float) -> None:
        """Record a task whose bytes have been written to the staged files."""
        self._completed.add(task, squared_error, squared_values)
        with self._lock:
            self._count(task, squared_error, squared_values)
            self.show_progress()

    def _count(self, task: Task, squared_error: float, squared_values: float) -> None:
        if task.step == Step.ENCODE:
            error = self._errors[task.job.source.name]
            error.squared_error += squared_error
            error.squared_values += squared_values
        self._done_bytes += task.progress_bytes
