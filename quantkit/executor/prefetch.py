"""Prefetch a source from the hub, just ahead of the tasks that read it, into a fixed amount of memory.

The files are cut into pieces of one HTTP request each. A piece is pinned while a queued or running task needs it.
Afterwards it stays cached until it is evicted, least recently used first.

The tasks follow the files' byte order, so the pass that verifies a file's hash runs along with them, on the same
pieces. It fetches only those that no task needs, or that were evicted before it reached them.
"""

import threading
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, pairwise
from typing import NamedTuple, Self

from quantkit.core.stored_tensor import StoredTensor
from quantkit.executor.tasks import Job, Task, largest_part
from quantkit.io import remote
from quantkit.io.remote import CONNECTIONS, RemoteFile
from quantkit.io.remote.errors import HubError
from quantkit.io.remote.receipts import HashPass, Span

_MAX_PREFETCH_BYTES = 1 << 30
_MIN_PIECE_BYTES = 64 << 10
_GAP_BYTES = 4 << 10  # fetching a gap this small is cheaper than a second request


class _Piece(NamedTuple):
    file: RemoteFile
    start: int
    stop: int


def remote_files(jobs: Iterable[Job]) -> dict[str, RemoteFile]:
    paths = {part.path for job in jobs for part in job.source.parts.values()}
    return {path: file for path in paths if (file := remote.find(path))}


def files_to_verify(jobs: Iterable[Job]) -> dict[str, RemoteFile]:
    return remote.files_to_verify(remote_files(jobs).values())


def prefetch_budget(budget_bytes: int) -> int:
    return min(budget_bytes // 2, _MAX_PREFETCH_BYTES)


def in_source_order(jobs: Iterable[Job]) -> Iterable[list[Job]]:
    """Order the jobs by their position in the source files, keeping the jobs of each scale group together."""
    groups: dict[object, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: largest_part(job.source)[:2]):
        groups[job.scale_group or job.number].append(job)
    return groups.values()


class Prefetcher:
    def __init__(self, jobs: Sequence[Job], limit_bytes: int, to_verify: Mapping[str, RemoteFile]) -> None:
        self._limit_bytes = limit_bytes
        spans = defaultdict(list)
        for part in (part for job in jobs for part in job.source.parts.values()):
            spans[part.path].append(part.span)
        piece_bytes = max(limit_bytes // (2 * CONNECTIONS), _MIN_PIECE_BYTES)
        files = {**remote_files(jobs), **to_verify}
        self._pieces = {path: list(_split(file, spans[path], piece_bytes)) for path, file in files.items()}
        self._receipts = {path: file.receipts for path, file in to_verify.items() if file.receipts}
        self._passes: dict[str, tuple[HashPass, deque[_Piece]]] = {}
        """The hash passes that have begun, each with the pieces that are not queued for it yet."""
        self._refcounts: Counter[_Piece] = Counter()
        self._unused: dict[_Piece, None] = {}
        """The cached pieces that no task needs at present, least recently used first."""
        self._held_bytes = self._used_bytes = 0
        self._changed, self._cancelled = threading.Condition(), threading.Event()
        self._pool = ThreadPoolExecutor(CONNECTIONS, "quantkit-hub")
        self._hasher = ThreadPoolExecutor(1, "quantkit-hash")  # one thread keeps the pieces in order
        self._failure: Exception | None = None

    def supply(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Yield the tasks once their downloads have started. `release` each. A task over the limit runs alone."""
        waiting: deque[Task] = deque()
        for pieces, user in self._schedule(tasks):
            while waiting and not self._fits(pieces):
                yield waiting.popleft()
            self._acquire(pieces, user)
            if isinstance(user, Task):
                waiting.append(user)
        yield from waiting

    def release(self, task: Task) -> None:
        self._unpin(self._pieces_of(task.source.parts.values()))

    def verify(self) -> None:
        """After the tasks, complete the hash passes, and make another over any file that still has unverified bytes."""
        paths = list(self._passes)
        while True:
            for pieces, user in chain.from_iterable(self._advance(path, ()) for path in paths):
                self._acquire(pieces, user)
            self._hasher.submit(self._raise_failure).result()
            self._passes.clear()
            if not (paths := [path for path, receipts in self._receipts.items() if not receipts.all_verified]):
                return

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
        self.cancel()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._hasher.shutdown(cancel_futures=True)
        for file, start, stop in (*self._refcounts, *self._unused):
            del file.cached[start, stop]

    def _schedule(self, tasks: Sequence[Task]) -> Iterator[tuple[list[_Piece], Task | HashPass]]:
        """Yield pieces with what uses them. A hash pass follows the tasks, and stops at a later task's weights."""
        awaited = set(self._pieces_of(largest_part(task.source) for task in tasks)) if self._receipts else set()
        for task in tasks:
            source = task.source
            yield (pieces := self._pieces_of(source.parts.values())), task
            awaited.difference_update(pieces)
            if (path := largest_part(source).path) in self._receipts:
                yield from self._advance(path, awaited)

    def _advance(self, path: str, awaited: Container[_Piece]) -> Iterator[tuple[list[_Piece], HashPass]]:
        if path not in self._passes:
            self._passes[path] = HashPass(self._receipts[path]), deque(self._pieces[path])
        hash_pass, rest = self._passes[path]
        while rest and rest[0] not in awaited:
            yield [rest.popleft()], hash_pass

    def _acquire(self, pieces: Sequence[_Piece], user: Task | HashPass) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._fits(pieces))
            self._raise_failure()
            self._hold(pieces)
        if isinstance(user, HashPass):
            self._hasher.submit(self._hash, user, pieces[0])

    def _hash(self, hash_pass: HashPass, piece: _Piece) -> None:
        try:
            if not self._failure:
                hash_pass.update(piece.file.cached[piece.start, piece.stop].result())
        except Exception as error:
            self._failure = error
        finally:
            self._unpin([piece])

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _pieces_of(self, parts: Iterable[StoredTensor]) -> list[_Piece]:
        found: dict[_Piece, None] = {}
        for part in parts:
            pieces, (start, stop) = self._pieces.get(part.path, []), part.span
            first = bisect_right(pieces, start, key=lambda piece: piece.stop)
            found |= dict.fromkeys(pieces[first : bisect_left(pieces, stop, key=lambda piece: piece.start)])
        return list(found)

    def _unpin(self, pieces: Iterable[_Piece]) -> None:
        with self._changed:
            for piece in pieces:
                self._refcounts[piece] -= 1
                if not self._refcounts[piece]:
                    del self._refcounts[piece]
                    self._unused[piece] = None
                    self._used_bytes -= piece.stop - piece.start
            self._changed.notify_all()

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
    """Cut the whole file into pieces, so that none has both needed bytes and a large gap between them."""
    runs: list[list[int]] = []
    for start, stop in sorted(spans):
        if runs and start <= runs[-1][1] + _GAP_BYTES:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    for start, stop in pairwise((0, *chain(*runs), file.size)):
        yield from (_Piece(file, top, min(top + piece_bytes, stop)) for top in range(start, stop, piece_bytes))
