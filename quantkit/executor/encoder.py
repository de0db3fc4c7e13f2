"""The worker that computes: read a band, move it to the device, encode, move it back, write.

Each worker has its own pinned buffer and CUDA stream and does these steps in turn. Several side by side
keep the disk, both directions of the bus and the GPU busy at once.
"""

from collections.abc import Callable
from math import isfinite
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantkit.core.encoding import Band, Statistics
from quantkit.core.errors import CheckpointError, PluginError
from quantkit.core.stored_tensor import StoredTensor
from quantkit.executor import tensor_io
from quantkit.executor.buffer import BandBuffer
from quantkit.executor.finite import may_be_infinite, not_finite
from quantkit.executor.tasks import Task

_REPACKING_ERROR = 1e-6  # relative: a scale that is stored as its reciprocal moves by one float32 rounding


class Encoder:
    """Create it on the thread that will use it."""

    def __init__(self, device: str, locate: Callable[[str], Path], own_stream: bool = True) -> None:
        self._buffer = BandBuffer(device, own_stream)
        self._device = device
        self._locate = locate
        self._shared: dict[str, tuple[StoredTensor, bytes]] = {}

    def absmax(self, task: Task) -> float:
        """The band's largest magnitude."""
        [source] = self._buffer.place(task.source)
        band = self._buffer.load(source)
        amax = float(band.encoding.amax(band).cpu().numpy().max())
        if not isfinite(amax):
            raise not_finite(source.weight.name)
        return amax

    def encode(
        self, task: Task, amax: float | None, transcode: Callable[[Band, Band, Statistics], Tensor] | None = None
    ) -> tuple[float, float]:
        """Write the band. Returns its squared error and the sum of its squared values."""
        source, target = self._buffer.place(task.source, task.target)
        band, out = self._buffer.load(source), self._buffer.band(target)
        statistics = Statistics(amax, self._importance(task.job.importance), task.job.target.matrix_shape)
        sums = (transcode or out.encoding.transcode)(band, out, statistics)
        self._buffer.fetch(target)
        error, squares = sums.cpu().numpy().sum(0, dtype=np.float64)  # waits for the stream
        if not isfinite(error + squares):
            error, squares = _measure_with_care(source.weight.name, band, out)
        if task.job.lossless and error > _REPACKING_ERROR**2 * squares:
            raise CheckpointError(
                f"{source.weight.name} is not on the grid that its config declares, so it cannot be repacked as "
                f"{out.encoding.label} without loss. Mend the config, or convert to fp32 first."
            )

        parts = out.encoding.parts(out.shape)
        for key, stored in target.weight.parts.items():
            data = self._buffer.on_host(target, key)
            if not parts[key].covers_rows:
                self._check_shared(key, stored, data.tobytes(), out)
            if task.writes(parts[key]):
                tensor_io.write(self._locate(stored.path), stored, data)
        return float(error), float(squares)

    def _check_shared(self, key: str, stored: StoredTensor, data: bytes, out: Band) -> None:
        """Only the first band's copy is written, so the others' errors are true only if theirs are the same."""
        place, earlier = self._shared.get(key, (None, data))
        if place == stored and earlier != data:
            raise PluginError(
                f"{out.encoding.label} gives the bands of one matrix different values for {key}, which they share. "
                "Its plugin must make that part from `Statistics` alone."
            )
        self._shared[key] = stored, data

    def _importance(self, stored: StoredTensor | None) -> Tensor | None:
        """Scaled to a mean of 1. An expert that saw no token has only zeros, and its columns count alike."""
        if stored is None:
            return None
        sums = np.empty(stored.shape, np.float32)
        tensor_io.read(stored, sums.view(np.uint8))
        if not (np.isfinite(sums) & (sums >= 0)).all():
            raise CheckpointError(f"{stored.path} holds importances that are negative or not finite. Make it again.")
        mean = sums.mean(dtype=np.float64)
        return torch.from_numpy((sums / mean).astype(np.float32) if mean else np.ones_like(sums)).to(self._device)


def _measure_with_care(name: str, source: Band, out: Band) -> tuple[float, float]:
    """Find out why the float32 sums are not finite: bad values, overflow, or only very large squares."""
    values, result = source.decode().double(), out.decode().double()
    if may_be_infinite(name):
        unchanged = values.isinf() & (result == values)
        values, result = values.masked_fill(unchanged, 0), result.masked_fill(unchanged, 0)
    if not values.isfinite().all():
        raise not_finite(name)
    if not result.isfinite().all():
        largest = values.abs().max().item()
        wider = "bf16" if largest <= torch.finfo(torch.bfloat16).max else "fp32"
        way_out = "Leave it unquantized with --skip" if out.encoding.quantized else f"{wider} holds it: convert to that"
        raise CheckpointError(f"{name} holds {largest:.6g}, which overflows {out.encoding.label}. {way_out}.")
    return (result - values).square().sum().item(), values.square().sum().item()
