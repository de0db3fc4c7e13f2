"""From a layout's transfers to tasks, each a band of rows of one matrix."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from math import lcm, prod
from typing import NamedTuple

from quantkit.core.checkpoint import Weight
from quantkit.core.encoding import Packing, Part, band_height
from quantkit.core.layout import Transfer
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.dense import VALUES, as_matrix, dense_weight, is_plain

_FILES_AT_ONCE = 4  # writes to one file take turns in the kernel
_WIDEST_ROW = 1 << 16

Finished = Mapping[int, Sequence[tuple[int, int]]]
"""Ranges of rows, by the number of their job."""


class Step(Enum):
    COPY = auto()
    """Move bytes. Needs no device."""
    WIDEN = auto()
    """Store the same numbers in a wider type."""
    ABSMAX = auto()
    """Find a band's largest magnitude, for a scale that spans bands."""
    ENCODE = auto()
    COMPARE = auto()
    """Read both sides, and write nothing."""


class Job(NamedTuple):
    """A transfer between two matrices."""

    step: Step
    source: Weight
    target: Weight
    scale_group: str | None = None
    """Set when the target's encoding needs the group's largest magnitude."""
    importance: StoredTensor | None = None
    number: int = 0
    """Its place in the plan, by which a journal knows it."""
    packing: Packing | None = None
    """Set when the bytes that are copied are blocks."""
    lossless: bool = False
    """Whether the target's encoding holds the source's, so that it is only repacked."""

    @property
    def alignment(self) -> int:
        shape = self.source.matrix_shape
        return lcm(self.source.encoding.row_alignment(shape), self.target.encoding.row_alignment(shape))

    @property
    def smallest_band(self) -> int:
        """Elements in the fewest rows that can be worked on alone."""
        return min(self.alignment, self.source.shape[0]) * self.source.shape[1]

    @property
    def strided(self) -> bool:
        return any(part.strides for weight in (self.source, self.target) for part in weight.parts.values())

    @property
    def quantizes(self) -> bool:
        return self.step == Step.ENCODE and self.target.encoding.quantized and not self.lossless

    @property
    def depends_on_device(self) -> bool:
        encodes = self.step == Step.ENCODE and not self.lossless
        return encodes and self.target.encoding.depends_on_device(self.importance is not None)

    def task(self, start: int, stop: int) -> "Task":
        return Task(self.step, self, start, stop)

    def share(self, total: int, start: int, stop: int) -> int:
        """These rows' share of `total`. Over any cut of the job the shares add up exactly."""
        rows = self.source.shape[0]
        return total * stop // rows - total * start // rows


class Task(NamedTuple):
    step: Step
    job: Job
    start: int
    stop: int

    @property
    def source(self) -> Weight:
        return self.job.source.rows(self.start, self.stop)

    @property
    def target(self) -> Weight:
        return self.job.target.rows(self.start, self.stop)

    def writes(self, part: Part) -> bool:
        """Every band makes a part that belongs to the whole matrix, but only the first writes it."""
        return bool(part.covers_rows) or self.start == 0

    @property
    def progress_bytes(self) -> int:
        """The band's share of the source's bytes."""
        return 0 if self.step == Step.ABSMAX else self.job.share(self.job.source.nbytes, self.start, self.stop)


def main_part(weight: Weight) -> StoredTensor:
    """The one with the most bytes, which stands for where the weight lies."""
    return max(weight.parts.values(), key=lambda part: part.nbytes)


def plan_jobs(transfers: Iterable[Transfer]) -> list[Job]:
    jobs = (job for transfer in transfers if transfer.source.parameters for job in _jobs(transfer))
    return [job._replace(number=number) for number, job in enumerate(jobs)]


def _jobs(transfer: Transfer) -> Iterator[Job]:
    if is_plain(transfer.source) and is_plain(transfer.target):
        yield _cast_job(transfer.source.name, transfer.source.parts[VALUES], transfer.target.parts[VALUES], Step.ENCODE)
        return
    for source, target in _matrices(transfer.source, transfer.target):
        if parts := target.encoding.reuse(source.encoding, source.parts, source.matrix_shape):
            for key, part in parts.items():
                job = _cast_job(source.name, part, target.parts[key], Step.WIDEN)
                yield job._replace(packing=packing) if (packing := target.encoding.packing(key)) else job
        elif target.encoding.holds(source.encoding):
            yield Job(Step.ENCODE, source, target, lossless=True)
        else:
            group = (transfer.scale_group or target.name) if target.encoding.needs_amax else None
            yield Job(Step.ENCODE, source, target, group, transfer.importance)


def plan_comparisons(pairs: Iterable[tuple[Weight, Weight]]) -> list[Job]:
    jobs = []
    for first, second in (pair for pair in pairs if pair[0].parameters):
        if is_plain(first) and is_plain(second):
            jobs.append(_dense_job(first.name, first.parts[VALUES], second.parts[VALUES], Step.COMPARE))
        else:
            jobs += (Job(Step.COMPARE, *pair) for pair in _matrices(first, second))
    return jobs


def _matrices(first: Weight, second: Weight) -> list[tuple[Weight, Weight]]:
    if not (first.encoding.quantized or second.encoding.quantized):
        return [(as_matrix(first), as_matrix(second))]
    if len(first.shape) > 2:
        return [(first.at(index), second.at(index)) for index in range(first.shape[0])]
    return [(first, second)]


def _cast_job(name: str, source: StoredTensor, target: StoredTensor, cast: Step) -> Job:
    return _dense_job(name, source, target, Step.COPY if source.dtype == target.dtype else cast)


def _dense_job(name: str, source: StoredTensor, target: StoredTensor, step: Step) -> Job:
    """Plain tensors have no row structure to respect, so they are viewed as whichever matrix suits."""
    if not (source.strides or target.strides):
        count = prod(source.shape)
        columns = 1
        for size in reversed(source.shape if step != Step.COPY else ()):
            if columns * size > _WIDEST_ROW:
                break
            columns *= size
        source, target = (tensor.reshaped((count // columns, columns)) for tensor in (source, target))
    return Job(step, dense_weight(name, source), dense_weight(name, target))


def cut_tasks(
    jobs: Sequence[Job], band_elements: int, strided_band_elements: int, finished: Finished | None = None
) -> Iterator[Task]:
    """Tasks in the order to start them. All surveys of a scale group come just before its first encoding.

    Rows that are `finished` are surveyed with the rest of their group, and otherwise left out.
    """
    unsurveyed: dict[str | None, list[Job]] = defaultdict(list)
    for job in jobs:
        if job.scale_group:
            unsurveyed[job.scale_group].append(job)

    def bands(job: Job, step: Step) -> Iterator[Task]:
        rows, columns = job.source.matrix_shape
        elements = strided_band_elements if job.strided else band_elements
        height = band_height(elements, columns, job.alignment)
        done = finished.get(job.number, ()) if finished and step != Step.ABSMAX else ()
        top = 0
        for bottom, next_top in (*sorted(done), (rows, rows)):
            yield from (Task(step, job, start, min(start + height, bottom)) for start in range(top, bottom, height))
            top = next_top

    lanes = ([task for job in lane for task in bands(job, job.step)] for lane in _by_file(jobs))
    for task in _alternate(filter(None, lanes)):
        for job in unsurveyed.pop(task.job.scale_group, ()):
            yield from bands(job, Step.ABSMAX)
        yield task


def _by_file(jobs: Iterable[Job]) -> Iterable[list[Job]]:
    lanes = defaultdict(list)
    for job in jobs:
        lanes[main_part(job.target).path].append(job)
    return lanes.values()


def _alternate(lanes: Iterator[list[Task]]) -> Iterator[Task]:
    """One task from each of a few lanes in turn."""
    active: deque[deque[Task]] = deque()
    while True:
        while len(active) < _FILES_AT_ONCE and (lane := next(lanes, None)):
            active.append(deque(lane))
        if not active:
            return
        tasks = active.popleft()
        yield tasks.popleft()
        if tasks:
            active.append(tasks)
