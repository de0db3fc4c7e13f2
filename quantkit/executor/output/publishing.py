"""The renames that put a whole output in the place of an old one, and what to do if they were cut short.

Old files step aside, the one that makes them loadable first. New files arrive, the one that makes them loadable last.
Until that last rename everything can be undone, from a list of the moves that is synced before the first.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from quantkit.core.checkpoint import Json
from quantkit.core.errors import OutputError
from quantkit.executor.output.disk import LOCK, sync_folder
from quantkit.executor.output.journal import Journal, UnknownJournal

OLD = "old"
"""The folder in the stage where an old output waits. Only a finished publication removes it."""
_MOVES = "moves"

_Move = tuple[Path, Path]


def is_unsettled(stage: Path) -> bool:
    return os.path.lexists(stage / _MOVES) or os.path.lexists(stage / OLD)


def publish(stage: Path, new: Mapping[str, Path], outdated: Sequence[str]) -> None:
    """All of the moves, or none. Call `finish` afterwards."""
    folder = stage.parent
    subfolders = {str(parent) for name in new for parent in Path(name).parents if not (folder / parent).exists()}
    moves = {
        "old": list(outdated),
        "new": [[name, path.name, _identity(path)] for name, path in new.items()],
        "folders": sorted(subfolders, reverse=True),
    }
    leaving, arriving = _leaving(stage, moves), [(path, folder / name) for name, path in new.items()]
    try:
        Journal(stage / _MOVES).append(moves)
        _rename(folder, leaving[:1], leaving[1:], arriving[:-1], arriving[-1:])
        for parent in folder.parents:  # this run or a killed one may have made them
            with suppress(PermissionError):  # they need not be ours to open
                if parent.stat().st_dev == folder.stat().st_dev:
                    sync_folder(parent)
    except BaseException:
        _undo(stage, moves)
        raise


def finish(stage: Path) -> None:
    """Remove the old output, now that the new one is in its place."""
    if (stage / OLD).exists():
        (stage / OLD).rename(stage / "replaced")  # at one stroke, so that a part of it is never put back
        sync_folder(stage)
    clear(stage)
    Journal(stage / _MOVES).remove()


def clear(stage: Path) -> None:
    """Empty the stage of all but its lock and what `settle` needs."""
    for path in stage.iterdir():
        if path.name not in (LOCK, OLD, _MOVES):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def settle(stage: Path) -> list[str]:
    """Finish a publication that got to its last rename, or else undo it. Needs the lock, and returns warnings."""
    if not is_unsettled(stage):
        return []
    folder = stage.parent
    try:
        records = Journal(stage / _MOVES).read()
    except UnknownJournal as error:
        raise _by_hand(stage, f"its list of moves {error}") from None
    if not records:
        if (stage / OLD).exists():
            raise _by_hand(stage, "its list of moves is lost")
        Journal(stage / _MOVES).remove()
        return []
    [moves] = records
    name, staged, _ = moves["new"][-1]
    if not os.path.lexists(stage / staged) and os.path.lexists(folder / name):  # the output may have been edited since
        sync_folder(folder)
        finish(stage)
        return [f"An earlier run was stopped just after it published its output in {folder}. Its stage was removed."]
    _undo(stage, moves)
    return [f"An earlier run was stopped while it published in {folder}. What was there before has been put back."]


def _undo(stage: Path, moves: Json) -> None:
    """Safe to repeat, and to stop at any point. It never moves or replaces a file that someone else put there."""
    folder = stage.parent
    arrived = [(target, staged) for staged, target in _arrived(stage, moves)]
    left = [(aside, home) for home, aside in _leaving(stage, moves) if os.path.lexists(aside)]
    ours = {target for target, _ in arrived}
    if taken := [home for _, home in left if os.path.lexists(home) and home not in ours]:
        raise _by_hand(stage, f"another {taken[0]} has appeared since")
    _rename(folder, arrived[-1:], arrived[:-1], left[1:], left[:1])
    for name in moves["folders"]:
        with suppress(OSError):  # never made, or no longer empty
            (folder / name).rmdir()
    for parent, _, _ in os.walk(stage / OLD, topdown=False):
        os.rmdir(parent)
    Journal(stage / _MOVES).remove()


def _leaving(stage: Path, moves: Json) -> list[_Move]:
    return [(stage.parent / name, stage / OLD / f"{name}.old") for name in moves["old"]]


def _arrived(stage: Path, moves: Json) -> list[_Move]:
    return [
        (stage / staged, stage.parent / name)
        for name, staged, identity in moves["new"]
        if not os.path.lexists(stage / staged) and _identity(stage.parent / name) == identity
    ]


def _identity(path: Path) -> list[int] | None:
    try:
        found = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [found.st_size, found.st_mtime_ns]


def _rename(folder: Path, *steps: Sequence[_Move]) -> None:
    """Each step is on disk before the next begins, so a power cut cannot reorder them."""
    for moves in steps:
        for origin, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            origin.rename(target)
        changed = {parent for move in moves for path in move for parent in path.parents}
        for parent in sorted(changed - set(folder.parents), reverse=True):
            sync_folder(parent)


def _by_hand(stage: Path, obstacle: str) -> OutputError:
    return OutputError(
        f"An earlier run was stopped while it published in {stage.parent}, and that cannot be undone: {obstacle}. "
        f"Any files it had replaced are in {stage / OLD}, with .old added. Take what you need, then delete {stage}."
    )
