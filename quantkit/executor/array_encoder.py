"""The worker that encodes with compiled CPU kernels, on numpy arrays. It needs no torch, so it starts at once."""

from collections.abc import Callable, Sequence
from math import isfinite
from pathlib import Path

from quantkit.core.encoding import ArrayBand, Statistics
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.dense import float_arrays
from quantkit.executor import tensor_io
from quantkit.executor.array_buffer import ArrayBuffer
from quantkit.executor.band_checks import BandChecks
from quantkit.executor.finite import not_finite_error
from quantkit.executor.rescaling import rescaled
from quantkit.executor.tasks import Step, Task
from quantkit.kernels.arrays import absmax, as_float32


class ArrayEncoder:
    """Runs the tasks that have compiled kernels. Call `read` on a batch, `absmax` or `encode` on each, and `write`."""

    def __init__(self, locate: Callable[[str], Path]) -> None:
        self._locate, self._checks = locate, BandChecks()
        self._sources, self._targets = ArrayBuffer(), ArrayBuffer()
        self._encoded: set[StoredTensor] = set()

    def read(self, batch: Sequence[Task]) -> None:
        self._sources.place(task.source for task in batch)
        self._targets.place(task.target for task in batch if task.step != Step.ABSMAX)
        self._encoded = set()
        once = all(task.is_last_read for task in batch)
        for stored, data in self._sources.runs():
            tensor_io.read(stored, data, once)

    def absmax(self, task: Task) -> float:
        if not isfinite(largest := absmax(self._source(task).decode())):
            raise not_finite_error(task.job.source.name)
        return largest

    def encode(self, task: Task, amax: float | None) -> tuple[float, float] | None:
        """Return the sums of squared errors and of squared values. If they are not finite, give up and return None."""
        target, job = task.target, task.job
        out, data = self._targets.view(target)
        statistics, importance = Statistics(amax, None, job.target.matrix_shape), self._checks.importance(task)
        error, squares = out.encoding.encode_arrays(self._source(task), out, statistics, importance)
        if not isfinite(error + squares):
            return None
        self._checks.check_error(task, error, squares)
        self._encoded.update(self._checks.parts_to_write(task, target, data).values())
        return error, squares

    def write(self) -> None:
        for stored, data in self._targets.runs(self._encoded):
            tensor_io.write(self._locate(stored.path), stored, data)

    def _source(self, task: Task) -> ArrayBand:
        band, data = self._sources.view(source := task.source)
        self._checks.check_scales(task, source, data)
        return float_arrays(rescaled(as_float32(band.decode()), task)) if task.job.rescaling else band
