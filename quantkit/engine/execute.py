"""Runs a plan on this machine."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from quantkit.engine import files
from quantkit.engine.copier import Copier
from quantkit.engine.crew import Crew
from quantkit.engine.devices import (
    BYTES_PER_ELEMENT,
    Device,
    one_thread_per_operation,
    open_device,
    out_of_memory,
    share_budget,
)
from quantkit.engine.ledger import Ledger
from quantkit.engine.outcome import Outcome, Progress, WeightError
from quantkit.engine.plan import Finished, Job, Step, Task, cut_tasks
from quantkit.sizes import format_size

_COPIERS = 4
_COPY_BAND = 4 << 20  # elements
_READ_AHEAD_BYTES = 4 << 30  # about what a disk delivers while torch starts


class Claim(Protocol):
    def is_finished(self, job: Job) -> bool: ...

    def finish(self, job: Job, squared_error: float, squared_values: float) -> None:
        """All of the job has been written, so no worker is to do it."""


def execute(
    jobs: Sequence[Job],
    locate: Callable[[str], Path],
    ledger: Ledger,
    device_name: str,
    budget_bytes: int,
    progress: Progress | None,
    prelude: Callable[[Device, Callable[[str], Path], Claim], None] | None = None,
) -> Outcome:
    """Fill the jobs' byte ranges in the files that `locate` gives, except those that `ledger` has.

    A `prelude` runs before any worker, and may do whole jobs in its own way.
    """
    warnings = []
    if ledger.bound_to and (here := open_device(device_name).description) != ledger.bound_to:
        warnings.append(
            f"Started over: the unfinished work was done on the {ledger.bound_to}, and the {here} gives other bytes."
        )
        ledger.forget()
    copies = [job for job in jobs if job.step == Step.COPY]
    encodes = [job for job in jobs if job.step != Step.COPY]
    run = _Run(jobs, locate, ledger, progress)
    copy_band = min(_COPY_BAND, budget_bytes // 8 // _COPIERS // 4)  # an eighth of the budget, as float32
    smallest_band = max((job.smallest_band for job in encodes), default=0)

    with ExitStack() as afterwards, ledger.recording(), Crew() as crew:
        if prelude:
            run.show_progress()  # its first result can be minutes away
            ledger.all_depends_on_device = True
            ledger.run_on((device := open_device(device_name)).description)
            prelude(device, locate, run)
        # Copies and read-ahead keep the disk busy during the seconds that torch and CUDA take to start.
        crew.start(cut_tasks(copies, copy_band, copy_band, run.finished), _COPIERS, run.copier)
        crew.start(_first_tasks(encodes, run.finished), 1, lambda: _read_ahead)
        device = open_device(device_name)
        ledger.run_on(device.description)
        afterwards.enter_context(one_thread_per_operation())
        shares = share_budget(device, budget_bytes - budget_bytes // 8, smallest_band)
        tasks = cut_tasks(encodes, shares.band_elements, shares.largest_band_elements, run.finished)
        crew.start(run.maxima.announce(tasks), shares.workers, lambda: run.encoder(device))

    warnings += [device.warning] if device.warning else []
    if (needed := smallest_band * BYTES_PER_ELEMENT) > budget_bytes:
        warnings.append(f"--max-memory is below the {format_size(needed)} that the widest row of blocks can take.")
    return Outcome(device, dict(sorted(run.errors.items())), ledger.resumed_bytes, warnings)


def _first_tasks(jobs: Sequence[Job], finished: Finished) -> Iterator[Task]:
    budget = _READ_AHEAD_BYTES
    for task in cut_tasks([job for job in jobs if not job.strided], 8 << 20, 0, finished):
        if (budget := budget - task.progress_bytes) < 0:
            return
        yield task


def _read_ahead(task: Task) -> None:
    files.read_ahead(task.source.parts.values())


class _Maxima:
    """The largest magnitude of each scale group. Its surveys are begun before any task that waits for it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pending: Counter[str | None] = Counter()
        self._largest: dict[str | None, float] = defaultdict(float)
        self._failure: BaseException | None = None

    def announce(self, tasks: Iterator[Task]) -> Iterator[Task]:
        for task in tasks:
            if task.step == Step.SURVEY:
                with self._changed:
                    self._pending[task.job.scale_group] += 1
            yield task

    def survey(self, task: Task, measure: Callable[[Task], float]) -> None:
        group, amax = task.job.scale_group, 0.0
        try:
            amax = measure(task)
        except BaseException as error:
            self._failure = error
            raise
        finally:  # a failed survey ends the run, but must not leave others waiting
            with self._changed:
                self._largest[group] = max(self._largest[group], amax)
                self._pending[group] -= 1
                self._changed.notify_all()

    def wait(self, group: str | None) -> float | None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending[group])
            if self._failure:  # a band encoded with too small a maximum would be recorded as finished
                raise self._failure
            return self._largest[group] if group else None


class _Run:
    """What the workers of one execution share."""

    def __init__(
        self, jobs: Sequence[Job], locate: Callable[[str], Path], ledger: Ledger, progress: Progress | None
    ) -> None:
        self.maxima = _Maxima()
        self.errors: dict[str, WeightError] = defaultdict(WeightError)
        self.finished: dict[int, list[tuple[int, int]]] = {}
        self._locate = locate
        self._ledger = ledger
        self._progress = progress
        self._total_bytes = sum(job.source.nbytes for job in jobs)
        self._done_bytes = 0
        self._lock = threading.Lock()
        for number, start, stop, *sums in ledger.earlier:
            self.finished.setdefault(number, []).append((start, stop))
            self._count(Task(jobs[number].step, jobs[number], start, stop), *sums)
        if ledger.earlier:
            self.show_progress()

    def show_progress(self) -> None:
        if self._progress:
            self._progress(self._done_bytes, self._total_bytes)

    def is_finished(self, job: Job) -> bool:
        return job.number in self.finished

    def finish(self, job: Job, squared_error: float, squared_values: float) -> None:
        self.finished[job.number] = [(0, job.source.shape[0])]
        self._finish(Task(job.step, job, 0, job.source.shape[0]), squared_error, squared_values)

    def copier(self) -> Callable[[Task], None]:
        copier = Copier(self._locate)

        def work(task: Task) -> None:
            copier.copy(task)
            self._finish(task)

        return work

    def encoder(self, device: Device) -> Callable[[Task], None]:
        from quantkit.engine.encoder import Encoder

        encoder = Encoder(device.name, self._locate)

        def work(task: Task) -> None:
            with out_of_memory(device):
                if task.step == Step.SURVEY:
                    self.maxima.survey(task, encoder.survey)
                else:
                    self._finish(task, *encoder.encode(task, self.maxima.wait(task.job.scale_group)))

        return work

    def _finish(self, task: Task, squared_error: float = 0.0, squared_values: float = 0.0) -> None:
        self._ledger.note(task, squared_error, squared_values)
        with self._lock:
            self._count(task, squared_error, squared_values)
            self.show_progress()

    def _count(self, task: Task, squared_error: float, squared_values: float) -> None:
        if task.step == Step.ENCODE:
            error = self.errors[task.job.source.name]
            error.squared_error += squared_error
            error.squared_values += squared_values
        self._done_bytes += task.progress_bytes
