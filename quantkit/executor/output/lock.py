"""One run at a time in a stage folder. The kernel drops the lock with its process, so none is ever stale."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantkit.core.errors import OutputError
from quantkit.executor.output.disk import opened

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
