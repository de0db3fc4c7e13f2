"""Reading files that stay on the hub. Each is registered under a local path, and `opened` fetches its bytes.

Prefetching only saves requests: any byte that was not prefetched is requested when it is read.
"""

import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from quantkit.io.transport import CONNECTIONS, Repository

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_READ_AHEAD_BYTES = 1024

Span = tuple[int, int]


class RemoteFile:
    def __init__(self, repository: Repository, name: str, size: int) -> None:
        self.repository, self.name, self.size = repository, name, size
        self.held: dict[Span, Future[bytearray]] = {}  # byte ranges that are in memory or being fetched
        self._header_end = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.repository, self.name, self.size)

    def fetch(self, start: int, stop: int, cancelled: threading.Event | None = None) -> bytearray:
        return self.repository.fetch(self.name, self.size, start, stop, cancelled)

    def keep(self, start: int, stop: int) -> None:
        """Fetch a byte range now, and keep it in memory for as long as this object lives."""
        data: Future[bytearray] = Future()
        data.set_result(self.fetch(start, stop))
        self.held[start, stop] = data

    def read_into(self, offset: int, into: memoryview) -> None:
        while into:
            found = self._find(offset) or memoryview(self.fetch(offset, offset + len(into)))
            count = min(len(found), len(into))
            into[:count] = found[:count]
            offset, into = offset + count, into[count:]

    def read_some(self, offset: int, nbytes: int) -> memoryview:
        """Read up to `nbytes` for a header parser. The read-ahead grows with the length of the header so far."""
        if offset < self.size and not self._find(offset):
            in_header = offset == self._header_end
            stop = min(offset + max(nbytes + _READ_AHEAD_BYTES, in_header * offset // 2), self.size)
            self.keep(offset, stop)
            self._header_end = stop if in_header else self._header_end
        return (self._find(offset) or memoryview(b""))[:nbytes]

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_RawReader(self), _READ_AHEAD_BYTES)

    def _find(self, offset: int) -> memoryview | None:
        for (start, stop), data in self.held.copy().items():
            if start <= offset < stop:
                return memoryview(data.result())[offset - start :]
        return None


class _RawReader(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError("a seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read_some(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


_files: dict[str, RemoteFile] = {}


def find(path: str | os.PathLike[str]) -> RemoteFile | None:
    """Return the hub file that is registered under `path`, or None for an ordinary local file."""
    return _files.get(os.fspath(path)) if _files else None


@contextmanager
def standing_in(files: Mapping[str, RemoteFile]) -> Iterator[None]:
    """Register hub files under these local paths for the duration of the `with` block."""
    _files.update(files)
    try:
        yield
    finally:
        for path in files:
            _files.pop(path, None)


def in_parallel(
    request: Callable[[_Item], _Result], items: Iterable[_Item], threads: int = CONNECTIONS
) -> list[_Result]:
    pool = ThreadPoolExecutor(threads, "quantkit-hub")
    try:
        return list(pool.map(request, items))
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    finally:  # an interrupt does not wait for requests in flight
        pool.shutdown(wait=False, cancel_futures=True)


def fetch_ahead(ranges: Iterable[tuple[str, int, int]]) -> None:
    """Prefetch small (path, offset, length) ranges in parallel. Ranges of local files are skipped."""
    wanted = [(file, offset, offset + nbytes) for path, offset, nbytes in ranges if (file := find(path))]
    if wanted := [(file, start, stop) for file, start, stop in wanted if (start, stop) not in file.held]:
        in_parallel(lambda each: each[0].keep(*each[1:]), wanted)
