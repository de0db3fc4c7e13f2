"""Track which rows of a plan are durably on disk, so that an interrupted run can resume.

Workers only append to a list. A background thread periodically takes the list, fsyncs the files that it covers, and
then writes it to the journal. The journal records rows, not tasks, so the next run may use any band height.
"""

import os
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from quantkit.core.checkpoint import Json
from quantkit.core.dtypes import DTYPES
from quantkit.executor.output.disk import opened, sync, sync_folder
from quantkit.executor.output.journal import Journal
from quantkit.executor.prefetch import files_to_verify
from quantkit.executor.tasks import Job, Task, largest_part
from quantkit.executor.worker_pool import WorkerPool
from quantkit.io.remote.receipts import ReceiptJournal

# The interval between fsyncs is a fraction of the elapsed time, so short runs are journaled and long ones sync rarely.
_PAUSE_FRACTION = 0.25
_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 5.0
_SAMPLE_BYTES = 256


class Rows(NamedTuple):
    """A range of finished rows with its error sums. `job` is the job's number."""

    job: int
    start: int
    stop: int
    squared_error: float
    squared_values: float


class CompletedRanges:
    def __init__(
        self, journal: Journal, header: Json, records: Sequence[Json], jobs: Sequence[Job], paths: Mapping[str, Path]
    ) -> None:
        """`records` are the journal's records after `header`. If there are none, the journal is empty."""
        self._journal, self._header, self._jobs, self._paths = journal, header, jobs, paths
        self.earlier = [Rows(*rows) for record in records for rows in record["rows"]]
        self.saved_bytes = self.resumed_bytes = self._output_bytes(self.earlier)
        self.earlier_device: str | None = next((record["device"] for record in records if record["device"]), None)
        """The device that did the earlier work, if another device would have written different bytes."""
        self.device: str | None = None
        self.all_depends_on_device = False
        self._has_header = bool(records)
        self._earlier_receipts = [record["receipts"] for record in records if "receipts" in record]
        self._receipts = ReceiptJournal((), ())
        self._unsaved: list[Rows] = []
        self._lock, self._append_lock = threading.Lock(), threading.Lock()
        self._failure: BaseException | None = None
        self._start_time = time.monotonic()

    def set_device(self, device: str) -> None:
        """Set the device of this run. Call this before the first band is encoded."""
        self.device, self._start_time = device, time.monotonic()

    def resume_on(self, device: str) -> list[str]:
        """Drop the earlier work, with a warning, if `device` would write other bytes. Call this before `recording`."""
        if (before := self.earlier_device) in (None, device):
            return []
        self._journal.remove()
        self._header["files"] = {name: self._paths[name].stat().st_ino for name in self._header["files"]}  # see `adopt`
        self.earlier, self.earlier_device, self._has_header = [], None, False
        self.saved_bytes = self.resumed_bytes = 0
        return [f"Started over: the unfinished work was done on the {before}, and the {device} gives other bytes."]

    def adopt(self, name: str, path: Path) -> None:
        """Replace a staged file that has no finished rows with the synced file `path`. `add` its rows afterwards."""
        if self._failure:
            raise self._failure
        # Journal the new inode before the rename, so that the next run recognizes whichever file a crash leaves.
        self._append({"rows": [], "device": None, "samples": [], "inodes": {name: path.stat().st_ino}}, ())
        path.replace(self._paths[name])
        sync_folder(self._paths[name].parent)

    def add(self, task: Task, squared_error: float, squared_values: float) -> None:
        """Add a task whose writes have returned. Raise any earlier sync failure, which stops the workers."""
        if self._failure:
            raise self._failure
        with self._lock:
            self._unsaved.append(Rows(task.job.number, task.start, task.stop, squared_error, squared_values))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Journal the added rows in the background, and once more on exit, even if the run fails."""
        stop = threading.Event()
        streamed = [file.receipts for file in files_to_verify(self._jobs).values() if file.receipts]
        self._receipts = ReceiptJournal(streamed, self._earlier_receipts if self.earlier else ())

        def ticks() -> Iterator[bool]:
            while True:
                pause = (time.monotonic() - self._start_time) * _PAUSE_FRACTION
                if stop.wait(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)):
                    return
                yield True

        try:
            with WorkerPool() as pool:
                try:
                    pool.start(ticks(), 1, lambda: lambda _: self._save())
                    yield
                finally:
                    stop.set()
        except BaseException:
            with suppress(OSError):  # the first error is the one to report
                self._save()
            raise
        self._save()

    def _save(self) -> None:
        # A failed fsync drops the dirty pages and reports it only once. A retry would succeed, and journal lost bytes.
        if self._failure:
            return
        with self._lock:
            unsaved, self._unsaved = self._unsaved, []
        try:
            if unsaved:
                self._record(merge_ranges(unsaved))
        except BaseException as error:
            self._failure = error
            raise

    def _record(self, finished: list[Rows]) -> None:
        jobs = [self._jobs[rows.job] for rows in finished]
        in_file_order = sorted(zip(jobs, finished, strict=True), key=lambda pair: largest_part(pair[0].target).offset)
        last = {largest_part(job.target).path: (job, rows) for job, rows in in_file_order}
        ends = {name: end for name, *end in sorted(filter(None, starmap(_last_bytes, last.values())))}
        record: Json = {
            "rows": finished,
            "device": self.device if self.all_depends_on_device or any(job.depends_on_device for job in jobs) else None,
            "samples": [[name, *end, _checksum(self._paths[name], *end)] for name, end in ends.items()],
        }
        if receipts := self._receipts.take_new():  # each was recorded before the rows that used its bytes were added
            record["receipts"] = receipts
        self._append(record, {part.path for job in jobs for part in job.target.parts.values()})
        self.saved_bytes += self._output_bytes(finished)

    def _append(self, record: Json, written: Iterable[str]) -> None:
        with self._append_lock:
            for name in sorted(written if self._has_header else self._header["files"]):
                sync(self._paths[name])
            if not self._has_header:
                stage = next(iter(self._paths.values())).parent
                sync_folder(stage)
                sync_folder(stage.parent)
            self._journal.append(*([] if self._has_header else [self._header]), record)
            self._has_header = True

    def _output_bytes(self, finished: Iterable[Rows]) -> int:
        ranges = ((self._jobs[rows.job], rows) for rows in finished)
        return sum(job.share(job.target.nbytes, rows.start, rows.stop) for job, rows in ranges)


def find_altered_file(records: Iterable[Json], paths: Mapping[str, Path]) -> Path | None:
    """Return a staged file that fails a recorded checksum. Each record samples the last bytes it wrote to each file."""
    for name, offset, length, checksum in (sample for record in records for sample in record["samples"]):
        if _checksum(paths[name], offset, length) != checksum:
            return paths[name]
    return None


def merge_ranges(finished: Iterable[Rows]) -> list[Rows]:
    joined: list[Rows] = []
    for rows in sorted(finished):
        if joined and (joined[-1].job, joined[-1].stop) == (rows.job, rows.start):
            last = joined.pop()
            sums = last.squared_error + rows.squared_error, last.squared_values + rows.squared_values
            rows = Rows(rows.job, last.start, rows.stop, *sums)
        joined.append(rows)
    return joined


def _last_bytes(job: Job, rows: Rows) -> tuple[str, int, int] | None:
    """Return the file, offset and length of a few bytes that these rows wrote and that no other rows overwrite."""
    spans = job.target.encoding.part_rows(job.target.matrix_shape, rows.start, rows.stop)
    if not (parts := [job.target.parts[key].rows(*span) for key, span in spans.items()]):
        return None
    part = max(parts, key=lambda part: part.nbytes)
    if part.strides:
        return part.path, part.offset, DTYPES[part.dtype].itemsize
    length = min(part.nbytes, _SAMPLE_BYTES)
    return part.path, part.offset + part.nbytes - length, length


def _checksum(path: Path, offset: int, length: int) -> int:
    with opened(path, os.O_RDONLY) as file:
        return zlib.crc32(os.pread(file, length, offset))
