"""The threads that do jobs on one machine, on one device or several."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

import numpy as np

from quantkit.core.sizes import format_size
from quantkit.encodings.dense import VALUES
from quantkit.executor import tensor_io
from quantkit.executor.devices import (
    BYTES_PER_ELEMENT,
    Device,
    combine,
    one_thread_per_operation,
    out_of_memory,
    split_budget,
)
from quantkit.executor.finite import blocks_are_sound, is_sound, may_be_infinite, not_finite
from quantkit.executor.prefetch import Prefetcher, in_source_order, remote_files
from quantkit.executor.tasks import Finished, Job, Step, Task, cut_tasks
from quantkit.executor.worker_pool import WorkerPool


class Copier:
    def __init__(self, locate: Callable[[str], Path]) -> None:
        self._locate = locate
        self._buffer = np.empty(0, np.uint8)

    def copy(self, task: Task) -> None:
        name, packing = task.job.source.name, task.job.packing
        # A band of blocks is cut at any byte. Each block is checked with the band in which it ends.
        lead = task.start % packing.block_bytes if packing and not task.job.strided else 0
        source = task.job.source.rows(task.start - lead, task.stop).parts[VALUES]
        if len(self._buffer) < source.nbytes:
            self._buffer = np.empty(source.nbytes, np.uint8)
        data = self._buffer[: source.nbytes]
        tensor_io.read(source, data)
        if not (blocks_are_sound(data, packing) if packing else is_sound(data, source.dtype, may_be_infinite(name))):
            raise not_finite(name)
        target = task.target.parts[VALUES]
        tensor_io.write(self._locate(target.path), target, data[lead:])


_COPIERS = 4
_COPY_BAND_ELEMENTS = 4 << 20
_READ_AHEAD_BYTES = 4 << 30  # about what a disk delivers while torch starts
_FEED_BYTES = 1 << 30

Note = Callable[[Task, float, float], None]
"""Called from any thread with a task that has been written, its squared error and its squared values."""


class Workers:
    """For one call of `fill`."""

    def __init__(self, locate: Callable[[str], Path], note: Note, start: Callable[[], Sequence[Device]]) -> None:
        """`start` opens the devices, which takes seconds."""
        self.warnings: list[str] = []
        self._locate, self._note, self._start = locate, note, start
        self._maxima = _Maxima()
        self._smallest_band = 0

    def fill(self, jobs: Sequence[Job], finished: Finished, budget_bytes: int) -> None:
        """Write all the rows of the jobs that are not `finished`."""
        self._smallest_band = max((job.smallest_band for job in jobs if job.step != Step.COPY), default=0)
        if (needed := self._smallest_band * BYTES_PER_ELEMENT) > budget_bytes:
            self.warnings.append(
                f"--max-memory is below the {format_size(needed)} that the widest row of blocks can take."
            )
        if remote_files(jobs):
            self._fill_from_hub(jobs, finished, budget_bytes)
        else:
            self._fill_from_disk(jobs, finished, budget_bytes)

    def _fill_from_disk(self, jobs: Sequence[Job], finished: Finished, budget_bytes: int) -> None:
        encodes = [job for job in jobs if job.step != Step.COPY]
        copies = [job for job in jobs if job.step == Step.COPY]
        copy_band = min(_COPY_BAND_ELEMENTS, budget_bytes // 8 // _COPIERS // 4)  # an eighth of the budget, as float32
        with ExitStack() as afterwards, WorkerPool() as pool:
            # Copies and read-ahead keep the disk busy during the seconds that torch and CUDA take to start.
            pool.start(cut_tasks(copies, copy_band, copy_band, finished), _COPIERS, self._copier)
            pool.start(_first_tasks(encodes, finished), 1, lambda: _read_ahead)
            places, band, strided_band = self._share(budget_bytes - budget_bytes // 8)
            afterwards.enter_context(one_thread_per_operation())
            tasks = self._maxima.announce(cut_tasks(encodes, band, strided_band, finished))
            pool.start(tasks, len(places), lambda: self._encoder(places.pop()))

    def _fill_from_hub(self, jobs: Sequence[Job], finished: Finished, budget_bytes: int) -> None:
        """The network sets the pace, so copies and encodings share one queue, in the order of the source's bytes."""
        feed_bytes = min(budget_bytes // 2, _FEED_BYTES)
        places, band, strided_band = self._share(budget_bytes - feed_bytes)
        tasks = (task for group in in_source_order(jobs) for task in cut_tasks(group, band, strided_band, finished))

        def make_worker() -> Callable[[Task], None]:
            copy, encode = self._copier(), self._encoder(places.pop())

            def work(task: Task) -> None:
                try:
                    (copy if task.step == Step.COPY else encode)(task)
                finally:
                    feed.release(task)

            return work

        with Prefetcher(jobs, feed_bytes) as feed, one_thread_per_operation(), WorkerPool(feed.cancel) as pool:
            pool.start(self._maxima.announce(feed.supply(tasks)), len(places), make_worker)

    def _share(self, budget_bytes: int) -> tuple[list[Device], int, int]:
        """The device of each worker, and the elements in a plain and a strided band."""
        devices = self._start()
        count, band, strided_band = split_budget(combine(devices), budget_bytes, self._smallest_band)
        if count < len(devices):
            self.warnings.append(f"--max-memory leaves room for only {count} of the {len(devices)} devices. Raise it.")
        return [device for device, _ in zip(cycle(devices), range(count))], band, strided_band

    def _copier(self) -> Callable[[Task], None]:
        copier = Copier(self._locate)

        def work(task: Task) -> None:
            copier.copy(task)
            self._note(task, 0.0, 0.0)

        return work

    def _encoder(self, device: Device) -> Callable[[Task], None]:
        from quantkit.executor.encoder import Encoder

        encoder = Encoder(device.name, self._locate)

        def work(task: Task) -> None:
            with out_of_memory(device):
                if task.step == Step.ABSMAX:
                    self._maxima.absmax(task, encoder.absmax)
                else:
                    self._note(task, *encoder.encode(task, self._maxima.wait(task.job.scale_group)))

        return work


def _first_tasks(jobs: Sequence[Job], finished: Finished) -> Iterator[Task]:
    budget = _READ_AHEAD_BYTES
    for task in cut_tasks([job for job in jobs if not job.strided], 8 << 20, 0, finished):
        if (budget := budget - task.progress_bytes) < 0:
            return
        yield task


def _read_ahead(task: Task) -> None:
    tensor_io.read_ahead(task.source.parts.values())


class _Maxima:
    """The largest magnitude of each scale group. Its surveys are begun before any task that waits for it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pending: Counter[str | None] = Counter()
        self._largest: dict[str | None, float] = defaultdict(float)
        self._failure: BaseException | None = None

    def announce(self, tasks: Iterator[Task]) -> Iterator[Task]:
        for task in tasks:
            if task.step == Step.ABSMAX:
                with self._changed:
                    self._pending[task.job.scale_group] += 1
            yield task

    def absmax(self, task: Task, measure: Callable[[Task], float]) -> None:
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
