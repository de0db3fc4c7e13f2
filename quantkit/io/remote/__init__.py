"""Reading files that stay on the hub. Each is registered under a local path, and `opened` fetches its bytes."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from quantkit.io.remote.file import RemoteFile as RemoteFile

CONNECTIONS = 16
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_files: dict[str, RemoteFile] = {}


def find(path: str | os.PathLike[str]) -> RemoteFile | None:
    """Return the hub file that is registered under `path`, or None for an ordinary local file."""
    return _files.get(os.fspath(path)) if _files else None


def files_to_verify(read: Iterable[RemoteFile]) -> dict[str, RemoteFile]:
    """Return the files that keep receipts, in the source that `read` belong to. Of some, only the header is read."""
    sources = {id(file.repository) for file in read}  # two conversions in one process may have equal repositories
    return {path: file for path, file in _files.copy().items() if file.receipts and id(file.repository) in sources}


@contextmanager
def register_files(files: Mapping[str, RemoteFile]) -> Iterator[None]:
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


def prefetch_ranges(ranges: Iterable[tuple[str, int, int]]) -> None:
    """Prefetch small (path, offset, length) ranges in parallel. Ranges of local files are skipped."""
    wanted = [(file, offset, offset + nbytes) for path, offset, nbytes in ranges if (file := find(path))]
    if wanted := [(file, start, stop) for file, start, stop in wanted if (start, stop) not in file.cached]:
        in_parallel(lambda each: each[0].keep(*each[1:]), wanted)
