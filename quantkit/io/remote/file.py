"""A file on the hub that reads like a local one. Any byte that was not prefetched is requested when it is read."""

import io
import os
import threading
from concurrent.futures import Future
from typing import Any

from quantkit.io.remote.ranges import RangeClient, Resolver
from quantkit.io.remote.receipts import Receipts, Span
from quantkit.io.remote.repository import Repository

_READ_AHEAD_BYTES = 1024


class RemoteFile:
    def __init__(
        self, repository: Repository, name: str, size: int, hash: str | None, resolve: Resolver | None = None
    ) -> None:
        """With a `hash`, each fetch leaves a receipt. `resolve` takes the place of asking the hub for the address."""
        self.repository, self.name, self.size, self.hash = repository, name, size, hash
        self.client = RangeClient(repository, name, size, resolve)
        self.receipts = Receipts(repository.repo_id, name, size, hash) if hash else None
        self.cached: dict[Span, Future[bytearray]] = {}  # byte ranges that are in memory or being fetched
        self._header_end = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.repository, self.name, self.size, self.hash)

    def fetch(self, start: int, stop: int, cancelled: threading.Event | None = None) -> bytearray:
        data = self.client.fetch(start, stop, cancelled)
        if self.receipts and data:
            self.receipts.record(start, data)
        return data

    def keep(self, start: int, stop: int) -> None:
        """Fetch a byte range now, and keep it in memory for as long as this object lives."""
        data: Future[bytearray] = Future()
        data.set_result(self.fetch(start, stop))
        self.cached[start, stop] = data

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
        for (start, stop), data in self.cached.copy().items():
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
