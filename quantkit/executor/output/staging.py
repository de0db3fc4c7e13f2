"""An output is staged, synced, verified and only then given names that a loader would open.

A preallocated safetensors file loads as zeros without complaint, so staged files carry another suffix, in
a hidden folder. That folder is inside the destination, which may therefore be a mount point. It outlives a run that
is stopped, and the next run continues in it.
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
from quantkit.executor.outcome import SourceReadError
from quantkit.executor.output import disk, publishing
from quantkit.executor.output.completed import CompletedRanges, altered_file
from quantkit.executor.output.destination import PARTIAL, Destination, find_stages
from quantkit.executor.output.disk import LOCK, Busy, exclusive
from quantkit.executor.output.fingerprint import Fingerprint
from quantkit.executor.output.free_space import has_free_space, space_needed
from quantkit.executor.output.journal import Journal, UnknownJournal
from quantkit.executor.tasks import Job


class Stage:
    completed: CompletedRanges

    def __init__(
        self, folder: Path, check: Callable[[], Destination], files: Sequence[OutputFile], fingerprint: Fingerprint
    ) -> None:
        self.warnings: list[str] = []
        self.folder, self._check, self._files, self._fingerprint = folder, check, files, fingerprint
        self._filled = [file for file in files if isinstance(file.head, bytes) and file.size > len(file.head)]
        self._journal = Journal(folder / "journal")
        self._paths: dict[str, Path] = {}
        self._header: Json = {}
        self._settled = False

    def locate(self, name: str) -> Path:
        return self._paths[name]

    @property
    def saved_bytes(self) -> int:
        return self.completed.saved_bytes if hasattr(self, "completed") and not self._settled else 0

    def open(self, jobs: Sequence[Job]) -> None:
        """Take up the earlier work, or else start afresh."""
        records = self._earlier_records()
        try:
            if not records:
                self._journal.remove()
                publishing.clear(self.folder)
                # With new names, no link that a killed --check left behind can lead to unfinished files.
                self._header = {"fingerprint": self._fingerprint.record, "token": secrets.token_hex(4)}
                self._name_files()
                self._header["files"] = {file.name: self._create(file) for file in self._filled}
            self.completed = CompletedRanges(self._journal, self._header, records, jobs, self._paths)
            for file in self._files:
                if file.name not in self._header["files"]:  # small, so written again and not checked
                    self._create(file)
        except BaseException:
            if not records:
                self.discard()
            raise

    def check_intact(self) -> None:
        """Refuse if something else has changed the source or the staged files."""
        self._fingerprint.check_inputs()
        if damage := self._damage(self._journal.read()[1:]):
            self.discard()
            raise OutputError(f"{damage} since the conversion began, so nothing was published. Convert again.")

    def publish(self) -> None:
        self.check_intact()
        try:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(self._seal, self._files))
        except QuantkitError:
            self.discard()
            raise
        publishing.publish(self.folder, self._paths, self._check().outdated)
        self._settled = True
        try:
            publishing.finish(self.folder)
        except OSError as error:
            self.warnings.append(f"The output is whole, but {self.folder} is left over ({error.strerror}). Delete it.")

    def discard(self) -> None:
        if not self._settled and not publishing.is_unsettled(self.folder):
            self._settled = True
            with suppress(OSError):  # what a failing disk keeps is checked or cleared by the next run
                self._journal.remove()
                publishing.clear(self.folder)

    def _earlier_records(self) -> list[Json]:
        try:
            records = self._journal.read()
        except UnknownJournal as error:
            self.warnings.append(_started_over(self.folder, f"its journal {error}"))
            return []
        if len(records) < 2:
            return []
        self._header = records.pop(0)
        if way := self._fingerprint.way_back(self._header["fingerprint"]):  # a branch moves without anyone's asking
            raise OutputError(
                f"{self.folder} holds unfinished work from another commit of the source, or from another way of "
                f"fetching it. To continue it, {way}. To start over, delete that folder."
            )
        if not (reason := self._fingerprint.difference(self._header["fingerprint"])):
            self._name_files()
            reason = self._damage(records) or self._replaced(records)
        if reason:
            self.warnings.append(_started_over(self.folder, reason))
        return [] if reason else records

    def _name_files(self) -> None:
        for index, file in enumerate(self._files):
            self._paths[file.name] = self.folder / f"{index}-{self._header['token']}{PARTIAL}"

    def _create(self, file: OutputFile) -> int:
        """Write its head and reserve its full size. Returns its inode."""
        path = self.locate(file.name)
        path.unlink(missing_ok=True)
        if isinstance(file.head, Path):
            shutil.copyfile(file.head, path)
        else:
            disk.create(path, file.head, file.size)
        return path.stat().st_ino

    def _damage(self, records: Sequence[Json]) -> str | None:
        for file in self._filled:
            assert isinstance(file.head, bytes)
            if not (path := self.locate(file.name)).is_file():
                return f"{path} has gone missing"
            if (size := path.lstat().st_size) != file.size:
                return f"{path} went from {file.size:,} to {size:,} bytes"
            with path.open("rb") as handle:
                if handle.read(len(file.head)) != file.head:
                    return f"{path} was altered"
        altered = altered_file(records, self._paths)
        return f"{altered} was altered" if altered else None

    def _replaced(self, records: Sequence[Json]) -> str | None:
        """Reason enough to start over, but not to refuse: FAT and FUSE may number a file anew at any time."""
        known = {*self._header["files"].items(), *(pair for each in records for pair in each.get("inodes", {}).items())}
        names = [name for name in self._header["files"] if (name, self.locate(name).lstat().st_ino) not in known]
        return f"{self.locate(names[0])} was replaced" if names else None

    def _seal(self, file: OutputFile) -> None:
        disk.sync(self.locate(file.name))
        if file.verify:
            file.verify(self.locate(file.name))


def _started_over(stage: Path, reason: str) -> str:
    return f"Started over without the unfinished work in {stage}: {reason}."


def recover(dst: Path) -> list[str]:
    """Settle what a run that was killed as it published left at `dst`. Returns warnings."""
    warnings = []
    for stage in find_stages(dst):
        try:
            if publishing.is_unsettled(stage) or _is_bare(stage):
                with exclusive(stage):
                    warnings += publishing.settle(stage)
        except Busy:  # a live run settles its own
            continue
        except OSError as error:
            raise OutputError(f"{_cannot_write(stage.parent, error)} {_what_remains(stage, 0)}".strip()) from None
    return warnings


def _is_bare(stage: Path) -> bool:
    try:
        return set(os.listdir(stage)) <= {LOCK}
    except (FileNotFoundError, PermissionError):  # just removed by its run, or another user's
        return False


@contextmanager
def staged(
    check: Callable[[], Destination], files: Sequence[OutputFile], jobs: Sequence[Job], fingerprint: Fingerprint
) -> Iterator[Stage]:
    """A stage with its files created. It is kept only if the run is cut short with work that another can use.

    `check` is called again under the lock, since another run may have published in the meantime.
    """
    destination, size = check(), sum(file.size for file in files)
    stage = Stage(destination.stage, check, files, fingerprint)
    created = [place for place in destination.stage.parents if not place.exists()]
    try:
        with exclusive(destination.stage):
            stage.warnings += publishing.settle(destination.stage)
            if not has_free_space(check(), size):
                raise OutputError(space_needed(destination, size))
            stage.open(jobs)
            try:
                yield stage
            except BaseException as error:
                if not _worth_keeping(stage.completed, error):
                    stage.discard()
                raise
            stage.discard()
    except OSError as error:
        message = _cannot_write(destination.folder, error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += f" {space_needed(destination, size)}"
        raise OutputError(f"{message} {_what_remains(destination.stage, stage.saved_bytes)}".strip()) from None
    except BaseException as error:
        if stage.saved_bytes:
            _tell(error, _what_remains(destination.stage, stage.saved_bytes))
        raise
    finally:
        for place in created:
            with suppress(OSError):  # not empty if it holds the output or the stage
                place.rmdir()


def _worth_keeping(completed: CompletedRanges, error: BaseException) -> bool:
    if isinstance(error, DeviceError) and completed.device is None:  # the same command would be refused again
        return completed.resumed_bytes > 0
    return completed.saved_bytes > 0 and (isinstance(error, SourceReadError) or not isinstance(error, CheckpointError))


def _cannot_write(folder: Path, error: OSError) -> str:
    return f"Cannot write {folder}: {error.strerror} ({error.filename or folder})."


def _what_remains(stage: Path, saved_bytes: int) -> str:
    if publishing.is_unsettled(stage):
        return f"Do not delete {stage}: it may hold files of the old output, which the same command puts back."
    if saved_bytes:
        return (
            f"The same command continues from the {format_size(saved_bytes)} finished so far. "
            f"To give that work up, delete {stage}."
        )
    return ""


def _tell(error: BaseException, advice: str) -> None:
    if isinstance(error, QuantkitError):
        error.args = (f"{error} {advice}",)
    elif isinstance(error, KeyboardInterrupt):  # which has no message that anyone prints
        logging.getLogger("quantkit").warning("Interrupted. %s", advice)
    else:
        error.add_note(advice)
