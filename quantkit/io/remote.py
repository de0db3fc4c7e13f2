"""Reading files that stay on the hub. Each is registered under a local path, and `opened` fetches its bytes.

huggingface_hub sends, authenticates and retries the HTTP requests, and this module checks the responses. Prefetching
only saves requests: any byte that was not prefetched is requested when it is read.
"""

import io
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import quote

from quantkit.core.errors import QuantkitError, UsageError

CONNECTIONS = 16
_MAX_STALLS = 6  # consecutive responses that add no bytes to a range
_UNCOMPRESSED = {"Accept-Encoding": "identity"}
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_READ_AHEAD_BYTES = 1024

Span = tuple[int, int]


class HubError(QuantkitError):
    """A request to the hub failed. That says nothing about the checkpoint, so it never becomes a finding."""


@dataclass(frozen=True)
class Repository:
    """A hub repository pinned to one commit, so that its files cannot change between requests."""

    repo_id: str
    commit: str
    endpoint: str
    token: str | None = field(repr=False)

    def fetch_size(self, name: str) -> int:
        """Request a file's size, which a mirror's listing may omit."""
        from huggingface_hub.utils import hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

        with self.translate_errors(name):
            response = http_backoff("HEAD", self._url(name), **_request_options(self.token))
            hf_raise_for_status(response)
            return int(response.headers["Content-Length"])

    def fetch(self, name: str, size: int, start: int, stop: int, cancelled: threading.Event | None = None) -> bytearray:
        """Fetch bytes [start, stop) of a file of `size` bytes. A response that breaks off is resumed where it ended."""
        from huggingface_hub.utils import hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

        data, done, stalls = bytearray(stop - start), 0, 0
        while done < len(data):
            first, before = start + done, done
            options = _request_options(self.token, Range=f"bytes={first}-{stop - 1}")
            with self.translate_errors(name), http_stream_backoff("GET", self._url(name), **options) as response:
                hf_raise_for_status(response)
                if response.status_code == 200 and len(data) == size:
                    done = 0  # the whole file is wanted, and this is the whole file
                self._check_response(response, name, start + done, stop, size)
                errors: list[Exception] = []
                for chunk in _until_error(response.iter_raw(), errors.append):
                    if cancelled and cancelled.is_set():
                        raise HubError(f"The download of {name} was cancelled.")
                    if done + len(chunk) > len(data):
                        raise self._bad_response(name, "more bytes than were asked for")
                    data[done : done + len(chunk)] = chunk
                    done += len(chunk)
                if response.status_code == 200 and done < size:  # this may be an error page, so discard it
                    if not errors:
                        raise self._bad_response(name, f"{done:,} bytes for a file of {size:,}")
                    done = 0
                if (stalls := 0 if done > before else stalls + 1) == _MAX_STALLS:
                    raise errors[0] if errors else EOFError("its responses are empty")
        return data

    def translate_errors(self, name: str) -> AbstractContextManager[None]:
        return _translate_errors(self.repo_id, self.commit, self.token, name)

    def _url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repo_id, name, revision=self.commit, endpoint=self.endpoint)

    def _check_response(self, response: Any, name: str, start: int, stop: int, size: int) -> None:
        expected, found = f"bytes {start}-{stop - 1}/{size}", response.headers.get("Content-Range")
        if response.status_code != 206 and stop - start < size:
            raise self._bad_response(name, "the whole file when a range was asked for")
        if response.status_code == 206 and found != expected:
            raise self._bad_response(name, f"{found} when {expected} were asked for")
        if (encoding := response.headers.get("Content-Encoding", "identity")) != "identity":
            raise self._bad_response(name, f"a response encoded as {encoding} when plain bytes were asked for")

    def _bad_response(self, name: str, what: str) -> HubError:
        return HubError(
            f"For {name} of {self.repo_id}, the server sent {what}. If a proxy or mirror is in between, bypass it; "
            f"or fetch the model with `hf download {self.repo_id}` and name its folder."
        )


def open_repository(repo_id: str, revision: str, token: str | None) -> tuple[Repository, dict[str, int | None]]:
    """Resolve a revision to its current commit, and list that commit's files with their sizes."""
    from huggingface_hub import constants, get_token
    from huggingface_hub.utils import hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

    token = token.strip() if token else None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    if token and not re.fullmatch(r"[!-~]+", token):  # or the HTTP library's error would leak it
        raise UsageError("The token holds spaces or other invalid characters. Copy it again.")
    # `HfApi.model_info` makes this request too, but never retries it.
    url = f"{constants.ENDPOINT}/api/models/{repo_id}/revision/{quote(revision, safe='')}"
    with _translate_errors(repo_id, revision, token, None):
        hf_raise_for_status(response := http_backoff("GET", url, params={"blobs": True}, **_request_options(token)))
        listing = response.json()
        commit, sizes = listing["sha"], {each["rfilename"]: each.get("size") for each in listing["siblings"]}
        if not re.fullmatch(r"[0-9a-f]{40,64}", commit):
            raise ValueError(f"{commit!r:.80} is not a commit hash")
        for name in sizes:
            if name.startswith("/") or ".." in PurePosixPath(name).parts or not name.isprintable():
                raise ValueError(f"it lists {name!a}, which is not a path inside a repository")
    return Repository(repo_id, commit, constants.ENDPOINT, token), sizes


def _request_options(token: str | None, **headers: str) -> dict[str, Any]:
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    return {
        "headers": build_hf_headers(token=token or False, library_name="quantkit") | _UNCOMPRESSED | headers,
        "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT,
        "follow_redirects": True,
    }


def _until_error(chunks: Iterator[bytes], on_error: Callable[[Exception], None]) -> Iterator[bytes]:
    try:
        yield from chunks
    except Exception as error:
        on_error(error)


@contextmanager
def _translate_errors(repo_id: str, revision: str, token: str | None, name: str | None) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    log_in = "run `hf auth login`, set HF_TOKEN or pass --token"
    try:
        yield
    except QuantkitError:
        raise
    except GatedRepoError:
        raise HubError(f"{repo_id} is gated. Accept its terms on the hub, then {log_in}.") from None
    except RevisionNotFoundError:
        raise HubError(f"{repo_id} has no branch, tag or commit {revision}. Check the spelling.") from None
    except RepositoryNotFoundError:
        raise HubError(
            f"{repo_id} is neither a path here nor a model on the hub. Check the spelling; "
            f"for a private model, {log_in}."
        ) from None
    except Exception as error:  # transport errors have no common base across huggingface_hub's releases
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        cause = re.sub(r"\?[^\s'\"]+", "", cause.replace(token, "…") if token else cause)  # CDN URLs are signed
        if name:
            refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
            remedy = "Check that the token may read it" if refused else "Try again"
            raise HubError(f"The hub did not serve {name} of {repo_id}: {cause}. {remedy}.") from None
        raise HubError(
            f"{repo_id} is not a path here, and the hub did not serve it: {cause}. "
            "To work offline, name a local folder, or set HF_HUB_OFFLINE=1 for a model in the cache."
        ) from None


class RemoteFile:
    def __init__(self, repository: Repository, name: str, size: int) -> None:
        self.repository, self.name, self.size = repository, name, size
        self.cached: dict[Span, Future[bytearray]] = {}  # byte ranges that are in memory or being fetched
        self._header_end = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.repository, self.name, self.size)

    def fetch(self, start: int, stop: int, cancelled: threading.Event | None = None) -> bytearray:
        return self.repository.fetch(self.name, self.size, start, stop, cancelled)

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


_files: dict[str, RemoteFile] = {}


def find(path: str | os.PathLike[str]) -> RemoteFile | None:
    """Return the hub file that is registered under `path`, or None for an ordinary local file."""
    return _files.get(os.fspath(path)) if _files else None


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
