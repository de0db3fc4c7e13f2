"""Bytes between files and memory. Every call stands alone, so any thread can serve any range."""

import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from quantkit.dtypes import DTYPES
from quantkit.errors import CheckpointError
from quantkit.stored import StoredTensor

Bytes = NDArray[np.uint8]

_WINDOW_BYTES = 4 << 20
_CAN_ADVISE = hasattr(os, "posix_fadvise")  # macOS cannot; the advice only affects speed


@contextmanager
def opened(path: str | os.PathLike[str], flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read(tensor: StoredTensor, into: Bytes) -> None:
    """Fill `into` with the tensor's elements in row-major order."""
    try:
        with opened(tensor.path, os.O_RDONLY) as file:
            if tensor.strides:
                return _exchange(file, tensor, into, writing=False)
            done = 0
            while done < len(into):
                if not (count := os.preadv(file, [into[done:].data], tensor.offset + done)):
                    raise CheckpointError(f"{tensor.path} shrank while it was being read.")
                done += count
    except OSError as error:
        raise CheckpointError(f"Cannot read {tensor.path}: {error.strerror}.") from None


def write(path: str | os.PathLike[str], tensor: StoredTensor, data: Bytes) -> None:
    with opened(path, os.O_RDWR) as file:
        if tensor.strides:
            _exchange(file, tensor, data, writing=True)
            return
        done = 0
        while done < len(data):
            done += os.pwrite(file, data[done:].data, tensor.offset + done)
        if _CAN_ADVISE:
            # On dirty pages this starts writeback at once, so the disk works while the next band is encoded.
            os.posix_fadvise(file, tensor.offset, done, os.POSIX_FADV_DONTNEED)


def _exchange(file: int, tensor: StoredTensor, buffer: Bytes, writing: bool) -> None:
    """Gather or scatter a strided matrix through small mappings, which keep resident memory fixed."""
    itemsize = DTYPES[tensor.dtype].itemsize
    memory = buffer.view(f"u{itemsize}").reshape(tensor.shape)
    if tensor.steps[0] < tensor.steps[1]:
        tensor, memory = tensor.transposed(), memory.T
    rows, columns = tensor.shape
    down, across = (step * itemsize for step in tensor.steps)
    height = max(1, _WINDOW_BYTES // max(down, 1))
    for top in range(0, rows, height):
        window = memory[top : top + height]
        start = tensor.offset + top * down
        lead = start % mmap.ALLOCATIONGRANULARITY
        length = lead + (len(window) - 1) * down + (columns - 1) * across + itemsize
        access = mmap.ACCESS_WRITE if writing else mmap.ACCESS_READ
        mapping = mmap.mmap(file, length, offset=start - lead, access=access)
        stored = np.ndarray(window.shape, window.dtype, mapping, lead, (down, across))
        np.copyto(*((stored, window) if writing else (window, stored)))


def read_ahead(tensors: Iterable[StoredTensor]) -> None:
    """Ask the kernel to start loading these into the page cache."""
    for tensor in tensors if _CAN_ADVISE else ():
        with opened(tensor.path, os.O_RDONLY) as file:
            # Linux cuts each request down to the disk's read-ahead window, so ask in small steps.
            for done in range(0, tensor.nbytes, 1 << 20):
                os.posix_fadvise(file, tensor.offset + done, 1 << 20, os.POSIX_FADV_WILLNEED)
