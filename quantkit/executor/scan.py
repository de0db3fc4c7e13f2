"""Read-only passes over stored weights, one band at a time."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import fsum, isfinite
from typing import TypeVar

import torch
from torch import Tensor

from quantkit.core.encoding import Band
from quantkit.core.errors import CheckpointError
from quantkit.encodings.dense import as_values
from quantkit.executor.devices import Device, catch_out_of_memory, one_thread_per_operation, split_budget
from quantkit.executor.encoder import BandBuffer
from quantkit.executor.outcome import ErrorSums, Progress
from quantkit.executor.tasks import Job, Task, cut_tasks
from quantkit.executor.worker_pool import WorkerPool

_Result = TypeVar("_Result")


def scan_weights(
    jobs: Sequence[Job],
    measure: Callable[[Task, BandBuffer], _Result],
    device: Device,
    budget_bytes: int,
    progress: Progress | None,
) -> dict[str, list[_Result]]:
    """Call `measure` on every band, and return its results by the name of the source weight."""
    smallest_band = max((job.smallest_band for job in jobs), default=0)
    workers, band, strided_band = split_budget(device, budget_bytes, smallest_band)
    results: dict[str, list[_Result]] = defaultdict(list)
    lock = threading.Lock()
    done_bytes, total_bytes = 0, sum(job.source.nbytes for job in jobs)

    def make_worker() -> Callable[[Task], None]:
        buffer = BandBuffer(device.name)

        def work(task: Task) -> None:
            nonlocal done_bytes
            with catch_out_of_memory(device):
                result = measure(task, buffer)
            with lock:
                results[task.job.source.name].append(result)
                done_bytes += task.progress_bytes
                if progress:
                    progress(done_bytes, total_bytes)

        return work

    with one_thread_per_operation(), WorkerPool() as pool:
        pool.start(cut_tasks(jobs, band, strided_band), workers, make_worker)
    return results


def flat_values(band: Band) -> Tensor:
    return as_values(band, torch.float32).reshape(-1)


def measure_error_sums(
    jobs: Sequence[Job], names: tuple[str, str], device: Device, budget_bytes: int, progress: Progress | None
) -> dict[str, ErrorSums]:
    """Return the error of each job's target against its source. `names` label the two sides in error messages."""

    def measure(task: Task, buffer: BandBuffer) -> tuple[float, float]:
        first, second = (flat_values(buffer.load(each)) for each in buffer.place(task.source, task.target))
        return _error_sums(first, second, task.job.source.name, names)

    errors: dict[str, ErrorSums] = defaultdict(ErrorSums)  # an empty tensor has no job
    for name, bands in scan_weights(jobs, measure, device, budget_bytes, progress).items():
        errors[name] = ErrorSums(*map(fsum, zip(*bands, strict=True)))
    return errors


def _error_sums(first: Tensor, second: Tensor, tensor: str, names: tuple[str, str]) -> tuple[float, float]:
    difference = second - first
    squared_error, squared_values = torch.stack([difference.dot(difference), first.dot(first)]).tolist()
    if isfinite(squared_error + squared_values) and squared_values > 1e-30:
        return squared_error, squared_values
    # The squares are outside float32's range, or a value is not finite. Equal infinities are masks, not errors.
    masks = first.isinf() & (first == second)
    first, second = (side.double().masked_fill(masks, 0.0) for side in (first, second))
    for side, name in zip((first, second), names, strict=True):
        if not side.isfinite().all():
            raise CheckpointError(f"{tensor} of {name} holds NaN or infinity in its values or scales.")
    return float((second - first).square().sum()), float(first.square().sum())
