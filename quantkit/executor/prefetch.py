"""Prefetch a source from the hub, just ahead of the tasks that read it, into a fixed amount of memory.

The bytes that the jobs need are cut into pieces of one HTTP request each. A piece is pinned while a queued or running
task needs it. Afterwards it stays cached until it is evicted, least recently used first.
"""

import threading
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, Self

from quantkit.executor.tasks import Job, Task, largest_part
from quantkit.io import remote
from quantkit.io.remote import CONNECTIONS, HubError, RemoteFile, Span

_MIN_PIECE_BYTES = 64 << 10
_GAP_BYTES = 4 << 10  # fetching a gap this small is cheaper than a second request


class _Piece(NamedTuple):
    file: RemoteFile
    start: int
    stop: int


def remote_files(jobs: Iterable[Job]) -> dict[str, RemoteFile]:
    paths = {part.path for job in jobs for part in job.source.parts.values()}
    return {path: file for path in paths if (file := remote.find(path))}


def in_source_order(jobs: Iterable[Job]) -> Iterable[list[Job]]:
    """Order the jobs by their position in the source files, keeping the jobs of each scale group together."""
    groups: dict[object, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: largest_part(job.source)[:2]):
        groups[job.scale_group or job.number].append(job)
    return groups.values()


class Prefetcher:
    def __init__(self, jobs: Sequence[Job], limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        spans = defaultdict(list)
        for part in (part for job in jobs for part in job.source.parts.values()):
            spans[part.path].append(part.span)
        piece_bytes = max(limit_bytes // (2 * CONNECTIONS), _MIN_PIECE_BYTES)
        self._pieces = {path: list(_split(file, spans[path], piece_bytes)) for path, file in remote_files(jobs).items()}
        self._refcounts: Counter[_Piece] = Counter()
        self._unused: dict[_Piece, None] = {}
        """The cached pieces that no task needs at present, least recently used first."""
        self._held_bytes = self._used_bytes = 0
        self._changed, self._cancelled = threading.Condition(), threading.Event()
        self._pool = ThreadPoolExecutor(CONNECTIONS, "quantkit-hub")

    def supply(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """Yield the tasks once their downloads have started. `release` each. A task over the limit runs alone."""
        waiting: deque[Task] = deque()
        for task in tasks:
            pieces = self._pieces_of(task)
            while waiting and not self._fits(pieces):
                yield waiting.popleft()
            with self._changed:
                while not self._fits(pieces):
                    self._changed.wait()
                self._hold(pieces)
            waiting.append(task)
        yield from waiting

    def release(self, task: Task) -> None:
        with self._changed:
            for piece in self._pieces_of(task):
                self._refcounts[piece] -= 1
                if not self._refcounts[piece]:
                    del self._refcounts[piece]
                    self._unused[piece] = None
                    self._used_bytes -= piece.stop - piece.start
            self._changed.notify_all()

    def cancel(self) -> None:
        """Fail the pending reads, to wake the waiting workers. A stalled request can take a minute to time out."""
        with self._changed:
            self._cancelled.set()
            for file, start, stop in self._refcounts:
                with suppress(InvalidStateError):
                    file.cached[start, stop].set_exception(HubError(f"The download of {file.name} was cancelled."))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancelled.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        for file, start, stop in (*self._refcounts, *self._unused):
            del file.cached[start, stop]

    def _pieces_of(self, task: Task) -> list[_Piece]:
        found: list[_Piece] = []
        for part in task.source.parts.values():
            pieces, (start, stop) = self._pieces.get(part.path, []), part.span
            first = bisect_right(pieces, start, key=lambda piece: piece.stop)
            found += pieces[first : bisect_left(pieces, stop, key=lambda piece: piece.start)]
        return list(dict.fromkeys(found))

    def _fits(self, pieces: Iterable[_Piece]) -> bool:
        with self._changed:
            more_bytes = sum(piece.stop - piece.start for piece in pieces if piece not in self._refcounts)
            return not (self._refcounts and more_bytes) or self._used_bytes + more_bytes <= self._limit_bytes

    def _hold(self, pieces: Sequence[_Piece]) -> None:
        new = [piece for piece in pieces if piece not in self._refcounts and piece not in self._unused]
        self._used_bytes += sum(piece.stop - piece.start for piece in pieces if piece not in self._refcounts)
        self._held_bytes += sum(piece.stop - piece.start for piece in new)
        self._refcounts.update(pieces)
        for piece in pieces:
            self._unused.pop(piece, None)
        while self._unused and self._held_bytes > self._limit_bytes:
            del self._unused[oldest := next(iter(self._unused))]
            del oldest.file.cached[oldest.start, oldest.stop]
            self._held_bytes -= oldest.stop - oldest.start
        for piece in new:
            piece.file.cached[piece.start, piece.stop] = data = Future[bytearray]()
            self._pool.submit(self._fetch, piece, data)
        if self._cancelled.is_set():
            self.cancel()

    def _fetch(self, piece: _Piece, data: Future[bytearray]) -> None:
        with suppress(InvalidStateError):  # cancelled
            try:
                data.set_result(piece.file.fetch(piece.start, piece.stop, self._cancelled))
            except Exception as error:
                data.set_exception(error)


def _split(file: RemoteFile, spans: Iterable[Span], piece_bytes: int) -> Iterator[_Piece]:
    runs: list[list[int]] = []
    for start, stop in sorted(spans):
        if runs and start <= runs[-1][1] + _GAP_BYTES:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    for start, stop in runs:
        yield from (_Piece(file, top, min(top + piece_bytes, stop)) for top in range(start, stop, piece_bytes))
