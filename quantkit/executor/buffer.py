"""A worker's memory for bands: on the host, and mirrored on the GPU if there is one."""

from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.encoding import Band
from quantkit.executor import tensor_io

_ALIGNMENT = 256


class Placed(NamedTuple):
    """A band's parts at byte ranges of the buffer."""

    weight: Weight
    ranges: dict[str, slice]
    span: slice


class BandBuffer:
    """Create it on the thread that will use it. On a GPU it gives that thread a stream of its own."""

    def __init__(self, device: str, own_stream: bool = True) -> None:
        self._device = torch.device(device)
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu and own_stream:
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(self._device))  # type: ignore[no-untyped-call]
        self._host = self._memory = torch.empty(0, dtype=torch.uint8)

    def place(self, *weights: Weight) -> list[Placed]:
        """Room for these bands side by side, in place of any before."""
        placed, position = [], 0
        for weight in weights:
            ranges, start = {}, position
            for key, part in weight.parts.items():
                ranges[key] = slice(position, position + part.nbytes)
                position += part.nbytes + -part.nbytes % _ALIGNMENT
            placed.append(Placed(weight, ranges, slice(start, position)))
        if len(self._host) < position:
            nbytes = 1 << (position - 1).bit_length()  # torch would round pinned memory up so anyway
            self._host = self._memory = torch.empty(nbytes, dtype=torch.uint8, pin_memory=self._on_gpu)
            if self._on_gpu:
                self._memory = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        return placed

    def load(self, placed: Placed) -> Band:
        """Read the band, and start it on its way to the device."""
        for key, stored in placed.weight.parts.items():
            tensor_io.read(stored, self.on_host(placed, key))
        if self._on_gpu:
            self._memory[placed.span].copy_(self._host[placed.span], non_blocking=True)
        return self.band(placed)

    def fetch(self, placed: Placed) -> None:
        """Start the band on its way back. It is on the host once the stream has been waited for."""
        if self._on_gpu:
            self._host[placed.span].copy_(self._memory[placed.span], non_blocking=True)

    def on_host(self, placed: Placed, key: str) -> tensor_io.Bytes:
        return self._host.numpy()[placed.ranges[key]]

    def band(self, placed: Placed) -> Band:
        weight = placed.weight
        parts: dict[str, Tensor] = {
            key: self._memory[placed.ranges[key]].view(torch_dtype(stored.dtype)).view(stored.shape)
            for key, stored in weight.parts.items()
        }
        return Band(weight.encoding, weight.matrix_shape, parts)
