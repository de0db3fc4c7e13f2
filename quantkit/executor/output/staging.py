"""Stage an output: its files are written, synced and verified before they get names that a loader would open.

A preallocated safetensors file loads as zeros without an error, so staged files have another suffix and sit in a hidden
folder, the stage. The stage is inside the destination, which may therefore be a mount point. It survives an interrupted
run, and the next run resumes from it.
"""

import errno
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError, DeviceError, OutputError, QuantkitError
from quantkit.core.layout import OutputFile
from quantkit.core.sizes import format_size
from quantkit.executor.output import disk, publishing
from quantkit.executor.output.completed import CompletedRanges, find_altered_file
from quantkit.executor.output.destination import PARTIAL, Destination, find_stages, free_space_message, has_free_space
from quantkit.executor.output.disk import LOCK, Busy, SourceReadError, exclusive
from quantkit.executor.output.fingerprint import Fingerprint
from quantkit.executor.output.journal import Journal, UnknownJournal
from quantkit.executor.tasks import Job


class Stage:
    completed: CompletedRanges

    def __init__(
        self, folder: Path, check: Callable[[], Destination], files: Sequence[OutputFile], fingerprint: Fingerprint
    ) -> None:
        self.warnings: list[str] = []
        self.folder, self._check, self._files, self._fingerprint = folder, check, files, fingerprint
        self._preallocated = [file for file in files if isinstance(file.head, bytes) and file.size > len(file.head)]
        self._journal = Journal(folder / "journal")
        self._paths: dict[str, Path] = {}
        self._header: Json = {}
        self._closed = False

    def locate(self, name: str) -> Path:
        return self._paths[name]

    @property
    def saved_bytes(self) -> int:
        return self.completed.saved_bytes if hasattr(self, "completed") and not self._closed else 0

    def open(self, jobs: Sequence[Job]) -> None:
        """Resume the earlier run's work if it is usable, or else create the staged files."""
        records = self._earlier_records()
        try:
            if not records:
                self._journal.remove()
                publishing.clear(self.folder)
                # The token gives new names, so symlinks left by a killed --check cannot point at unfinished files.
                self._header = {"fingerprint": self._fingerprint.record, "token": secrets.token_hex(4)}
                self._name_files()
                self._header["files"] = {file.name: self._create(file) for file in self._preallocated}
            self.completed = CompletedRanges(self._journal, self._header, records, jobs, self._paths)
            for file in self._files:
                if file.name not in self._header["files"]:  # small files are rewritten rather than checked
                    self._create(file)
        except BaseException:
            if not records:
                self.discard()
            raise

    def check_intact(self) -> None:
        """Refuse if something else has changed the source or the staged files."""
        self._fingerprint.check_inputs()
        if damage := self._find_damage(self._journal.read()[1:]):
            self.discard()
            raise OutputError(f"{damage} since the conversion began, so no output was written. Convert again.")

    def publish(self) -> None:
        self.check_intact()
        try:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(self._sync_and_verify, self._files))
        except QuantkitError:
            self.discard()
            raise
        publishing.publish(self.folder, self._paths, self._check().outdated)
        self._closed = True
        try:
            publishing.finish(self.folder)
        except OSError as error:
            self.warnings.append(f"The output is complete, but {self.folder} remains ({error.strerror}). Delete it.")

    def discard(self) -> None:
        if not self._closed and not publishing.has_pending_publish(self.folder):
            self._closed = True
            with suppress(OSError):  # the next run checks or clears whatever a failing disk leaves
                self._journal.remove()
                publishing.clear(self.folder)

    def _earlier_records(self) -> list[Json]:
        try:
            records = self._journal.read()
        except UnknownJournal as error:
            return self._start_over(f"its journal {error}")
        if len(records) < 2:
            return []
        self._header = records.pop(0)
        if hint := self._fingerprint.resume_hint(self._header["fingerprint"]):  # a hub branch can move unnoticed
            raise OutputError(
                f"{self.folder} holds unfinished work from another commit of the source, or from another way of "
                f"fetching it. To continue it, {hint}. To start over, delete that folder."
            )
        if not (reason := self._fingerprint.difference(self._header["fingerprint"])):
            self._name_files()
            reason = self._find_damage(records) or self._find_replaced(records)
        return self._start_over(reason) if reason else records

    def _start_over(self, reason: str) -> list[Json]:
        self.warnings.append(f"Started over without the unfinished work in {self.folder}: {reason}.")
        return []

    def _name_files(self) -> None:
        for index, file in enumerate(self._files):
            self._paths[file.name] = self.folder / f"{index}-{self._header['token']}{PARTIAL}"

    def _create(self, file: OutputFile) -> int:
        """Write the file's head, preallocate its full size, and return its inode."""
        path = self.locate(file.name)
        path.unlink(missing_ok=True)
        if isinstance(file.head, Path):
            shutil.copyfile(file.head, path)
        else:
            disk.create(path, file.head, file.size)
        return path.stat().st_ino

    def _find_damage(self, records: Sequence[Json]) -> str | None:
        for file in self._preallocated:
            assert isinstance(file.head, bytes)
            if not (path := self.locate(file.name)).is_file():
                return f"{path} has gone missing"
            if (size := path.lstat().st_size) != file.size:
                return f"{path} went from {file.size:,} to {size:,} bytes"
            with path.open("rb") as handle:
                if handle.read(len(file.head)) != file.head:
                    return f"{path} was altered"
        altered = find_altered_file(records, self._paths)
        return f"{altered} was altered" if altered else None

    def _find_replaced(self, records: Sequence[Json]) -> str | None:
        """Name a file whose inode changed. This forces a restart but no refusal: FAT and FUSE may renumber files."""
        known = {*self._header["files"].items(), *(pair for each in records for pair in each.get("inodes", {}).items())}
        names = [name for name in self._header["files"] if (name, self.locate(name).lstat().st_ino) not in known]
        return f"{self.locate(names[0])} was replaced" if names else None

    def _sync_and_verify(self, file: OutputFile) -> None:
        disk.sync(self.locate(file.name))
        if file.verify:
            file.verify(self.locate(file.name))


def recover(dst: Path) -> list[str]:
    """Complete or roll back any publish at `dst` that a killed run left unfinished. Returns warnings."""
    warnings = []
    for stage in find_stages(dst):
        try:
            if publishing.has_pending_publish(stage) or _is_empty(stage):
                with exclusive(stage):
                    warnings += publishing.resolve_pending(stage)
        except Busy:  # a live run is publishing there
            continue
        except OSError as error:
            raise OutputError(f"{_cannot_write(stage.parent, error)} {_resume_advice(stage, 0)}".strip()) from None
    return warnings


def _is_empty(stage: Path) -> bool:
    try:
        return set(os.listdir(stage)) <= {LOCK}
    except (FileNotFoundError, PermissionError):  # just removed by its run, or owned by another user
        return False


@contextmanager
def staged(
    check: Callable[[], Destination], files: Sequence[OutputFile], jobs: Sequence[Job], fingerprint: Fingerprint
) -> Iterator[Stage]:
    """Yield a locked stage with its files created. It is kept only if the run fails with work that can be resumed.

    `check` is called again under the lock, since another run may have published in the meantime.
    """
    destination, size = check(), sum(file.size for file in files)
    stage = Stage(destination.stage, check, files, fingerprint)
    created = [place for place in destination.stage.parents if not place.exists()]
    try:
        with exclusive(destination.stage):
            stage.warnings += publishing.resolve_pending(destination.stage)
            if not has_free_space(check(), size):
                raise OutputError(free_space_message(destination, size))
            stage.open(jobs)
            try:
                yield stage
            except BaseException as error:
                if not _is_resumable(stage.completed, error):
                    stage.discard()
                raise
            stage.discard()
    except OSError as error:
        message = _cannot_write(destination.folder, error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += f" {free_space_message(destination, size)}"
        raise OutputError(f"{message} {_resume_advice(destination.stage, stage.saved_bytes)}".strip()) from None
    except BaseException as error:
        if stage.saved_bytes:
            _attach_advice(error, _resume_advice(destination.stage, stage.saved_bytes))
        raise
    finally:
        for place in created:
            with suppress(OSError):  # not empty if it holds the output or the stage
                place.rmdir()


def _is_resumable(completed: CompletedRanges, error: BaseException) -> bool:
    if isinstance(error, DeviceError) and completed.device is None:  # the same command would be refused again
        return completed.resumed_bytes > 0
    return completed.saved_bytes > 0 and (isinstance(error, SourceReadError) or not isinstance(error, CheckpointError))


def _cannot_write(folder: Path, error: OSError) -> str:
    return f"Cannot write {folder}: {error.strerror} ({error.filename or folder})."


def _resume_advice(stage: Path, saved_bytes: int) -> str:
    if publishing.has_pending_publish(stage):
        return f"Do not delete {stage}: it may hold files of the old output, which the same command puts back."
    if saved_bytes:
        return (
            f"The same command continues from the {format_size(saved_bytes)} finished so far. "
            f"To discard that work, delete {stage}."
        )
    return ""


def _attach_advice(error: BaseException, advice: str) -> None:
    if isinstance(error, QuantkitError):
        error.args = (f"{error} {advice}",)
    elif isinstance(error, KeyboardInterrupt):  # its message is never printed
        logging.getLogger("quantkit").warning("Interrupted. %s", advice)
    else:
        error.add_note(advice)
