"""Counts finished rows, wherever they were made: for the journal, the progress bar and the report."""

import threading
from collections import defaultdict
from collections.abc import Sequence

from quantkit.executor.outcome import Progress, WeightError
from quantkit.executor.output.completed import CompletedRanges
from quantkit.executor.tasks import Job, Step, Task


class ProgressTracker:
    def __init__(self, jobs: Sequence[Job], completed: CompletedRanges, progress: Progress | None) -> None:
        self.finished: dict[int, list[tuple[int, int]]] = {}
        """What no worker is to do."""
        self._errors: dict[str, WeightError] = defaultdict(WeightError)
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
    def errors(self) -> dict[str, WeightError]:
        return dict(sorted(self._errors.items()))

    def show_progress(self, under_way_bytes: int = 0) -> None:
        """Work that is under way elsewhere may be lost, but the bar neither goes back nor ends on it."""
        hoped_for = min(self._done_bytes + under_way_bytes, self._total_bytes - 1)
        self._shown_bytes = max(self._shown_bytes, self._done_bytes, hoped_for)
        if self._progress:
            self._progress(self._shown_bytes, self._total_bytes)

    def is_finished(self, job: Job) -> bool:
        return job.number in self.finished

    def finish(self, job: Job, squared_error: float, squared_values: float) -> None:
        self.finished[job.number] = [(0, job.source.shape[0])]
        self.note(job.task(0, job.source.shape[0]), squared_error, squared_values)

    def note(self, task: Task, squared_error: float, squared_values: float) -> None:
        """The task's bytes are in the staged files."""
        self._completed.note(task, squared_error, squared_values)
        with self._lock:
            self._count(task, squared_error, squared_values)
            self.show_progress()

    def _count(self, task: Task, squared_error: float, squared_values: float) -> None:
        if task.step == Step.ENCODE:
            error = self._errors[task.job.source.name]
            error.squared_error += squared_error
            error.squared_values += squared_values
        self._done_bytes += task.progress_bytes
