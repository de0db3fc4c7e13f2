"""Measures how far apart pairs of stored weights are, a band at a time."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import isfinite
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.encoding import Band
from quantkit.encodings.dense import VALUES, is_plain
from quantkit.engine.buffer import BandBuffer
from quantkit.engine.crew import Crew
from quantkit.engine.devices import Device, one_thread_per_operation, open_device, out_of_memory, share_budget
from quantkit.engine.outcome import Progress, WeightError
from quantkit.engine.plan import Job, Task, cut_tasks
from quantkit.errors import CheckpointError


class Distances(NamedTuple):
    device: Device
    errors: dict[str, WeightError]


def measure_distances(
    jobs: Sequence[Job], names: tuple[str, str], device_name: str, budget_bytes: int, progress: Progress | None
) -> Distances:
    """Each job's target against its source. `names` are what messages call the two sides."""
    device = open_device(device_name)
    shares = share_budget(device, budget_bytes, max((job.smallest_band for job in jobs), default=0))
    errors: dict[str, WeightError] = defaultdict(WeightError)
    lock = threading.Lock()
    done_bytes, total_bytes = 0, sum(job.source.nbytes for job in jobs)

    def make_worker() -> Callable[[Task], None]:
        buffer = BandBuffer(device.name)

        def work(task: Task) -> None:
            nonlocal done_bytes
            with out_of_memory(device):
                first, second = (_values(buffer.load(each)) for each in buffer.place(task.source, task.target))
                squared_error, squared_values = _distance(first, second, task.job.source.name, names)
            with lock:
                error = errors[task.job.source.name]
                error.squared_error += squared_error
                error.squared_values += squared_values
                done_bytes += task.progress_bytes
                if progress:
                    progress(done_bytes, total_bytes)

        return work

    with one_thread_per_operation(), Crew() as crew:
        crew.start(cut_tasks(jobs, shares.band_elements, shares.largest_band_elements), shares.workers, make_worker)
    return Distances(device, errors)


def _values(band: Band) -> Tensor:
    return (band.parts[VALUES].float() if is_plain(band) else band.decode()).reshape(-1)


def _distance(first: Tensor, second: Tensor, tensor: str, names: tuple[str, str]) -> tuple[float, float]:
    difference = second - first
    squared_error, squared_values = torch.stack([difference.dot(difference), first.dot(first)]).tolist()
    if isfinite(squared_error + squared_values) and squared_values > 1e-30:
        return squared_error, squared_values
    # Either float32 cannot hold the squares, or some value is not finite. Equal infinities are masks.
    masks = first.isinf() & (first == second)
    first, second = (side.double().masked_fill(masks, 0.0) for side in (first, second))
    for side, name in zip((first, second), names, strict=True):
        if not side.isfinite().all():
            raise CheckpointError(f"{tensor} of {name} holds NaN or infinity in its values or scales.")
    return float((second - first).square().sum()), float(first.square().sum())
