"""A cache of weights in device memory, in their stored encodings. Each weight is read when it is first used."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import FLOATS, torch_dtype
from quantkit.core.encoding import Band, band_height
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.dense import VALUES, Dense, as_matrix, as_values, is_dense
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
        self.derived: dict[Hashable, Any] = {}
        """What callers have built from cached weights, which is dropped with them."""
        self._cached_bytes = 0
        self._readers = ThreadPoolExecutor(_READERS, "quantkit-reader")
        self._local = threading.local()

    def clear(self) -> None:
        self._cache.clear()
        self.derived.clear()
        self._cached_bytes = 0

    def close(self) -> None:
        self.clear()
        self._readers.shutdown()

    def has_room(self, nbytes: int) -> bool:
        return self._cached_bytes + nbytes <= self.capacity_bytes

    def stack(self, matrices: Sequence[Weight]) -> dict[str, Tensor]:
        """Cache matrices of one shape and encoding side by side, and return their parts with a leading axis."""
        first = matrices[0]
        stacks = {key: self._read_stacked([matrix.parts[key] for matrix in matrices]) for key in first.parts}
        for matrix, *parts in zip(matrices, *stacks.values(), strict=True):
            band = Band(first.encoding, first.matrix_shape, dict(zip(stacks, parts, strict=True)))
            self._cache[tuple(matrix.parts.values())] = band
        self._cached_bytes += first.nbytes * len(matrices)
        return stacks

    def substitute(self, matrix: Weight, values: Tensor) -> None:
        """Use `values` in place of a stored matrix, until the store is cleared."""
        dense = Dense(next(name for name in FLOATS if torch_dtype(name) == values.dtype))
        self._cache[tuple(matrix.parts.values())] = Band(dense, matrix.matrix_shape, {VALUES: values})

    def bands(self, matrix: Weight) -> Iterator[tuple[int, Band]]:
        """Yield the matrix's bands from top to bottom, each with the index of its first row."""
        key = tuple(matrix.parts.values())
        if key not in self._cache and self.has_room(matrix.nbytes):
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
        return self._read_stacked([stored])[0]

    def _read_stacked(self, tensors: Sequence[StoredTensor]) -> Tensor:
        """Read tensors of one shape into one, in chunks. A chunk is part of a large tensor, or several small ones."""
        first = tensors[0]
        if first.nbytes > _CHUNK_BYTES:
            rows = first.shape[0]
            height = max(1, _CHUNK_BYTES // (first.nbytes // rows))
            chunks = [[each.rows(top, min(top + height, rows))] for each in tensors for top in range(0, rows, height)]
        else:
            count = _CHUNK_BYTES // max(first.nbytes, 1)
            chunks = [list(tensors[start : start + count]) for start in range(0, len(tensors), count)]
        memory = torch.empty(first.nbytes * len(tensors), dtype=torch.uint8, device=self.device)
        pieces = memory.split_with_sizes([chunk[0].nbytes * len(chunk) for chunk in chunks])
        list((self._readers.map if len(chunks) > 1 else map)(self._read_into, pieces, chunks))
        return memory.view(torch_dtype(first.dtype)).view(len(tensors), *first.shape)

    def _read_band(self, matrix: Weight) -> Band:
        return Band(matrix.encoding, matrix.matrix_shape, {key: self.read(part) for key, part in matrix.parts.items()})

    def _read_into(self, memory: Tensor, chunk: Sequence[StoredTensor]) -> None:
        host = memory
        if memory.is_cuda:
            if len(getattr(self._local, "pinned", ())) < max(len(memory), 1):
                self._local.pinned = torch.empty(max(len(memory), _CHUNK_BYTES), dtype=torch.uint8, pin_memory=True)
            host = self._local.pinned[: len(memory)]
        for stored, into in zip(chunk, host.numpy().reshape(len(chunk), chunk[0].nbytes), strict=True):
            tensor_io.read(stored, into)
        if memory.is_cuda:
            memory.copy_(host)


@contextmanager
def store_on(device: Device) -> Iterator[WeightStore]:
    with catch_out_of_memory(device), closing(WeightStore(torch.device(device.name))) as store:
        yield store


@contextmanager
def opened_store(device_name: str) -> Iterator[tuple[Device, WeightStore]]:
    with store_on(device := open_device(device_name)) as store:
        yield device, store
