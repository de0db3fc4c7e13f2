"""File primitives: complete writes, preallocation, fsync, and the lock on a staging folder."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantkit.core.errors import CheckpointError, OutputError
from quantkit.io import system

LOCK = "lock"
_LOCK_TRIES = 20


class SourceReadError(CheckpointError):
    """An I/O error while reading the source. Unlike corrupt content it may be transient, so finished work is kept."""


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
        if not (count := os.pwrite(descriptor, rest[: system.MAX_TRANSFER_BYTES], offset)):
            raise OSError(errno.EIO, "the disk accepts no more bytes")
        rest, offset = rest[count:], offset + count


def create(path: Path, head: bytes = b"", size: int = 0) -> None:
    """Create a file that starts with `head`, and preallocate it to `size` bytes."""
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        write_at(descriptor, head, 0)
        if size > len(head):
            system.preallocate(descriptor, size)


def write_whole(path: Path, content: bytes) -> None:
    """Create or replace a small file durably. A kill or a power cut leaves either the old content or the new."""
    unfinished = path.with_name(f".{path.name}.quantkit-new")
    unfinished.unlink(missing_ok=True)
    create(unfinished, content)
    sync(unfinished)
    unfinished.replace(path)
    sync_folder(path.parent)


def sync(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        system.sync_file(descriptor)
        system.release_pages(descriptor)  # they are clean now, and need not push other files out of the cache


def sync_folder(path: Path) -> None:
    """Fsync a folder's entries. Some network and FUSE filesystems lack this call, and commit each entry at once."""
    try:
        sync(path)
    except OSError as error:
        if error.errno not in system.UNSUPPORTED:
            raise


class Busy(OutputError):
    """Another run holds the lock."""


@contextmanager
def exclusive(stage: Path) -> Iterator[None]:
    """Create the staging folder and lock it exclusively. On exit, remove the folder if it is empty."""
    try:
        with _acquire(stage):
            try:
                yield
            finally:
                with suppress(OSError):  # the next run reuses a lock file that is left behind
                    (stage / LOCK).unlink()
    finally:
        with suppress(OSError):
            stage.rmdir()


def _acquire(stage: Path) -> ExitStack:
    """Lock the lock file. Retry if a finishing run unlinks it, since a lock on an unlinked file excludes nobody."""
    for _ in range(_LOCK_TRIES):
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
