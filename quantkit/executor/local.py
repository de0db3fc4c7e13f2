"""Run a plan's jobs on this machine, with worker threads on one device or several."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import cache
from itertools import cycle, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from quantkit.core.sizes import format_size
from quantkit.encodings.dense import VALUES
from quantkit.executor import devices, tensor_io
from quantkit.executor.array_encoder import ArrayEncoder
from quantkit.executor.device_choice import cpu_keeps_up, for_compiled_kernels
from quantkit.executor.devices import BYTES_PER_ELEMENT, Device, combine_devices
from quantkit.executor.finite import all_finite, blocks_are_finite, may_be_infinite, not_finite_error
from quantkit.executor.group_absmax import GroupAbsmax
from quantkit.executor.outcome import Outcome, Progress, ProgressTracker
from quantkit.executor.output.completed import CompletedRanges
from quantkit.executor.prefetch import Prefetcher, files_to_verify, in_source_order, prefetch_budget, remote_files
from quantkit.executor.tasks import Finished, Job, Step, Task, batched, cut_tasks
from quantkit.executor.worker_pool import WorkerPool
from quantkit.executor.zero_scales import ZeroScaleGuard

if TYPE_CHECKING:
    from quantkit.executor.encoder import Encoder

_COPIERS = 4
_COPY_BAND_ELEMENTS = 4 << 20
_READ_AHEAD_BYTES = 4 << 30  # about what a disk delivers while torch starts
_MANY_TASKS = 64  # in one batch

Record = Callable[[Task, float, float], None]
"""A callback, from any thread, that takes a written task, its sum of squared errors and its sum of squared values."""


class LocalRun:
    """Writes the jobs' byte ranges into the files that `locate` returns, skipping the rows that are `completed`."""

    def __init__(
        self,
        jobs: Sequence[Job],
        locate: Callable[[str], Path],
        completed: CompletedRanges,
        device_names: Sequence[str],
        progress: Progress | None,
        calibrated: bool,
    ) -> None:
        """If `calibrated`, the caller writes whole jobs on the first device before `fill`, and tells the `tracker`."""
        may_leave_gpu = list(device_names) == ["auto"] and not calibrated and completed.earlier_device in (None, "CPU")
        self._device_names = ["cpu"] if may_leave_gpu and cpu_keeps_up(jobs) else device_names
        self._jobs, self._locate, self._completed = jobs, locate, completed
        self._opened: list[Device] = []
        self._warnings: list[str] = []
        completed.all_depends_on_device = calibrated
        if completed.earlier_device:
            self._warnings += completed.resume_on(combine_devices(self.open_devices()).description)
        self.tracker = ProgressTracker(jobs, completed, progress)

    def open_devices(self) -> list[Device]:
        if not self._opened:
            opened = list(map(devices.open_device, self._device_names))
            opened = [for_compiled_kernels(each) if each.name == "cpu" else each for each in opened]
            must_match = self._completed.all_depends_on_device or any(job.depends_on_device for job in self._jobs)
            if len(opened) > 1 and must_match:
                devices.check_same_device_model(device.description for device in opened)
            self._completed.set_device(combine_devices(opened).description)
            self._opened = opened
        return self._opened

    def fill(self, budget_bytes: int) -> Outcome:
        """Call this while `completed` is recording."""
        workers = Workers(self._locate, self.tracker.record, self.open_devices)
        workers.fill(self._jobs, self.tracker.finished, budget_bytes, verify=True)
        device = combine_devices(self.open_devices())
        warnings = [*self._warnings, *filter(None, [device.warning]), *workers.warnings]
        return Outcome(device, self.tracker.errors, self._completed.resumed_bytes, warnings)


class Copier:
    """The worker that copies bytes unchanged, checking for NaN, infinity and zero scales. It starts without torch."""

    def __init__(self, locate: Callable[[str], Path], record: Record) -> None:
        self._locate, self._record = locate, record
        self._buffer = np.empty(0, np.uint8)
        self._zero_scales = ZeroScaleGuard()

    def copy(self, task: Task) -> None:
        name, packing = task.job.source.name, task.job.packing
        # A band can start inside a quantized block. Each block is checked with the band in which it ends.
        lead = task.start % packing.block_bytes if packing and not task.job.strided else 0
        source = task.job.source.rows(task.start - lead, task.stop).parts[VALUES]
        if len(self._buffer) < source.nbytes:
            self._buffer = np.empty(source.nbytes, np.uint8)
        data = self._buffer[: source.nbytes]
        tensor_io.read(source, data, once=task.is_last_read)
        finite = blocks_are_finite(data, packing) if packing else all_finite(data, source.dtype, may_be_infinite(name))
        if not finite:
            raise not_finite_error(name)
        if task.job.scales_of:
            self._zero_scales.check(task.job.scales_of, data, source.dtype)
        target = task.target.parts[VALUES]
        tensor_io.write(self._locate(target.path), target, data[lead:])
        self._record(task, 0.0, 0.0)


class Workers:
    """The copy and encode threads of one machine. An instance serves a single call of `fill`."""

    def __init__(self, locate: Callable[[str], Path], record: Record, open_devices: Callable[[], list[Device]]) -> None:
        """`open_devices` is called as late as possible, because it takes seconds."""
        self.warnings: list[str] = []
        self._locate, self._record, self._open_devices = locate, record, open_devices
        self._one_at_a_time = threading.RLock()
        self._absmax = GroupAbsmax(self._one_at_a_time)
        self._smallest_band = 0

    def fill(self, jobs: Sequence[Job], finished: Finished, budget_bytes: int, verify: bool) -> None:
        """Write the rows of the jobs that are not `finished`. `verify` also checks a streamed source's hashes."""
        self._smallest_band = max((job.smallest_band for job in jobs if job.step != Step.COPY), default=0)
        if (needed := self._smallest_band * BYTES_PER_ELEMENT) > budget_bytes:
            self.warnings.append(f"--max-memory is below the {format_size(needed)} that the widest block row needs.")
        if remote_files(jobs):
            self._fill_from_hub(jobs, finished, budget_bytes, verify)
        else:
            self._fill_from_disk(jobs, finished, budget_bytes)

    def _fill_from_disk(self, jobs: Sequence[Job], finished: Finished, budget_bytes: int) -> None:
        encodes = [job for job in jobs if job.step != Step.COPY]
        copies = [job for job in jobs if job.step == Step.COPY]
        copy_band = min(_COPY_BAND_ELEMENTS, budget_bytes // 8 // _COPIERS // 4)  # an eighth of the budget, as float32
        started = threading.Event()
        with ExitStack() as stack, WorkerPool() as pool:
            # Copies and read-ahead keep the disk busy during the seconds that a GPU takes to start.
            copy_tasks = cut_tasks(copies, copy_band, copy_band, finished)
            pool.start(copy_tasks, _COPIERS, lambda: Copier(self._locate, self._record).copy)
            ahead = takewhile(lambda _: not started.is_set(), _read_ahead_tasks(tuple(encodes), finished))
            pool.start(ahead, 1, lambda: _read_ahead)
            assigned, band, strided_band = self._divide_budget(budget_bytes - budget_bytes // 8)
            started.set()
            needs_torch = _needs_torch(assigned[0], encodes)
            encodes.sort(key=lambda job: not job.compiled_speed)  # those that need torch come last
            tasks = self._absmax.register(cut_tasks(encodes, band, strided_band, finished))
            batches = batched(tasks, band if assigned[0].name == "cpu" else 0)
            pool.start(batches, len(assigned), lambda: self._make_encoder(assigned.pop()))
            if needs_torch:
                stack.enter_context(devices.one_thread_per_operation())

    def _fill_from_hub(self, jobs: Sequence[Job], finished: Finished, budget_bytes: int, verify: bool) -> None:
        """The network is the bottleneck, so copy and encode tasks share one queue, in the source's byte order."""
        prefetch_bytes = prefetch_budget(budget_bytes)
        assigned, band, strided_band = self._divide_budget(budget_bytes - prefetch_bytes)
        tasks = [task for group in in_source_order(jobs) for task in cut_tasks(group, band, strided_band, finished)]

        def make_worker() -> Callable[[Task], None]:
            copy, encode = Copier(self._locate, self._record).copy, self._make_encoder(assigned.pop())

            def work(task: Task) -> None:
                try:
                    if task.step == Step.COPY:
                        copy(task)
                    else:
                        encode([task])
                finally:
                    prefetcher.release(task)

            return work

        prefetcher = Prefetcher(jobs, prefetch_bytes, files_to_verify(jobs) if verify else {})
        threads = devices.one_thread_per_operation() if _needs_torch(assigned[0], jobs) else nullcontext()
        with prefetcher:
            with threads, WorkerPool(prefetcher.cancel) as pool:
                pool.start(self._absmax.register(prefetcher.supply(tasks)), len(assigned), make_worker)
            prefetcher.verify()

    def _divide_budget(self, budget_bytes: int) -> tuple[list[Device], int, int]:
        """Return the device of each worker, and the elements in a band of a contiguous and of a strided tensor."""
        opened = self._open_devices()
        count, band, strided_band = devices.split_budget(combine_devices(opened), budget_bytes, self._smallest_band)
        if count < len(opened):
            self.warnings.append(f"--max-memory leaves room for only {count} of the {len(opened)} devices. Raise it.")
        return [device for device, _ in zip(cycle(opened), range(count))], band, strided_band

    def _make_encoder(self, device: Device) -> Callable[[list[Task]], None]:
        compiled = ArrayEncoder(self._locate)

        @cache
        def with_torch() -> "Encoder":
            from quantkit.executor.encoder import Encoder

            return Encoder(device.name, self._locate)

        if device.name != "cpu":
            with_torch()  # a GPU's stream is set up before the worker takes a task that others may wait for

        def work(batch: list[Task]) -> None:
            try:
                if device.name == "cpu" and batch[0].job.compiled_speed:
                    batch = self._run_compiled(compiled, batch)
                for task in batch:
                    with devices.catch_out_of_memory(device):
                        if sums := self._run(with_torch(), task):
                            self._record(task, *sums)
            except BaseException as error:
                self._absmax.fail(error)
                raise

        return work

    def _run_compiled(self, encoder: ArrayEncoder, batch: list[Task]) -> list[Task]:
        """Return the tasks whose sums are not finite. torch's encoder then tells a mask from an overflow or a NaN."""
        encoder.read(batch)
        # A small matrix takes less time in its kernel than handing the GIL to another worker and back.
        with self._one_at_a_time if len(batch) >= _MANY_TASKS else nullcontext():
            results = [(task, self._run(encoder, task)) for task in batch]
        encoder.write()
        for task, sums in results:
            if sums:
                self._record(task, *sums)
        return [task for task, sums in results if not sums and task.step != Step.ABSMAX]

    def _run(self, encoder: "Encoder | ArrayEncoder", task: Task) -> tuple[float, float] | None:
        if task.step != Step.ABSMAX:
            return encoder.encode(task, self._absmax.wait(task.job.scale_group))
        self._absmax.update(task, encoder.absmax(task))
        return None


def _needs_torch(device: Device, jobs: Sequence[Job]) -> bool:
    return device.name != "cpu" or any(job.step != Step.COPY and not job.compiled_speed for job in jobs)


def _read_ahead_tasks(jobs: Sequence[Job], finished: Finished) -> Iterator[Task]:
    budget = _READ_AHEAD_BYTES
    for task in (task for job in jobs if not job.strided for task in cut_tasks([job], 8 << 20, 0, finished)):
        if (budget := budget - task.progress_bytes) < 0:
            return
        yield task


def _read_ahead(task: Task) -> None:
    tensor_io.read_ahead(task.source.parts.values())
