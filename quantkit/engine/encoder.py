"""The worker that computes: read a band, move it to the device, encode, move it back, write.

Each worker has its own pinned buffer and CUDA stream and does these steps in turn. Several side by side
keep the disk, both directions of the bus and the GPU busy at once.
"""

from collections.abc import Callable
from math import isfinite
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantkit.checkpoint import Weight
from quantkit.dtypes import torch_dtype
from quantkit.encoding import Band, Statistics
from quantkit.engine import files
from quantkit.engine.copier import not_finite
from quantkit.engine.plan import Task
from quantkit.errors import CheckpointError

_ALIGNMENT = 256


class _Placed(NamedTuple):
    """A band's parts at byte ranges of the buffer."""

    weight: Weight
    ranges: dict[str, slice]
    start: int
    stop: int


def _place(weight: Weight, start: int) -> _Placed:
    ranges, position = {}, start
    for key, part in weight.parts.items():
        ranges[key] = slice(position, position + part.nbytes)
        position += part.nbytes + -part.nbytes % _ALIGNMENT
    return _Placed(weight, ranges, start, position)


class Encoder:
    """Create it on the thread that will use it."""

    def __init__(self, device: str, locate: Callable[[str], Path]) -> None:
        self._device = torch.device(device)
        self._locate = locate
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu:
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(self._device))  # type: ignore[no-untyped-call]
        self._host = self._memory = torch.empty(0, dtype=torch.uint8)

    def survey(self, task: Task) -> float:
        """The band's largest magnitude."""
        source = _place(task.source, 0)
        self._reserve(source.stop)
        band = self._load(source)
        amax = float(band.encoding.amax(band).cpu().numpy().max())
        if not isfinite(amax):
            raise not_finite(source.weight.name)
        return amax

    def encode(self, task: Task, statistics: Statistics) -> tuple[float, float]:
        """Write the band. Returns its squared error and the sum of its squared values."""
        source = _place(task.source, 0)
        target = _place(task.target, source.stop)
        self._reserve(target.stop)
        band, out = self._load(source), self._band(target)
        sums = out.encoding.transcode(band, out, statistics)
        if self._on_gpu:
            span = slice(target.start, target.stop)
            self._host[span].copy_(self._memory[span], non_blocking=True)
        error, squares = sums.cpu().numpy().sum(0, dtype=np.float64)  # waits for the stream
        if not isfinite(error + squares):
            error, squares = _measure_with_care(source.weight.name, band, out)

        host = self._host.numpy()
        parts = out.encoding.parts(out.shape)
        for key, stored in target.weight.parts.items():
            if parts[key].covers_rows or task.start == 0:
                files.write(self._locate(stored.path), stored, host[target.ranges[key]])
        return float(error), float(squares)

    def _reserve(self, nbytes: int) -> None:
        if len(self._host) < nbytes:
            nbytes = 1 << (nbytes - 1).bit_length()  # torch would round pinned memory up so anyway
            self._host = self._memory = torch.empty(nbytes, dtype=torch.uint8, pin_memory=self._on_gpu)
            if self._on_gpu:
                self._memory = torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def _load(self, placed: _Placed) -> Band:
        host = self._host.numpy()
        for key, stored in placed.weight.parts.items():
            files.read(stored, host[placed.ranges[key]])
        if self._on_gpu:
            span = slice(placed.start, placed.stop)
            self._memory[span].copy_(self._host[span], non_blocking=True)
        return self._band(placed)

    def _band(self, placed: _Placed) -> Band:
        weight = placed.weight
        parts: dict[str, Tensor] = {
            key: self._memory[placed.ranges[key]].view(torch_dtype(stored.dtype)).view(stored.shape)
            for key, stored in weight.parts.items()
        }
        return Band(weight.encoding, weight.matrix_shape, parts)


def _measure_with_care(name: str, source: Band, out: Band) -> tuple[float, float]:
    """Find out why the float32 sums are not finite: bad values, overflow, or only very large squares."""
    values, result = source.decode().double(), out.decode().double()
    if not values.isfinite().all():
        raise not_finite(name)
    if not result.isfinite().all():
        way_out = "bf16" if out.encoding.label == "fp16" else "fp32"
        raise CheckpointError(
            f"{name} holds {values.abs().max().item():.6g}, which overflows {out.encoding.label}. "
            f"{way_out} holds it: use --to {way_out}."
        )
    return (result - values).square().sum().item(), values.square().sum().item()
