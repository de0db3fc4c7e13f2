"""Opening a file of a source, and the refusals that the readers of all such files share."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from quantkit.core import limits
from quantkit.core.errors import CheckpointError
from quantkit.core.findings import Finding, refusal
from quantkit.io import remote

FETCH_AGAIN = "Fetch the file again."
_LFS_POINTER = b"version https://git-lfs"


def refuse(code: str, subject: object, fault: str, remedy: str = FETCH_AGAIN) -> CheckpointError:
    """The error for one finding, where `fault` goes on from the subject: "is missing"."""
    return refusal(Finding(code, str(subject), f"{subject} {fault}.", remedy))


def damaged(path: object, kind: str, fault: str) -> CheckpointError:
    return refuse("damaged-file", path, f"is not a sound {kind}: {fault}")


def truncated(path: object, missing_bytes: int, exact: bool = True) -> CheckpointError:
    amount = f"{'' if exact else 'at least '}{missing_bytes:,}"
    return refuse("truncated-file", path, f"is truncated: {amount} bytes are missing")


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
