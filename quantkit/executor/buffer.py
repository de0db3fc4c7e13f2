"""A worker's buffer for bands: host memory, mirrored on the GPU if there is one."""

from typing import NamedTuple

import torch

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.encoding import Band
from quantkit.executor import tensor_io

_ALIGNMENT = 256


class Placed(NamedTuple):
    """The byte ranges of a band in the buffer: `ranges` for each part, and `span` for all parts together."""

    weight: Weight
    ranges: dict[str, slice]
    span: slice


class BandBuffer:
    """Create the buffer on the thread that will use it. On a GPU, `own_stream` gives that thread a CUDA stream."""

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

    def load(self, placed: Placed) -> Band:
        """Read the band from its files, and start an asynchronous copy to the device."""
        for key, stored in placed.weight.parts.items():
            tensor_io.read(stored, self.on_host(placed, key))
        if self._on_gpu:
            self._on_device[placed.span].copy_(self._host[placed.span], non_blocking=True)
        return self.band(placed)

    def fetch(self, placed: Placed) -> None:
        """Start an asynchronous copy of the band to the host. Synchronize the stream before using the bytes."""
        if self._on_gpu:
            self._host[placed.span].copy_(self._on_device[placed.span], non_blocking=True)

    def on_host(self, placed: Placed, key: str) -> tensor_io.Bytes:
        return self._host.numpy()[placed.ranges[key]]

    def band(self, placed: Placed) -> Band:
        weight = placed.weight
        parts = {
            key: self._on_device[placed.ranges[key]].view(torch_dtype(stored.dtype)).view(stored.shape)
            for key, stored in weight.parts.items()
        }
        return Band(weight.encoding, weight.matrix_shape, parts)
