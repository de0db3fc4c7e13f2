"""Writes that are whole, and the syncs that make them last."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantkit.core.errors import OutputError


@contextmanager
def opened(path: str | os.PathLike[str], flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    except OSError as error:
        error.filename = error.filename or os.fspath(path)
        raise
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        if not (count := os.pwrite(descriptor, rest, offset)):
            raise OSError(errno.EIO, "the disk accepts no more bytes")
        rest, offset = rest[count:], offset + count


def create(path: Path, head: bytes = b"", size: int = 0) -> None:
    """A new file that starts with `head`, and has room up to `size`."""
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        write_at(descriptor, head, 0)
        if size > len(head):
            _reserve(descriptor, size)


def _reserve(descriptor: int, size: int) -> None:
    """Claim the blocks now, so that a full disk shows before the work and not after it."""
    os.ftruncate(descriptor, size)
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise


def sync(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def sync_folder(path: Path) -> None:
    """Make its entries last. Some network and FUSE filesystems have no such call, and commit each as it is made."""
    try:
        sync(path)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise


LOCK = "lock"
_TRIES = 20


class Busy(OutputError):
    """Another run holds the lock."""


@contextmanager
def exclusive(stage: Path) -> Iterator[None]:
    """Make the folder and hold it alone. Afterwards it is removed if it is empty."""
    try:
        with _acquire(stage):
            try:
                yield
            finally:
                with suppress(OSError):  # one that stays behind is taken over by the next run
                    (stage / LOCK).unlink()
    finally:
        with suppress(OSError):
            stage.rmdir()


def _acquire(stage: Path) -> ExitStack:
    """A run that ends removes the file and the folder. A lock on a file that has lost its name excludes nobody."""
    for _ in range(_TRIES):
        with ExitStack() as held, suppress(FileNotFoundError):
            stage.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(opened(stage / LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy(f"Another conversion is writing {stage.parent}. Wait for it to end.") from None
            if os.path.samestat(os.fstat(file), os.stat(stage / LOCK)):
                return held.pop_all()
    raise OutputError(f"Cannot create {stage}, or it is removed as soon as it is made. Name another destination.")
