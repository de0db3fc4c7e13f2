"""The system calls that only Linux or only macOS has, each with what the other does in its place."""

import ctypes
import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

MAX_TRANSFER_BYTES = 1 << 30
"""The most to read or write in one call. macOS refuses 2 GiB, where Linux does a part."""
UNSUPPORTED = errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY
"""The errors with which a file system says that it lacks a call."""

# conda-forge's Python has no os.RWF_NOWAIT, because it is built against an old C library. So call the installed one.
_preadv2 = getattr(ctypes.CDLL(None, use_errno=True), "preadv2", None)
_RWF_NOWAIT = 8


def sync_file(descriptor: int) -> None:
    """Make a file or a folder outlast a power cut. On macOS, fsync leaves the data in the drive's own cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in UNSUPPORTED:  # network file systems have only fsync
                raise
    os.fsync(descriptor)


def preallocate(descriptor: int, size: int) -> None:
    """Set a file's size. Where the system can, allocate its blocks too, so that a full disk is found at once."""
    os.ftruncate(descriptor, size)
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise


def release_pages(descriptor: int, offset: int = 0, length: int = 0) -> None:
    """Drop clean pages from the page cache, and start writing dirty ones. A length of 0 means the rest of the file."""
    _advise(descriptor, offset, length, "DONTNEED")


def read_ahead(descriptor: int, offset: int, length: int) -> None:
    for done in range(0, length, 1 << 20):  # Linux cuts each request down to the disk's read-ahead window
        _advise(descriptor, offset + done, 1 << 20, "WILLNEED")


def _advise(descriptor: int, offset: int, length: int, advice: str) -> None:
    """Advice affects only speed."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, getattr(os, f"POSIX_FADV_{advice}"))


def direct_flag() -> int:
    """Return the flag that opens a file for reads past the page cache, or 0 if there is none."""
    return getattr(os, "O_DIRECT", 0)


def is_cached(descriptor: int, offset: int) -> bool:
    """If the system cannot tell, the byte counts as cached, so that it is read as usual."""
    if _preadv2 is None:
        return True
    byte = ctypes.c_char()
    iovec = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    _advise(descriptor, 0, 0, "RANDOM")  # or asking would start read-ahead
    is_read = _preadv2(descriptor, iovec, 1, ctypes.c_int64(offset), _RWF_NOWAIT) >= 0
    would_wait = not is_read and ctypes.get_errno() == errno.EAGAIN
    _advise(descriptor, 0, 0, "NORMAL")
    return not would_wait


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    """Return the machine's memory, or the container's limit if that is lower."""
    total, limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(total, int(text)) if text.isdecimal() else total
