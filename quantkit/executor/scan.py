"""Passes over stored weights that write nothing, a band at a time."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from quantkit.core.encoding import Band
from quantkit.encodings.dense import as_values
from quantkit.executor.buffer import BandBuffer
from quantkit.executor.devices import Device, one_thread_per_operation, out_of_memory, share_budget
from quantkit.executor.outcome import Progress
from quantkit.executor.tasks import Job, Task, cut_tasks
from quantkit.executor.worker_pool import Crew

_Result = TypeVar("_Result")


def sweep(
    jobs: Sequence[Job],
    measure: Callable[[Task, BandBuffer], _Result],
    device: Device,
    budget_bytes: int,
    progress: Progress | None,
) -> dict[str, list[_Result]]:
    """What `measure` says of each band, by the name of the job's source."""
    shares = share_budget(device, budget_bytes, max((job.smallest_band for job in jobs), default=0))
    results: dict[str, list[_Result]] = defaultdict(list)
    lock = threading.Lock()
    done_bytes, total_bytes = 0, sum(job.source.nbytes for job in jobs)

    def make_worker() -> Callable[[Task], None]:
        buffer = BandBuffer(device.name)

        def work(task: Task) -> None:
            nonlocal done_bytes
            with out_of_memory(device):
                result = measure(task, buffer)
            with lock:
                results[task.job.source.name].append(result)
                done_bytes += task.progress_bytes
                if progress:
                    progress(done_bytes, total_bytes)

        return work

    with one_thread_per_operation(), Crew() as crew:
        crew.start(cut_tasks(jobs, shares.band_elements, shares.largest_band_elements), shares.workers, make_worker)
    return results


def flat_values(band: Band) -> Tensor:
    return as_values(band, torch.float32).reshape(-1)
