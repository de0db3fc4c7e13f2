"""An output is staged, synced, verified and only then given names that a loader would open.

A preallocated safetensors file loads as zeros without complaint, so staged files carry another suffix, in
a hidden folder. That folder is inside the destination, which may therefore be a mount point.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from quantkit.engine.destination import Destination, free_bytes, lack_of_space
from quantkit.engine.files import opened
from quantkit.errors import OutputError
from quantkit.layout import OutputFile

_LOCK = "lock"


class Stage:
    def __init__(self, destination: Destination, files: Sequence[OutputFile]) -> None:
        self._folder, self._stage, self._outdated, _ = destination
        self._files = files
        self._paths = {file.name: self._stage / f"{index}.partial" for index, file in enumerate(files)}

    def locate(self, name: str) -> Path:
        return self._paths[name]

    def create(self) -> None:
        """Write each file's head, and reserve its full size."""
        for file in self._files:
            path = self.locate(file.name)
            if isinstance(file.head, Path):
                shutil.copyfile(file.head, path)
                continue
            with path.open("wb") as handle:
                handle.write(file.head)
                handle.truncate(file.size)
                if file.size > len(file.head):
                    _reserve(handle.fileno(), file.size)

    def publish(self) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._seal, self._files))
        # Old files step aside config first, and new ones arrive config last: no mix of the two is loadable.
        old = [(self._folder / name, self._stage / f"{index}.old") for index, name in enumerate(self._outdated)]
        new = [(path, self._folder / name) for name, path in self._paths.items()]
        _rename_all([*old, *new])
        for folder in {self._folder.parent, *(target.parent for _, target in new)}:
            with suppress(PermissionError):  # the destination's parent need not be ours to open
                _sync(folder)

    def _seal(self, file: OutputFile) -> None:
        _sync(self.locate(file.name))
        if file.verify:
            file.verify(self.locate(file.name))


@contextmanager
def staged(check: Callable[[], Destination], files: Sequence[OutputFile]) -> Iterator[Stage]:
    """A stage with its files created. Unless it is published, the destination is left as it was.

    `check` is called again under the lock, since another run may have published in the meantime.
    """
    folder, stage_folder, *_ = check()
    size = sum(file.size for file in files)
    created = [place for place in (folder, *folder.parents) if not place.exists()]
    try:
        with _exclusive(stage_folder):
            if free_bytes(folder) < size:
                raise OutputError(lack_of_space(folder, size))
            stage = Stage(check(), files)
            stage.create()
            yield stage
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OutputError(lack_of_space(folder, size)) from None
        raise OutputError(f"Cannot write {folder}: {error.strerror} ({error.filename or folder}).") from None
    finally:
        for place in created:
            with suppress(OSError):  # not empty once published
                place.rmdir()


@contextmanager
def _exclusive(stage: Path) -> Iterator[None]:
    """Hold the stage folder alone, cleared of what a killed run left, and remove it afterwards."""
    stage.mkdir(parents=True, exist_ok=True)
    try:
        with (stage / _LOCK).open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OutputError(f"Another conversion is writing {stage.parent}. Wait for it to end.") from None
            try:
                _clear(stage)
                yield
            finally:
                _clear(stage)
                (stage / _LOCK).unlink()
    finally:
        with suppress(OSError):  # not empty if it is another run's
            stage.rmdir()


def _clear(stage: Path) -> None:
    for path in stage.iterdir():
        if path.name != _LOCK:
            path.unlink()


def _reserve(descriptor: int, size: int) -> None:
    """Claim the blocks now, so that a full disk shows before the work and not after it."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise


def _rename_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """All of the moves, or none."""
    done = []
    try:
        for origin, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            origin.rename(target)
            done.append((origin, target))
    except BaseException:
        for origin, target in reversed(done):
            target.rename(origin)
        raise


def _sync(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)
