"""Pack jobs into task batches, the units of work of Ray workers, and commit each result to the stage."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantkit.core.errors import CheckpointError, OutputError
from quantkit.core.layout import OutputFile
from quantkit.core.stored_tensor import StoredTensor
from quantkit.executor import tensor_io
from quantkit.executor.output.completed import Rows
from quantkit.executor.output.staging import Stage
from quantkit.executor.tasks import Finished, Job, Task
from quantkit.io.remote.receipts import Receipt

_MAX_WHOLE_FILE_BYTES = 16 * 10**9  # limits the work that is lost with a worker
_MAX_PIECE_BYTES = 1 << 30
_PIECES_PER_WORKER = 4
_COPY_BYTES = 16 << 20
_STORAGE_FIX = "Use storage with close-to-open consistency."


class TaskBatch(NamedTuple):
    number: int
    jobs: list[Job]
    """The batch's jobs, plus the rest of their scale groups, which are marked `finished` and read only for absmax."""
    finished: Finished
    whole: OutputFile | None
    """The output file, if this batch writes all of it."""

    @property
    def attempt_bytes(self) -> int:
        """The disk space that one attempt at this batch needs."""
        if self.whole:
            return self.whole.size
        done = ((job, rows) for job in self.jobs for rows in self.finished.get(job.number, ()))
        return _target_bytes(self.jobs) - sum(job.share(job.target.nbytes, *rows) for job, rows in done)


class BatchResult(NamedTuple):
    paths: dict[str, Path]
    """The attempt's synced file for each output file. The bytes are at their final offsets."""
    rows: list[Rows]
    node: str
    warnings: list[str]
    received: dict[str, list[Receipt]]
    """The receipts for the bytes that the attempt fetched from the hub, by the path of their file."""


def pack(jobs: Sequence[Job], outputs: Iterable[OutputFile], finished: Finished, workers: int) -> list[TaskBatch]:
    """Make one batch per file. Split a file that is partly written, very large, or more than one worker's share."""
    groups, by_file, must_split = defaultdict(list), defaultdict(list), set[str]()
    for job in jobs:
        groups[job.scale_group].append(job)
        names = {part.path for part in job.target.parts.values()}
        if len(names) > 1 or job.number in finished:
            must_split |= names
        if sum(stop - start for start, stop in finished.get(job.number, ())) < job.source.shape[0]:
            by_file[min(names)].append(job)

    def make_batch(own: list[Job], whole: OutputFile | None) -> TaskBatch:
        numbers, names = {job.number for job in own}, dict.fromkeys(job.scale_group for job in own)
        others = [job for name in names if name for job in groups[name] if job.number not in numbers]
        done = {job.number: finished[job.number] for job in own if job.number in finished}
        done |= {job.number: [(0, job.source.shape[0])] for job in others}
        return TaskBatch(len(batches), own + others, done, whole)

    batches: list[TaskBatch] = []
    share = sum(map(_target_bytes, by_file.values())) / workers
    for file in (file for file in outputs if file.name in by_file):
        own = by_file[file.name]
        if file.name not in must_split and _target_bytes(own) <= min(share, _MAX_WHOLE_FILE_BYTES):
            batches.append(make_batch(own, file._replace(verify=None)))
            continue
        for piece in _pieces(own, min(share / _PIECES_PER_WORKER, _MAX_PIECE_BYTES)):
            batches.append(make_batch(piece, None))
    return batches


def _target_bytes(jobs: Iterable[Job]) -> int:
    return sum(job.target.nbytes for job in jobs)


def _pieces(jobs: Iterable[Job], piece_bytes: float) -> Iterator[list[Job]]:
    piece, nbytes = [], 0
    for job in jobs:
        piece.append(job)
        if (nbytes := nbytes + job.target.nbytes) >= piece_bytes:
            yield piece
            piece, nbytes = [], 0
    if piece:
        yield piece


def finished_tasks(batch: TaskBatch, result: BatchResult) -> Iterator[tuple[Task, float, float]]:
    """Yield each finished row range as a task, with its sum of squared errors and its sum of squared values."""
    jobs = {job.number: job for job in batch.jobs}
    for rows in result.rows:
        yield jobs[rows.job].task(rows.start, rows.stop), rows.squared_error, rows.squared_values


def commit_result(batch: TaskBatch, result: BatchResult, stage: Stage) -> None:
    """Rename a whole file into the stage, or copy in a piece, so that only the driver writes a staged file."""
    if batch.whole:
        path = result.paths[batch.whole.name]
        if (size := path.stat().st_size) != batch.whole.size:
            message = f"{result.node} wrote {batch.whole.size:,} bytes to {path}, but this machine sees {size:,}."
            raise OutputError(f"{message} {_STORAGE_FIX}")
        stage.completed.adopt(batch.whole.name, path)
        return
    for task, *_ in finished_tasks(batch, result):
        target = task.target
        for key, part in target.encoding.parts(target.matrix_shape).items():
            if part.covers_rows or task.start == 0:  # the first band writes what the whole matrix shares
                try:
                    _copy(stored := target.parts[key], result.paths, stage.locate(stored.path))
                except CheckpointError as error:  # this type would blame the source, and discard the finished work
                    raise OutputError(
                        f"This machine does not see all that {result.node} wrote. {_STORAGE_FIX}"
                    ) from error


def _copy(part: StoredTensor, attempt: Mapping[str, Path], staged: Path) -> None:
    if not part.strides:
        part = StoredTensor(part.path, part.offset, "U8", (part.nbytes,))
    rows = part.shape[0]
    height = max(1, _COPY_BYTES * rows // max(part.nbytes, 1))
    for top in range(0, rows, height):
        band = part.rows(top, min(top + height, rows))
        tensor_io.read(band._replace(path=str(attempt[part.path])), data := np.empty(band.nbytes, np.uint8))
        tensor_io.write(staged, band, data)
