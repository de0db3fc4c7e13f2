"""Read large byte ranges that are not in the page cache without putting them there, so that nothing else is evicted."""

import errno
import mmap
import os
import threading

import numpy as np
from numpy.typing import NDArray

from quantkit.executor.output.disk import opened
from quantkit.io import system

Bytes = NDArray[np.uint8]

SMALLEST_BYTES = 256 << 10
"""Shorter ranges are left to the page cache, which joins them into larger requests to the disk."""
_PAGE = max(mmap.PAGESIZE, 4096)
_BUFFER_BYTES = 8 << 20
_local = threading.local()


def aligned_bytes(size: int) -> Bytes:
    memory = np.empty(size + _PAGE, np.uint8)
    return memory[-memory.ctypes.data % _PAGE :][:size]


def read_uncached(path: str, file: int, into: Bytes, offset: int) -> bool:
    """Fill `into` if the range is not cached and the file system has direct reads. Return whether that was done."""
    if not system.direct_flag() or len(into) < SMALLEST_BYTES or system.is_cached(file, offset + len(into) // 2):
        return False
    try:
        with opened(path, os.O_RDONLY | system.direct_flag()) as direct:
            return _read_pages(direct, into, offset)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False


def _read_pages(file: int, into: Bytes, offset: int) -> bool:
    """Direct reads take whole pages, into aligned memory. Return false at the end of the file."""
    if not hasattr(_local, "buffer"):
        _local.buffer = aligned_bytes(_BUFFER_BYTES)
    done = 0
    while done < len(into):
        lead, rest = (offset + done) % _PAGE, len(into) - done
        pages = _local.buffer[: lead + rest + -(lead + rest) % _PAGE]
        if (count := min(os.preadv(file, [pages.data], offset + done - lead) - lead, rest)) <= 0:
            return False
        np.copyto(into[done : done + count], pages[lead : lead + count])
        done += count
    return True
