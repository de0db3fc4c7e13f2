"""What is handed to one worker at a time, and how the driver takes in the result."""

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

_LARGEST_WHOLE_FILE = 16 * 10**9  # a lost worker costs its parcel
_LARGEST_PIECE = 1 << 30
_PIECES_PER_WORKER = 4
_COPY_BYTES = 16 << 20
_STORAGE = "Use storage that shows a closed file alike on every node."


class TaskBatch(NamedTuple):
    number: int
    jobs: list[Job]
    """With the rest of their scale groups, which are `finished` as far as this parcel goes, and only surveyed."""
    finished: Finished
    whole: OutputFile | None
    """Set if the parcel is all of this file."""

    @property
    def attempt_bytes(self) -> int:
        """What an attempt at it takes of the disk."""
        if self.whole:
            return self.whole.size
        done = ((job, rows) for job in self.jobs for rows in self.finished.get(job.number, ()))
        return _target_bytes(self.jobs) - sum(job.share(job.target.nbytes, *rows) for job, rows in done)


class BatchResult(NamedTuple):
    paths: dict[str, Path]
    """The attempt's synced file for each output file, with the bytes at their final offsets."""
    rows: list[Rows]
    node: str
    warnings: list[str]


def pack(jobs: Sequence[Job], outputs: Iterable[OutputFile], finished: Finished, workers: int) -> list[TaskBatch]:
    """A parcel for each file. One that is begun, very large or more than a worker's share goes in pieces."""
    groups, by_file, shared = defaultdict(list), defaultdict(list), set[str]()
    for job in jobs:
        groups[job.scale_group].append(job)
        names = {part.path for part in job.target.parts.values()}
        if len(names) > 1 or job.number in finished:
            shared |= names
        if sum(stop - start for start, stop in finished.get(job.number, ())) < job.source.shape[0]:
            by_file[min(names)].append(job)

    def batch(own: list[Job], whole: OutputFile | None) -> TaskBatch:
        numbers, names = {job.number for job in own}, dict.fromkeys(job.scale_group for job in own)
        others = [job for name in names if name for job in groups[name] if job.number not in numbers]
        done = {job.number: finished[job.number] for job in own if job.number in finished}
        done |= {job.number: [(0, job.source.shape[0])] for job in others}
        return TaskBatch(len(parcels), own + others, done, whole)

    parcels: list[TaskBatch] = []
    share = sum(map(_target_bytes, by_file.values())) / workers
    for file in (file for file in outputs if file.name in by_file):
        own = by_file[file.name]
        if file.name not in shared and _target_bytes(own) <= min(share, _LARGEST_WHOLE_FILE):
            parcels.append(batch(own, file._replace(verify=None)))
            continue
        for piece in _pieces(own, min(share / _PIECES_PER_WORKER, _LARGEST_PIECE)):
            parcels.append(batch(piece, None))
    return parcels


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


def tasks_done(batch: TaskBatch, delivery: BatchResult) -> Iterator[tuple[Task, float, float]]:
    """Each run of delivered rows, with its squared error and its squared values."""
    jobs = {job.number: job for job in batch.jobs}
    for rows in delivery.rows:
        yield jobs[rows.job].task(rows.start, rows.stop), rows.squared_error, rows.squared_values


def commit_result(batch: TaskBatch, delivery: BatchResult, stage: Stage) -> None:
    """Rename a whole file into the stage. A piece is copied, so that the driver alone writes its file."""
    if batch.whole:
        path = delivery.paths[batch.whole.name]
        if (size := path.stat().st_size) != batch.whole.size:
            raise OutputError(
                f"{delivery.node} wrote {batch.whole.size:,} bytes to {path}, but this machine sees {size:,}. "
                f"{_STORAGE}"
            )
        stage.completed.adopt(batch.whole.name, path)
        return
    for task, *_ in tasks_done(batch, delivery):
        target = task.target
        for key, part in target.encoding.parts(target.matrix_shape).items():
            if task.writes(part):
                try:
                    _copy(stored := target.parts[key], delivery.paths, stage.locate(stored.path))
                except CheckpointError as error:  # which would blame the source, and give up the finished work
                    raise OutputError(
                        f"This machine does not see all that {delivery.node} wrote. {_STORAGE}"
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
