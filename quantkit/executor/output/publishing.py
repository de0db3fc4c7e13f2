"""Replace an old output with a staged one by renames, and recover if the renames were interrupted.

The old files are moved aside, starting with the one that makes them loadable. The new files are moved in, ending with
the one that makes them loadable. Until then, a list of moves that is synced beforehand allows a full rollback.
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
"""The folder in the stage that keeps the old output. It is deleted only after a successful publish."""
_MOVES = "moves"

_Move = tuple[Path, Path]


def has_pending_publish(stage: Path) -> bool:
    return os.path.lexists(stage / _MOVES) or os.path.lexists(stage / OLD)


def publish(stage: Path, new: Mapping[str, Path], outdated: Sequence[str]) -> None:
    """Move the `outdated` files aside and the `new` ones in, or roll back on an error. Call `finish` afterwards."""
    folder = stage.parent
    subfolders = {str(parent) for name in new for parent in Path(name).parents if not (folder / parent).exists()}
    moves = {
        "old": list(outdated),
        "new": [[name, path.name, _size_and_mtime(path)] for name, path in new.items()],
        "folders": sorted(subfolders, reverse=True),
    }
    moves_out, moves_in = _moves_aside(stage, moves), [(path, folder / name) for name, path in new.items()]
    try:
        Journal(stage / _MOVES).append(moves)
        _rename(folder, moves_out[:1], moves_out[1:], moves_in[:-1], moves_in[-1:])
        for parent in folder.parents:  # this run, or a killed one, may have created these folders
            with suppress(PermissionError):  # a parent need not be readable
                if parent.stat().st_dev == folder.stat().st_dev:
                    sync_folder(parent)
    except BaseException:
        _roll_back(stage, moves)
        raise


def finish(stage: Path) -> None:
    """Remove the old output, now that the new one is in its place."""
    if (stage / OLD).exists():
        (stage / OLD).rename(stage / "replaced")  # atomic, so a half-deleted old output is never restored
        sync_folder(stage)
    clear(stage)
    Journal(stage / _MOVES).remove()


def clear(stage: Path) -> None:
    """Delete everything in the stage but the lock, and the files that `resolve_pending` needs."""
    for path in stage.iterdir():
        if path.name not in (LOCK, OLD, _MOVES):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def resolve_pending(stage: Path) -> list[str]:
    """Complete a publish that reached its last rename, or else roll it back. Hold the lock. Returns warnings."""
    if not has_pending_publish(stage):
        return []
    folder = stage.parent
    try:
        records = Journal(stage / _MOVES).read()
    except UnknownJournal as error:
        raise _cannot_roll_back(stage, f"its list of moves {error}") from None
    if not records:
        if (stage / OLD).exists():
            raise _cannot_roll_back(stage, "its list of moves is lost")
        Journal(stage / _MOVES).remove()
        return []
    [moves] = records
    name, staged, _ = moves["new"][-1]
    if not os.path.lexists(stage / staged) and os.path.lexists(folder / name):  # the output may have been edited since
        sync_folder(folder)
        finish(stage)
        return [f"An earlier run was stopped just after it finished its output in {folder}. Its stage was removed."]
    _roll_back(stage, moves)
    return [f"An earlier run was stopped as it moved its output into {folder}. What was there has been put back."]


def _roll_back(stage: Path, moves: Json) -> None:
    """Undo the moves. This is safe to repeat or interrupt, and never touches a file that someone else put there."""
    folder = stage.parent
    undo_new = [
        (folder / name, stage / staged)
        for name, staged, identity in moves["new"]
        if not os.path.lexists(stage / staged) and _size_and_mtime(folder / name) == identity
    ]
    restore_old = [(aside, original) for original, aside in _moves_aside(stage, moves) if os.path.lexists(aside)]
    ours = {target for target, _ in undo_new}
    if taken := [original for _, original in restore_old if os.path.lexists(original) and original not in ours]:
        raise _cannot_roll_back(stage, f"another {taken[0]} has appeared since")
    _rename(folder, undo_new[-1:], undo_new[:-1], restore_old[1:], restore_old[:1])
    for name in moves["folders"]:
        with suppress(OSError):  # never made, or no longer empty
            (folder / name).rmdir()
    for parent, _, _ in os.walk(stage / OLD, topdown=False):
        os.rmdir(parent)
    Journal(stage / _MOVES).remove()


def _moves_aside(stage: Path, moves: Json) -> list[_Move]:
    return [(stage.parent / name, stage / OLD / f"{name}.old") for name in moves["old"]]


def _size_and_mtime(path: Path) -> list[int] | None:
    try:
        found = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [found.st_size, found.st_mtime_ns]


def _rename(folder: Path, *steps: Sequence[_Move]) -> None:
    """Run the groups of renames, with an fsync after each group so that a power cut cannot reorder them."""
    for moves in steps:
        for origin, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            origin.rename(target)
        changed = {parent for move in moves for path in move for parent in path.parents}
        for parent in sorted(changed - set(folder.parents), reverse=True):
            sync_folder(parent)


def _cannot_roll_back(stage: Path, reason: str) -> OutputError:
    return OutputError(
        f"An earlier run was stopped as it moved its output into {stage.parent}, and that cannot be undone: {reason}. "
        f"Any files it had replaced are in {stage / OLD}, with .old added. Take what you need, then delete {stage}."
    )
