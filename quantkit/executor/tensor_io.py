"""Bytes between files and memory. Every call stands alone, so any thread can serve any range."""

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
from quantkit.executor.outcome import SourceReadError
from quantkit.executor.output.disk import opened, write_at
from quantkit.io import remote

Bytes = NDArray[np.uint8]

_WINDOW_BYTES = 4 << 20
_CAN_ADVISE = hasattr(os, "posix_fadvise")  # macOS cannot; the advice only affects speed


def read(tensor: StoredTensor, into: Bytes) -> None:
    """Fill `into` with the tensor's elements in row-major order."""
    if on_hub := remote.find(tensor.path):
        return _fetch(on_hub, tensor, into)
    try:
        with opened(tensor.path, os.O_RDONLY) as file:
            if tensor.strides:
                return _gather(file, tensor, into)
            done = 0
            while done < len(into):
                if not (count := os.preadv(file, [into[done:].data], tensor.offset + done)):
                    raise _shrank(tensor)
                done += count
    except OSError as error:
        raise SourceReadError(f"Cannot read {tensor.path}: {error.strerror}.") from None


def _shrank(tensor: StoredTensor) -> CheckpointError:
    return CheckpointError(f"{tensor.path} shrank while it was being read. Try again once nothing writes to it.")


def write(path: str | os.PathLike[str], tensor: StoredTensor, data: Bytes) -> None:
    with opened(path, os.O_WRONLY) as file:
        if tensor.strides:
            _scatter(file, tensor, data)
            return
        write_at(file, data.data, tensor.offset)
        if _CAN_ADVISE:
            # On dirty pages this starts writeback at once, so the disk works while the next band is encoded.
            os.posix_fadvise(file, tensor.offset, len(data), os.POSIX_FADV_DONTNEED)


def _windows(tensor: StoredTensor, buffer: Bytes) -> Iterator[tuple[int, int, int, NDArray[Any]]]:
    """A strided matrix in the file's order, a few rows at a time: offset, bytes down and across, and the memory."""
    itemsize = DTYPES[tensor.dtype].itemsize
    memory = buffer.view(f"u{itemsize}").reshape(tensor.shape)
    if tensor.steps[0] < tensor.steps[1]:
        tensor, memory = tensor.transposed(), memory.T
    down, across = (step * itemsize for step in tensor.steps)
    height = max(1, _WINDOW_BYTES // max(down, 1))
    for top in range(0, len(memory), height):
        yield tensor.offset + top * down, down, across, memory[top : top + height]


def _gather(file: int, tensor: StoredTensor, buffer: Bytes) -> None:
    """Through small mappings, which keep resident memory fixed."""
    for start, down, across, window in _windows(tensor, buffer):
        lead = start % mmap.ALLOCATIONGRANULARITY
        length = lead + _length(down, across, window)
        try:
            mapping = mmap.mmap(file, length, offset=start - lead, access=mmap.ACCESS_READ)
        except ValueError:  # past the end
            raise _shrank(tensor) from None
        np.copyto(window, np.ndarray(window.shape, window.dtype, mapping, lead, (down, across)))


def _fetch(file: remote.RemoteFile, tensor: StoredTensor, buffer: Bytes) -> None:
    if not tensor.strides:
        file.read_into(tensor.offset, buffer.data.cast("B"))
        return
    for start, down, across, window in _windows(tensor, buffer):
        data = np.empty(_length(down, across, window), np.uint8)
        file.read_into(start, data.data)
        np.copyto(window, np.ndarray(window.shape, window.dtype, data, 0, (down, across)))


def _length(down: int, across: int, window: NDArray[Any]) -> int:
    """From a window's first byte in the file to its last."""
    return int((len(window) - 1) * down + (window.shape[1] - 1) * across + window.itemsize)


def _scatter(file: int, tensor: StoredTensor, buffer: Bytes) -> None:
    """One write for each run of bytes. A mapping would end in SIGBUS where a full disk has reserved nothing."""
    for start, down, across, window in _windows(tensor, buffer):
        data = np.ascontiguousarray(window).view(np.uint8).reshape(-1).data
        runs = 1 if across == window.itemsize else window.shape[1]
        length = len(data) // len(window) // runs
        for index, (row, run) in enumerate(product(range(len(window)), range(runs))):
            write_at(file, data[index * length : (index + 1) * length], start + row * down + run * across)


def read_ahead(tensors: Iterable[StoredTensor]) -> None:
    """Ask the kernel to start loading these into the page cache."""
    for tensor in tensors if _CAN_ADVISE else ():
        with suppress(OSError), opened(tensor.path, os.O_RDONLY) as file:  # the read itself will report it
            # Linux cuts each request down to the disk's read-ahead window, so ask in small steps.
            for done in range(0, tensor.nbytes, 1 << 20):
                os.posix_fadvise(file, tensor.offset + done, 1 << 20, os.POSIX_FADV_WILLNEED)
