"""Opening a file of a source, and the refusals that the readers of all such files share."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from quantkit.core import limits
from quantkit.core.errors import refuse
from quantkit.io import remote

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def opened(path: Path) -> Iterator[tuple[BufferedReader, int]]:
    """A regular file, here or on the hub, and its size. A pipe or device is never opened: that alone can block."""
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            raise refuse("missing-file", path, "is not a regular file", "Put the real file in its place.")
        on_hub = remote.find(path)
        with on_hub.open() if on_hub else path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise refuse("lfs-pointer", path, "is a Git LFS pointer, not the file itself", "Run `git lfs pull`.")
            file.seek(0)
            yield file, on_hub.size if on_hub else status.st_size
    except OSError as error:
        raise refuse("missing-file", path, f"cannot be read: {error.strerror}", "Restore it or fetch it.") from None


def size_of(path: Path) -> int:
    return on_hub.size if (on_hub := remote.find(path)) else path.stat().st_size


def read_whole(file: Path | bytes) -> bytes:
    """The content of a config or side file."""
    if isinstance(file, bytes):
        return file
    with opened(file) as (stream, size):
        limits.TEXT_BYTES.check(size, file)
        return stream.read(size)
