"""A cache of weights in device memory, in their stored encodings. Each weight is read when it is first used."""

import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.encoding import Band, band_height
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.dense import VALUES, as_matrix, as_values, is_dense
from quantkit.executor import tensor_io
from quantkit.executor.devices import Device, catch_out_of_memory, open_device

_READERS = 8
_CHUNK_BYTES = 8 << 20


def cut_rows(weight: Weight | Band, elements: int) -> Iterator[tuple[int, int]]:
    """Return the (start, stop) rows of bands of about `elements` elements, aligned as the encoding requires."""
    rows, columns = weight.shape
    height = band_height(elements, columns, weight.encoding.row_alignment((rows, columns)))
    return ((start, min(start + height, rows)) for start in range(0, rows, height))


class WeightStore:
    """Caches matrices up to `capacity_bytes`. A matrix that does not fit is read again, in bands, at every use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.capacity_bytes = 0
        self.band_elements = 1 << 22
        """The most elements that are read or decoded at once without being cached."""
        self._cache: dict[Hashable, Band] = {}
        self._cached_bytes = 0
        self._readers = ThreadPoolExecutor(_READERS, "quantkit-reader")
        self._local = threading.local()

    def clear(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    def close(self) -> None:
        self.clear()
        self._readers.shutdown()

    def bands(self, matrix: Weight) -> Iterator[tuple[int, Band]]:
        """Yield the matrix's bands from top to bottom, each with the index of its first row."""
        key = tuple(matrix.parts.values())
        if key not in self._cache and self._cached_bytes + matrix.nbytes <= self.capacity_bytes:
            self._cache[key] = self._read_band(matrix)
            self._cached_bytes += matrix.nbytes
        if key in self._cache:
            yield 0, self._cache[key]
            return
        for start, stop in cut_rows(matrix, self.band_elements):
            yield start, self._read_band(matrix.rows(start, stop))

    def values(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        """Decode a whole weight, of any rank, to `dtype`."""
        if len(weight.shape) != 2 and is_dense(weight):
            return self.read(weight.parts[VALUES]).to(dtype)
        if len(weight.shape) != 2 and not weight.encoding.quantized:
            return as_values(self._read_band(as_matrix(weight)), dtype).view(weight.shape)
        if len(weight.shape) > 2:
            return torch.stack([self.values(weight.at(index), dtype) for index in range(weight.shape[0])])
        pieces = [as_values(band, dtype) for _, band in self.bands(weight)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def read(self, stored: StoredTensor) -> Tensor:
        """Read a stored tensor onto the device, without caching it."""
        whole = stored if stored.shape else stored.reshaped((1,))
        rows = whole.shape[0]
        row_bytes = whole.nbytes // max(rows, 1)
        memory = torch.empty(whole.nbytes, dtype=torch.uint8, device=self.device)
        height = max(1, _CHUNK_BYTES // max(row_bytes, 1))

        def read_chunk(top: int) -> None:
            bottom = min(top + height, rows)
            self._read_into(memory[top * row_bytes : bottom * row_bytes], whole.rows(top, bottom))

        tops = range(0, rows, height)
        list(self._readers.map(read_chunk, tops) if len(tops) > 1 else map(read_chunk, tops))
        return memory.view(torch_dtype(stored.dtype)).view(stored.shape)

    def _read_band(self, matrix: Weight) -> Band:
        return Band(matrix.encoding, matrix.matrix_shape, {key: self.read(part) for key, part in matrix.parts.items()})

    def _read_into(self, memory: Tensor, stored: StoredTensor) -> None:
        if not memory.is_cuda:
            tensor_io.read(stored, memory.numpy())
            return
        if len(getattr(self._local, "pinned", ())) < len(memory):
            self._local.pinned = torch.empty(max(len(memory), _CHUNK_BYTES), dtype=torch.uint8, pin_memory=True)
        pinned = self._local.pinned[: len(memory)]
        tensor_io.read(stored, pinned.numpy())
        memory.copy_(pinned)


@contextmanager
def store_on(device: Device) -> Iterator[WeightStore]:
    with catch_out_of_memory(device), closing(WeightStore(torch.device(device.name))) as store:
        yield store


@contextmanager
def opened_store(device_name: str) -> Iterator[tuple[Device, WeightStore]]:
    with store_on(device := open_device(device_name)) as store:
        yield device, store
