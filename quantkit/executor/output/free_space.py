"""Check that the destination's disk has enough free space for the output."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from quantkit.core.sizes import format_size
from quantkit.executor.output.destination import PARTIAL, Destination, nearest_existing


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def has_free_space(destination: Destination, size: int) -> bool:
    return free_bytes(destination.folder) + _staged_bytes(destination.stage) >= size


def space_needed(destination: Destination, size: int) -> str:
    free, staged_bytes = free_bytes(destination.folder), _staged_bytes(destination.stage)
    staged = f", of which {destination.stage} already holds {staged_bytes:,}" if staged_bytes else ""
    return (
        f"{destination.folder} needs {format_size(size)} ({size:,} bytes{staged}), and its disk has "
        f"{format_size(free)} free ({free:,} bytes). Free some space, or name a folder on another disk."
    )


def _staged_bytes(stage: Path) -> int:
    """Return the disk space of an unfinished run's files, including Ray attempts. The next run reuses or frees it."""
    staged_bytes = 0
    for folder, _, names in os.walk(stage):
        for name in (name for name in names if name.endswith(PARTIAL)):
            with suppress(FileNotFoundError):  # a dry run holds no lock
                staged_bytes += min((found := Path(folder, name).lstat()).st_size, found.st_blocks * 512)
    return staged_bytes
