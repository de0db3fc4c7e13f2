"""The worker that encodes with torch: read a band, copy it to the device, encode it, copy it back and write it.

Each worker has its own pinned buffer and CUDA stream, and does these steps in sequence. Several workers together keep
the disk, both directions of the PCIe bus and the GPU busy at once.
"""

from collections.abc import Callable
from math import isfinite
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.encoding import Band, Statistics
from quantkit.core.errors import CheckpointError
from quantkit.encodings.dense import float_band
from quantkit.executor import tensor_io
from quantkit.executor.band_checks import BandBytes, BandChecks, scale_keys
from quantkit.executor.finite import may_be_infinite, not_finite_error
from quantkit.executor.rescaling import rescaled
from quantkit.executor.tasks import Task

_ALIGNMENT = 256
_REPACKING_ERROR = 1e-6  # relative: a scale that is stored as its reciprocal moves by one float32 rounding


class Placed(NamedTuple):
    """The byte ranges of a band in the buffer: `ranges` for each part, and `span` for all parts together."""

    weight: Weight
    ranges: dict[str, slice]
    span: slice


class BandBuffer:
    """Host memory for bands, mirrored on the GPU. Create it on its own thread, to which it can give a CUDA stream."""

    def __init__(self, device: str, own_stream: bool = True) -> None:
        self._device = torch.device(device)
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu and own_stream:
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(self._device))  # type: ignore[no-untyped-call]
        self._host = self._on_device = torch.empty(0, dtype=torch.uint8)

    def place(self, *weights: Weight) -> list[Placed]:
        """Allocate space for these bands side by side. This invalidates the bands that were placed before."""
        placed, position = [], 0
        for weight in weights:
            ranges, start = {}, position
            for key, part in weight.parts.items():
                ranges[key] = slice(position, position + part.nbytes)
                position += part.nbytes + -part.nbytes % _ALIGNMENT
            placed.append(Placed(weight, ranges, slice(start, position)))
        if len(self._host) < position:
            nbytes = 1 << (position - 1).bit_length()  # torch rounds pinned memory up to a power of two anyway
            self._host = self._on_device = torch.empty(nbytes, dtype=torch.uint8, pin_memory=self._on_gpu)
            if self._on_gpu:
                self._on_device = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        return placed

    def load(self, placed: Placed, once: bool = False) -> Band:
        """Read the band from its files, and start an asynchronous copy to the device."""
        for key, stored in placed.weight.parts.items():
            tensor_io.read(stored, self.on_host(placed, key), once)
        if self._on_gpu:
            self._on_device[placed.span].copy_(self._host[placed.span], non_blocking=True)
        return self.band(placed)

    def fetch(self, placed: Placed) -> None:
        """Start an asynchronous copy of the band to the host. Synchronize the stream before using the bytes."""
        if self._on_gpu:
            self._host[placed.span].copy_(self._on_device[placed.span], non_blocking=True)

    def on_host(self, placed: Placed, key: str) -> tensor_io.Bytes:
        return self._host.numpy()[placed.ranges[key]]

    def host_bytes(self, placed: Placed) -> BandBytes:
        return {key: self.on_host(placed, key) for key in placed.ranges}

    def scales_on_host(self, placed: Placed) -> list[tuple[tensor_io.Bytes, str]]:
        """Return the bytes and the dtype of each part of a loaded band that holds scales."""
        weight = placed.weight
        keys = scale_keys(weight.encoding, weight.matrix_shape)
        return [(self.on_host(placed, key), weight.parts[key].dtype) for key in keys]

    def band(self, placed: Placed) -> Band:
        weight = placed.weight
        parts = {
            key: self._on_device[placed.ranges[key]].view(torch_dtype(stored.dtype)).view(stored.shape)
            for key, stored in weight.parts.items()
        }
        return Band(weight.encoding, weight.matrix_shape, parts)


class Encoder:
    """Create the encoder on the thread that will use it. `locate` maps an output file's name to its staged path."""

    def __init__(self, device: str, locate: Callable[[str], Path], own_stream: bool = True) -> None:
        self._buffer = BandBuffer(device, own_stream)
        self._device = device
        self._checks = BandChecks()
        self._locate = locate

    def absmax(self, task: Task) -> float:
        [source] = self._buffer.place(task.source)
        band = self._load(source, task)
        amax = float(band.encoding.amax(band).cpu().numpy().max())
        if not isfinite(amax):
            raise not_finite_error(source.weight.name)
        return amax

    def encode(
        self, task: Task, amax: float | None, transcode: Callable[[Band, Band, Statistics], Tensor] | None = None
    ) -> tuple[float, float]:
        """Encode and write the band. Return its sum of squared errors and its sum of squared source values."""
        source, target = self._buffer.place(task.source, task.target)
        band, out = self._load(source, task), self._buffer.band(target)
        self._checks.check_scales(task, source.weight, self._buffer.host_bytes(source))
        stored = self._checks.importance(task)
        statistics = Statistics(amax, None if stored is None else self._to_device(stored), task.job.target.matrix_shape)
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
        self._checks.check_error(task, error, squares)

        data = self._buffer.host_bytes(target)
        for key, part in self._checks.parts_to_write(task, target.weight, data).items():
            tensor_io.write(self._locate(part.path), part, data[key])
        return float(error), float(squares)

    def _load(self, source: Placed, task: Task) -> Band:
        band = self._buffer.load(source, once=task.is_last_read)
        if not task.job.rescaling:
            return band
        return float_band(rescaled(band.decode(), task, self._to_device))

    def _to_device(self, array: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _measure_in_float64(name: str, source: Band, out: Band) -> tuple[float, float]:
    """Recompute error sums that are not finite in float32. Refuse NaN, infinity, and overflow of the target type."""
    values, result = source.decode().double(), out.decode().double()
    if may_be_infinite(name):
        unchanged = values.isinf() & (result == values)
        values, result = values.masked_fill(unchanged, 0), result.masked_fill(unchanged, 0)
    if not values.isfinite().all():
        raise not_finite_error(name)
    if not result.isfinite().all():
        largest = values.abs().max().item()
        wider = "bf16" if largest <= torch.finfo(torch.bfloat16).max else "fp32"
        fix = "Leave it unquantized with --skip" if out.encoding.quantized else f"{wider} holds it: convert to that"
        raise CheckpointError(f"{name} holds {largest:.6g}, which overflows {out.encoding.label}. {fix}.")
    return (result - values).square().sum().item(), values.square().sum().item()
