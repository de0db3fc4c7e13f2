"""Read and write the bytes of stored tensors. Calls share no state, so any thread can handle any byte range."""

import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.core.dtypes import DTYPES
from quantkit.core.errors import CheckpointError
from quantkit.core.stored_tensor import StoredTensor
from quantkit.executor import direct_reads
from quantkit.executor.direct_reads import Bytes as Bytes
from quantkit.executor.output.disk import SourceReadError, opened, write_at
from quantkit.io import remote, system

_WINDOW_BYTES = 4 << 20


def read(tensor: StoredTensor, into: Bytes, once: bool = False) -> None:
    """Fill `into` with the tensor's elements in row-major order. Bytes that are read `once` stay out of the cache."""
    if on_hub := remote.find(tensor.path):
        return _read_remote(on_hub, tensor, into)
    try:
        with opened(tensor.path, os.O_RDONLY) as file:
            if tensor.strides:
                return _gather(file, tensor, into)
            if once and direct_reads.read_uncached(tensor.path, file, into, tensor.offset):
                return None
            done = 0
            while done < len(into):
                piece = into[done : done + system.MAX_TRANSFER_BYTES]
                if not (count := os.preadv(file, [piece.data], tensor.offset + done)):
                    raise _truncated_error(tensor)
                done += count
    except OSError as error:
        raise SourceReadError(f"Cannot read {tensor.path}: {error.strerror}.") from None


def _truncated_error(tensor: StoredTensor) -> CheckpointError:
    return CheckpointError(f"{tensor.path} shrank while it was being read. Try again once nothing writes to it.")


def write(path: str | os.PathLike[str], tensor: StoredTensor, data: Bytes) -> None:
    with opened(path, os.O_WRONLY) as file:
        if tensor.strides:
            _scatter(file, tensor, data)
            return
        write_at(file, data.data, tensor.offset)
        if len(data) >= direct_reads.SMALLEST_BYTES:
            # On dirty pages this starts writeback at once, so the disk works while the next band is encoded.
            system.release_pages(file, tensor.offset, len(data))


def _windows(tensor: StoredTensor, buffer: Bytes) -> Iterator[tuple[int, int, int, NDArray[Any]]]:
    """Walk a strided matrix in file order. Yield each window's byte offset, byte strides, and part of `buffer`."""
    itemsize = DTYPES[tensor.dtype].itemsize
    if len(tensor.shape) == 1:
        tensor = tensor.reshaped((1, *tensor.shape))
    memory = buffer.view(f"u{itemsize}").reshape(tensor.shape)
    if tensor.steps[0] < tensor.steps[1]:
        tensor, memory = tensor.transposed(), memory.T
    row_stride, column_stride = (step * itemsize for step in tensor.steps)
    height = max(1, _WINDOW_BYTES // max(row_stride, 1))
    for top in range(0, len(memory), height):
        yield tensor.offset + top * row_stride, row_stride, column_stride, memory[top : top + height]


def _gather(file: int, tensor: StoredTensor, buffer: Bytes) -> None:
    """Read a strided matrix through small memory maps, which bound the resident memory."""
    for start, row_stride, column_stride, window in _windows(tensor, buffer):
        lead = start % mmap.ALLOCATIONGRANULARITY
        length = lead + _span_bytes(row_stride, column_stride, window)
        try:
            mapping = mmap.mmap(file, length, offset=start - lead, access=mmap.ACCESS_READ)
        except ValueError:  # past the end
            raise _truncated_error(tensor) from None
        np.copyto(window, np.ndarray(window.shape, window.dtype, mapping, lead, (row_stride, column_stride)))


def _read_remote(file: remote.RemoteFile, tensor: StoredTensor, buffer: Bytes) -> None:
    if not tensor.strides:
        file.read_into(tensor.offset, buffer.data.cast("B"))
        return
    for start, row_stride, column_stride, window in _windows(tensor, buffer):
        data = np.empty(_span_bytes(row_stride, column_stride, window), np.uint8)
        file.read_into(start, data.data)
        np.copyto(window, np.ndarray(window.shape, window.dtype, data, 0, (row_stride, column_stride)))


def _span_bytes(row_stride: int, column_stride: int, window: NDArray[Any]) -> int:
    """Return the number of bytes from a window's first element in the file to the end of its last."""
    return int((len(window) - 1) * row_stride + (window.shape[1] - 1) * column_stride + window.itemsize)


def _scatter(file: int, tensor: StoredTensor, buffer: Bytes) -> None:
    """Write a strided matrix with one call per contiguous run. A memory map could raise SIGBUS on a full disk."""
    for start, row_stride, column_stride, window in _windows(tensor, buffer):
        data = np.ascontiguousarray(window).view(np.uint8).reshape(-1).data
        runs = 1 if column_stride == window.itemsize else window.shape[1]
        length = len(data) // len(window) // runs
        for index, (row, run) in enumerate(product(range(len(window)), range(runs))):
            write_at(file, data[index * length : (index + 1) * length], start + row * row_stride + run * column_stride)


def read_ahead(tensors: Iterable[StoredTensor]) -> None:
    """Ask the kernel to prefetch these tensors into the page cache."""
    for tensor in tensors:
        with suppress(OSError), opened(tensor.path, os.O_RDONLY) as file:  # the actual read reports any error
            system.read_ahead(file, tensor.offset, tensor.nbytes)
