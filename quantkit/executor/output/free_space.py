"""Whether a destination's disk can take an output."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from quantkit.core.sizes import format_size
from quantkit.executor.output.destination import PARTIAL, Destination, nearest_existing


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def has_free_space(destination: Destination, size: int) -> bool:
    return free_bytes(destination.folder) + _held_bytes(destination.stage) >= size


def space_needed(destination: Destination, size: int) -> str:
    free, held_bytes = free_bytes(destination.folder), _held_bytes(destination.stage)
    held = f", of which {destination.stage} already holds {held_bytes:,}" if held_bytes else ""
    return (
        f"{destination.folder} needs {format_size(size)} ({size:,} bytes{held}), and its disk has "
        f"{format_size(free)} free ({free:,} bytes). Make room, or name a folder on another disk."
    )


def _held_bytes(stage: Path) -> int:
    """What an unfinished run has taken, with its cluster's attempts. The next continues in them or deletes them."""
    held_bytes = 0
    for folder, _, names in os.walk(stage):
        for name in (name for name in names if name.endswith(PARTIAL)):
            with suppress(FileNotFoundError):  # a dry run holds no lock
                held_bytes += min((found := Path(folder, name).lstat()).st_size, found.st_blocks * 512)
    return held_bytes
