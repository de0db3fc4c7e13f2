"""Which rows of a plan are safely on disk.

Workers only add to a list. Now and then one thread takes the list, syncs the files behind it, and then writes it to
the journal. Rows are recorded and not tasks, so another run may cut the rest into bands of any height.
"""

import os
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from quantkit.core.checkpoint import Json
from quantkit.core.dtypes import DTYPES
from quantkit.executor.output.disk import opened, sync, sync_folder
from quantkit.executor.output.journal import Journal
from quantkit.executor.tasks import Job, Task
from quantkit.executor.worker_pool import WorkerPool

# The pause between syncs is a share of the time worked: a short run has records, and a long one few syncs.
_PAUSE_SHARE = 0.25
_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 5.0
_SAMPLE_BYTES = 256


class Rows(NamedTuple):
    """Finished rows of the job with this number."""

    job: int
    start: int
    stop: int
    squared_error: float
    squared_values: float


class CompletedRanges:
    def __init__(
        self, journal: Journal, header: Json, records: Sequence[Json], jobs: Sequence[Job], paths: Mapping[str, Path]
    ) -> None:
        """`records` follow `header` in the journal. Without any, the journal is empty."""
        self._journal, self._header, self._jobs, self._paths = journal, header, jobs, paths
        self.earlier = [Rows(*rows) for record in records for rows in record["rows"]]
        self.saved_bytes = self.resumed_bytes = self._output_bytes(self.earlier)
        self.bound_to: str | None = next((record["device"] for record in records if record["device"]), None)
        """The device of the earlier work, if another would have given other bytes."""
        self.device: str | None = None
        self.all_depends_on_device = False
        self._has_header = bool(records)
        self._fresh: list[Rows] = []
        self._lock, self._appending = threading.Lock(), threading.Lock()
        self._failure: BaseException | None = None
        self._began = time.monotonic()

    def run_on(self, device: str) -> None:
        """Call it before the first band is encoded."""
        self.device, self._began = device, time.monotonic()

    def continue_on(self, device: str) -> list[str]:
        """Forget the earlier work if this device would not have given its bytes, and warn. Precedes `recording`."""
        if (before := self.bound_to) in (None, device):
            return []
        self._journal.remove()
        self._header["files"] = {name: self._paths[name].stat().st_ino for name in self._header["files"]}  # see `adopt`
        self.earlier, self.bound_to, self._has_header = [], None, False
        self.saved_bytes = self.resumed_bytes = 0
        return [f"Started over: the unfinished work was done on the {before}, and the {device} gives other bytes."]

    def adopt(self, name: str, path: Path) -> None:
        """Put a synced file in the place of a staged one in which nothing is finished. `note` its rows afterwards."""
        if self._failure:
            raise self._failure
        # First, so that whichever of the two files a crash leaves is known.
        self._append({"rows": [], "device": None, "samples": [], "inodes": {name: path.stat().st_ino}}, ())
        path.replace(self._paths[name])
        sync_folder(self._paths[name].parent)

    def note(self, task: Task, squared_error: float, squared_values: float) -> None:
        """The task's writes have returned. Raises if the disk has failed, which stops the workers."""
        if self._failure:
            raise self._failure
        with self._lock:
            self._fresh.append(Rows(task.job.number, task.start, task.stop, squared_error, squared_values))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Save what is noted, in the background and once more at the end, even the end of a failed run."""
        stop = threading.Event()

        def ticks() -> Iterator[bool]:
            while True:
                pause = (time.monotonic() - self._began) * _PAUSE_SHARE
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
        # A failed sync drops pages and reports it once. A second would succeed, and vouch for bytes that are lost.
        if self._failure:
            return
        with self._lock:
            fresh, self._fresh = self._fresh, []
        try:
            if fresh:
                self._record(merged(fresh))
        except BaseException as error:
            self._failure = error
            raise

    def _record(self, finished: list[Rows]) -> None:
        jobs = [self._jobs[rows.job] for rows in finished]
        ends = {name: end for name, *end in sorted(filter(None, map(_last_bytes, jobs, finished)))}
        record = {
            "rows": finished,
            "device": self.device if self.all_depends_on_device or any(job.depends_on_device for job in jobs) else None,
            "samples": [[name, *end, _checksum(self._paths[name], *end)] for name, end in ends.items()],
        }
        self._append(record, {part.path for job in jobs for part in job.target.parts.values()})
        self.saved_bytes += self._output_bytes(finished)

    def _append(self, record: Json, written: Iterable[str]) -> None:
        with self._appending:
            for name in sorted(written if self._has_header else self._header["files"]):
                sync(self._paths[name])
            if not self._has_header:
                stage = next(iter(self._paths.values())).parent
                sync_folder(stage)
                sync_folder(stage.parent)
            self._journal.append(*([] if self._has_header else [self._header]), record)
            self._has_header = True

    def _output_bytes(self, finished: Iterable[Rows]) -> int:
        return sum(
            self._jobs[job].share(self._jobs[job].target.nbytes, start, stop) for job, start, stop, *_ in finished
        )


def altered_file(records: Iterable[Json], paths: Mapping[str, Path]) -> Path | None:
    """A staged file that lacks recorded bytes. Each record samples the furthest it wrote in each file."""
    for name, offset, length, checksum in (sample for record in records for sample in record["samples"]):
        if _checksum(paths[name], offset, length) != checksum:
            return paths[name]
    return None


def merged(finished: Iterable[Rows]) -> list[Rows]:
    joined: list[Rows] = []
    for rows in sorted(finished):
        if joined and (joined[-1].job, joined[-1].stop) == (rows.job, rows.start):
            last = joined.pop()
            sums = last.squared_error + rows.squared_error, last.squared_values + rows.squared_values
            rows = Rows(rows.job, last.start, rows.stop, *sums)
        joined.append(rows)
    return joined


def _last_bytes(job: Job, rows: Rows) -> tuple[str, int, int] | None:
    """The file, offset and length of some bytes that these rows wrote and no others will."""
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
