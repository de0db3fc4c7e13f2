"""The worker that encodes: read a band, copy it to the device, encode it, copy it back and write it.

Each worker has its own pinned buffer and CUDA stream, and does these steps in sequence. Several workers together keep
the disk, both directions of the PCIe bus and the GPU busy at once.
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
    """Create the encoder on the thread that will use it. `locate` maps an output file's name to its staged path."""

    def __init__(self, device: str, locate: Callable[[str], Path], own_stream: bool = True) -> None:
        self._buffer = BandBuffer(device, own_stream)
        self._device = device
        self._locate = locate
        self._shared: dict[str, tuple[StoredTensor, bytes]] = {}

    def absmax(self, task: Task) -> float:
        [source] = self._buffer.place(task.source)
        band = self._buffer.load(source)
        amax = float(band.encoding.amax(band).cpu().numpy().max())
        if not isfinite(amax):
            raise not_finite(source.weight.name)
        return amax

    def encode(
        self, task: Task, amax: float | None, transcode: Callable[[Band, Band, Statistics], Tensor] | None = None
    ) -> tuple[float, float]:
        """Encode and write the band. Return its sum of squared errors and its sum of squared source values."""
        source, target = self._buffer.place(task.source, task.target)
        band, out = self._buffer.load(source), self._buffer.band(target)
        statistics = Statistics(amax, self._read_importance(task.job.importance), task.job.target.matrix_shape)
        sums = (transcode or out.encoding.transcode)(band, out, statistics)
        self._buffer.fetch(target)
        error, squares = sums.cpu().numpy().sum(0, dtype=np.float64)  # synchronizes the stream
        if not isfinite(error + squares):
            error, squares = _measure_in_float64(source.weight.name, band, out)
        if task.job.lossless and error > _REPACKING_ERROR**2 * squares:
            raise CheckpointError(
                f"{source.weight.name} is not on the grid that its config declares, so it cannot be repacked as "
                f"{out.encoding.label} without loss. Fix the config, or convert to fp32 first."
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
        """Refuse bands that disagree on a shared part, such as a per-tensor scale. Only the first copy is written."""
        earlier_stored, earlier_data = self._shared.get(key, (None, data))
        if earlier_stored == stored and earlier_data != data:
            raise PluginError(
                f"{out.encoding.label} gives the bands of one matrix different values for {key}, which they share. "
                "Its plugin must make that part from `Statistics` alone."
            )
        self._shared[key] = stored, data

    def _read_importance(self, stored: StoredTensor | None) -> Tensor | None:
        """Read the imatrix row, scaled to a mean of 1. All zeros, from an expert that saw no token, become all ones."""
        if stored is None:
            return None
        sums = np.empty(stored.shape, np.float32)
        tensor_io.read(stored, sums.view(np.uint8))
        if not (np.isfinite(sums) & (sums >= 0)).all():
            raise CheckpointError(f"{stored.path} holds importances that are negative or not finite. Compute it again.")
        mean = sums.mean(dtype=np.float64)
        return torch.from_numpy((sums / mean).astype(np.float32) if mean else np.ones_like(sums)).to(self._device)


def _measure_in_float64(name: str, source: Band, out: Band) -> tuple[float, float]:
    """Recompute error sums that are not finite in float32. Refuse NaN, infinity, and overflow of the target type."""
    values, result = source.decode().double(), out.decode().double()
    if may_be_infinite(name):
        unchanged = values.isinf() & (result == values)
        values, result = values.masked_fill(unchanged, 0), result.masked_fill(unchanged, 0)
    if not values.isfinite().all():
        raise not_finite(name)
    if not result.isfinite().all():
        largest = values.abs().max().item()
        wider = "bf16" if largest <= torch.finfo(torch.bfloat16).max else "fp32"
        fix = "Leave it unquantized with --skip" if out.encoding.quantized else f"{wider} holds it: convert to that"
        raise CheckpointError(f"{name} holds {largest:.6g}, which overflows {out.encoding.label}. {fix}.")
    return (result - values).square().sum().item(), values.square().sum().item()
