"""Read large byte ranges that are not in the page cache without putting them there, so that nothing else is evicted."""

import ctypes
import errno
import mmap
import os
import threading

import numpy as np
from numpy.typing import NDArray

from quantkit.executor.output.disk import opened

Bytes = NDArray[np.uint8]

SMALLEST_BYTES = 256 << 10
"""Shorter ranges are left to the page cache, which joins them into larger requests to the disk."""
_PAGE = max(mmap.PAGESIZE, 4096)
_BUFFER_BYTES = 8 << 20
_DIRECT = getattr(os, "O_DIRECT", 0)  # Linux only
# conda-forge's Python has no os.RWF_NOWAIT, because it is built against an old C library. So call the installed one.
_preadv2 = getattr(ctypes.CDLL(None, use_errno=True), "preadv2", None)
_RWF_NOWAIT = 8
_local = threading.local()


def aligned_bytes(size: int) -> Bytes:
    memory = np.empty(size + _PAGE, np.uint8)
    return memory[-memory.ctypes.data % _PAGE :][:size]


def read_uncached(path: str, file: int, into: Bytes, offset: int) -> bool:
    """Fill `into` if the range is not cached and the file system has direct reads. Return whether that was done."""
    if not _DIRECT or len(into) < SMALLEST_BYTES or _is_cached(file, offset + len(into) // 2):
        return False
    try:
        with opened(path, os.O_RDONLY | _DIRECT) as direct:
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


def _is_cached(file: int, offset: int) -> bool:
    """If the system cannot tell, the byte counts as cached, so that it is read as usual."""
    if _preadv2 is None:
        return True
    byte = ctypes.c_char()
    iovec = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)  # or asking would start read-ahead
    try:
        return _preadv2(file, iovec, 1, ctypes.c_int64(offset), _RWF_NOWAIT) >= 0 or ctypes.get_errno() != errno.EAGAIN
    finally:
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_NORMAL)
