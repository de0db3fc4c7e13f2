"""Turn a layout's transfers into jobs, one for each matrix, and cut the jobs into tasks, one for each band of rows."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from math import lcm, prod
from typing import NamedTuple

from quantkit.core.checkpoint import Weight
from quantkit.core.encoding import Encoding, Packing, band_height
from quantkit.core.layout import Importance, Rescaling, Transfer
from quantkit.core.losses import ZERO_SCALE
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.adapted import ADAPTER
from quantkit.encodings.dense import VALUES, as_matrix, dense_weight, is_dense

_FILES_AT_ONCE = 4  # the kernel serializes writes to one file
_MAX_COLUMNS = 1 << 16

Finished = Mapping[int, Sequence[tuple[int, int]]]
"""The finished (start, stop) row ranges, by job number."""


class Step(Enum):
    COPY = auto()
    """Copy bytes unchanged. This needs no device."""
    WIDEN = auto()
    """Store the same numbers in a wider type."""
    ABSMAX = auto()
    """Find a band's absmax, for a scale that spans several bands."""
    ENCODE = auto()
    COMPARE = auto()
    """Read the source and the target to compare them, and write nothing."""


class Job(NamedTuple):
    """The work that turns one source matrix into one target matrix."""

    step: Step
    source: Weight
    target: Weight
    scale_group: str | None = None
    """Names the matrices that share one absmax. It is set only if the target's encoding needs that absmax."""
    importance: Importance | None = None
    number: int = 0
    """The job's index in the plan, which identifies it in the journal."""
    packing: Packing | None = None
    """The block layout, if the job copies quantized blocks."""
    lossless: bool = False
    """Whether the target's encoding represents every source value exactly, so that the job only repacks."""
    scales_of: Weight | None = None
    """The source matrix whose scales the job reads and checks for zeros: `source`, or the one that it is a part of."""
    rescaling: Rescaling | None = None
    compiled_speed: float = 0
    """The weights a second that compiled CPU kernels would encode on one core, or 0 if the job needs torch."""
    is_read_again: bool = False
    """Whether a later output has the same source, which should therefore stay in the page cache."""

    @property
    def alignment(self) -> int:
        return _alignment(self.source.encoding, self.target.encoding, self.source.matrix_shape)

    @property
    def smallest_band(self) -> int:
        """The number of elements in the shortest band that can be processed on its own."""
        return min(self.alignment, self.source.shape[0]) * self.source.shape[1]

    @property
    def strided(self) -> bool:
        return any(part.strides for weight in (self.source, self.target) for part in weight.parts.values())

    @property
    def quantizes(self) -> bool:
        return self.step == Step.ENCODE and self.target.encoding.quantized and not self.lossless

    @property
    def depends_on_device(self) -> bool:
        if self.step != Step.ENCODE or self.lossless:
            return False
        weighted = self.importance is not None
        return self.source.encoding.decoding_depends_on_device or self.target.encoding.depends_on_device(weighted)

    def task(self, start: int, stop: int) -> "Task":
        return Task(self.step, self, start, stop)

    def share(self, total: int, start: int, stop: int) -> int:
        """Return these rows' share of `total`. The shares add up exactly, however the job is cut."""
        rows = self.source.shape[0]
        return total * stop // rows - total * start // rows


@lru_cache(maxsize=1024)
def _alignment(source: Encoding, target: Encoding, shape: tuple[int, int]) -> int:
    return lcm(source.row_alignment(shape), target.row_alignment(shape))


@lru_cache(maxsize=1024)
def _compiled_speed(source: Encoding, target: Encoding, shape: tuple[int, int], weighted: bool) -> float:
    return target.encoding_speed(shape, weighted) if source.decodes_arrays(shape) else 0


class Task(NamedTuple):
    step: Step
    job: Job
    start: int
    stop: int

    @property
    def source(self) -> Weight:
        return self._band_of(self.job.source)

    @property
    def target(self) -> Weight:
        return self._band_of(self.job.target)

    def _band_of(self, weight: Weight) -> Weight:
        return weight if self.stop - self.start == weight.shape[0] else weight.rows(self.start, self.stop)

    @property
    def is_last_read(self) -> bool:
        return self.step != Step.ABSMAX and not self.job.is_read_again

    @property
    def progress_bytes(self) -> int:
        """The band's share of the source's bytes."""
        return 0 if self.step == Step.ABSMAX else self.job.share(self.job.source.nbytes, self.start, self.stop)


def largest_part(weight: Weight) -> StoredTensor:
    """Return the weight's largest stored tensor, whose file and offset count as the weight's location.

    An adapter's tensors do not count, since several weights may share one.
    """
    parts = (part for key, part in weight.parts.items() if not key.startswith(ADAPTER))
    return max(parts, key=lambda part: part.nbytes)


def plan_jobs(transfers: Iterable[Transfer], allow: Collection[str] = ()) -> list[Job]:
    """`allow` has the codes of the faults that the workers must let pass."""
    jobs = (job for transfer in transfers if transfer.source.parameters for job in _transfer_jobs(transfer))
    if ZERO_SCALE in allow:
        jobs = (job._replace(scales_of=None) for job in jobs)
    return [job._replace(number=number, compiled_speed=_speed_of(job)) for number, job in enumerate(jobs)]


def _speed_of(job: Job) -> float:
    if job.lossless or job.step == Step.COPY:
        return 0
    return _compiled_speed(
        job.source.encoding, job.target.encoding, job.source.matrix_shape, job.importance is not None
    )


def _transfer_jobs(transfer: Transfer) -> Iterator[Job]:
    rescaling = transfer.rescaling
    if is_dense(transfer.source) and is_dense(transfer.target) and not rescaling:
        yield _cast_job(transfer.source.name, transfer.source.parts[VALUES], transfer.target.parts[VALUES], Step.ENCODE)
        return
    for source, target in _matrix_pairs(transfer.source, transfer.target):
        scaled = source if source.encoding.quantized else None
        if not rescaling and (parts := target.encoding.reuse(source.encoding, source.parts, source.matrix_shape)):
            scales = target.encoding.scale_keys(source.matrix_shape)
            for key, part in parts.items():
                job = _cast_job(source.name, part, target.parts[key], Step.WIDEN)
                job = job._replace(scales_of=scaled) if key in scales else job
                yield job._replace(packing=packing) if (packing := target.encoding.packing(key)) else job
        elif not rescaling and target.encoding.holds(source.encoding):
            yield Job(Step.ENCODE, source, target, lossless=True, scales_of=scaled)
        else:
            group = (transfer.scale_group or target.name) if target.encoding.needs_amax else None
            yield Job(Step.ENCODE, source, target, group, transfer.importance, scales_of=scaled, rescaling=rescaling)


def plan_comparisons(pairs: Iterable[tuple[Weight, Weight]]) -> list[Job]:
    jobs = []
    for first, second in (pair for pair in pairs if pair[0].parameters):
        if is_dense(first) and is_dense(second):
            jobs.append(_dense_job(first.name, first.parts[VALUES], second.parts[VALUES], Step.COMPARE))
        else:
            jobs += (Job(Step.COMPARE, *pair) for pair in _matrix_pairs(first, second))
    return jobs


def _matrix_pairs(first: Weight, second: Weight) -> list[tuple[Weight, Weight]]:
    if not (first.encoding.quantized or second.encoding.quantized):
        return [(as_matrix(first), as_matrix(second))]
    if len(first.shape) > 2:
        return [(first.at(index), second.at(index)) for index in range(first.shape[0])]
    return [(first, second)]


def _cast_job(name: str, source: StoredTensor, target: StoredTensor, cast: Step) -> Job:
    return _dense_job(name, source, target, Step.COPY if source.dtype == target.dtype else cast)


def _dense_job(name: str, source: StoredTensor, target: StoredTensor, step: Step) -> Job:
    """Build a job on plain tensors. They have no block structure, so they are reshaped to any convenient matrix."""
    if not (source.strides or target.strides):
        count = prod(source.shape)
        columns = 1
        for size in reversed(source.shape if step != Step.COPY else ()):
            if columns * size > _MAX_COLUMNS:
                break
            columns *= size
        source, target = (tensor.reshaped((count // columns, columns)) for tensor in (source, target))
    elif len(source.shape) == 1:
        source, target = (tensor.reshaped((1, *tensor.shape)) for tensor in (source, target))
    return Job(step, dense_weight(name, source), dense_weight(name, target))


def cut_tasks(
    jobs: Sequence[Job], band_elements: int, strided_band_elements: int, finished: Finished | None = None
) -> Iterator[Task]:
    """Yield tasks in the order to start them. A scale group's absmax tasks come just before its first encode task.

    Rows that are `finished` are skipped, except in the absmax pass, which needs the whole group.
    """
    needs_absmax: dict[str | None, list[Job]] = defaultdict(list)
    by_file: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        by_file[largest_part(job.target).path].append(job)
        if job.scale_group:
            needs_absmax[job.scale_group].append(job)

    def bands(job: Job, step: Step) -> Iterator[Task]:
        rows, columns = job.source.matrix_shape
        done = finished.get(job.number, ()) if finished and step != Step.ABSMAX else ()
        if not done and rows * columns <= min(band_elements, strided_band_elements):
            yield Task(step, job, 0, rows)
            return
        height = band_height(strided_band_elements if job.strided else band_elements, columns, job.alignment)
        top = 0
        for bottom, next_top in (*sorted(done), (rows, rows)):
            yield from (Task(step, job, start, min(start + height, bottom)) for start in range(top, bottom, height))
            top = next_top

    queues = ([task for job in file_jobs for task in bands(job, job.step)] for file_jobs in by_file.values())
    for task in _interleave(filter(None, queues)):
        for job in needs_absmax.pop(task.job.scale_group, ()):
            yield from bands(job, Step.ABSMAX)
        yield task


def _interleave(queues: Iterator[list[Task]]) -> Iterator[Task]:
    """Interleave the tasks round-robin, from a few files at a time."""
    active: deque[deque[Task]] = deque()
    while True:
        while len(active) < _FILES_AT_ONCE and (queue := next(queues, None)):
            active.append(deque(queue))
        if not active:
            return
        tasks = active.popleft()
        yield tasks.popleft()
        if tasks:
            active.append(tasks)


def batched(tasks: Iterable[Task], elements: int) -> Iterator[list[Task]]:
    """Join consecutive tasks for compiled kernels into batches of at most `elements`. Other tasks stay alone."""
    batch: list[Task] = []
    room = 0
    for task in tasks:
        size = (task.stop - task.start) * task.job.source.shape[1] if task.job.compiled_speed else elements + 1
        if size > room and batch:
            yield batch
            batch = []
        room = (room if batch else elements) - size
        batch.append(task)
    if batch:
        yield batch
