"""Encode a calibrated layer's tensors, and write them into the staged output files."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import fsum
from pathlib import Path

import torch
from torch import Tensor

from quantkit.calibration.gptq import GptqPlan, encode_with_gptq
from quantkit.core.checkpoint import Weight
from quantkit.core.encoding import Band, Statistics
from quantkit.core.errors import CheckpointError
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.dense import VALUES
from quantkit.executor import tensor_io
from quantkit.executor.encoder import Encoder
from quantkit.executor.tasks import Job, Step, Task, cut_tasks

# On a GPU, GPTQ takes one sequential step per column however many rows there are, so bands are tall. On a CPU they are
# small enough for malloc to reuse their memory. Their size is fixed, because the last bits of the output depend on it.
_BAND_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 26}


def band_bytes(device: torch.device, largest_matrix: int) -> int:
    """Estimate the peak bytes that GPTQ needs for one band of rows."""
    return 40 * min(largest_matrix, _BAND_ELEMENTS[device.type])


class Writer:
    def __init__(self, device: str, locate: Callable[[str], Path], jobs: Sequence[Job]) -> None:
        self._device = device
        self._elements = _BAND_ELEMENTS[torch.device(device).type]
        self._locate = locate
        self._groups: dict[str | None, list[Job]] = {}
        for job in (job for job in jobs if job.quantizes):
            self._groups.setdefault(job.scale_group, []).append(job)
        self._absmax: dict[str | None, float | None] = {None: None}
        self._lock = threading.Lock()  # for `_absmax`

    def encode(
        self, job: Job, plan: GptqPlan | None, transposed: bool, rows: Tensor | None, columns: Tensor | None
    ) -> tuple[float, float]:
        """Multiply the job's matrix by the smoothing factors `rows` and `columns`, then encode and write it.

        Return the sums of squared errors and of squared values, both measured without the factors.
        """

        def transcode(task: Task, source: Band, out: Band, statistics: Statistics) -> Tensor:
            values = original = source.decode().contiguous()
            band_rows = None if rows is None else rows[task.start : task.stop, None]
            factors = [each for each in (columns, band_rows) if each is not None]
            for factor in factors:
                values = values * factor
            if plan:
                encode_with_gptq(values, out, statistics, plan, transposed)
            else:
                out.encoding.encode(values, out, statistics)
            errors = out.decode() - values
            for factor in factors:
                errors /= factor
            return torch.stack([errors.square_().sum(1), original.square().sum(1)], dim=1)

        tasks = [Task(Step.ENCODE, job, 0, job.source.shape[0])] if transposed else self._tasks([job])
        # The encoder's buffer lasts for one matrix, so that the many outputs of a release do not each hold one.
        encoder = Encoder(self._device, self._locate, own_stream=False)
        with self._lock:
            if (group := job.scale_group) not in self._absmax:
                self._absmax[group] = max(map(encoder.absmax, self._tasks(self._groups[group])))
            sums = [encoder.encode(task, self._absmax[group], partial(transcode, task)) for task in tasks]
        return fsum(each[0] for each in sums), fsum(each[1] for each in sums)

    def written(self, job: Job) -> Weight:
        """Return the job's matrix as it lies in the staged files."""
        parts = {key: part._replace(path=str(self._locate(part.path))) for key, part in job.target.parts.items()}
        return job.target._replace(parts=parts)

    def write_dense(self, job: Job, values: Tensor) -> None:
        if not values.isfinite().all():
            raise CheckpointError(f"{job.source.name} is not finite once it is smoothed. Convert with -o smoothing=0.")
        self.write_tensor(job.target.parts[VALUES], values)

    def write_tensor(self, target: StoredTensor, values: Tensor) -> None:
        tensor_io.write(self._locate(target.path), target, values.cpu().contiguous().view(torch.uint8).numpy())

    def _tasks(self, jobs: Iterable[Job]) -> Iterable[Task]:
        return cut_tasks([job._replace(scale_group=None) for job in jobs], self._elements, self._elements)
