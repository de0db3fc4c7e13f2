"""Fetching one byte range of a file on the hub, across broken connections and expired addresses."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from quantkit.io.remote.errors import HubError
from quantkit.io.remote.repository import Repository

_MAX_STALLS = 6  # consecutive responses that add no bytes to a range
_EXPIRED = (400, 401, 403, 410)  # CloudFront and S3 answer 403, and other stores the rest

Resolver = Callable[[str | None], str]
"""Returns the address of a file. It takes the address that was refused, or None the first time."""


class RangeClient:
    """Fetches ranges of one file from any thread. The file is resolved once, and again when its address expires."""

    def __init__(self, repository: Repository, name: str, size: int, resolve: Resolver | None = None) -> None:
        self._repository, self._name, self._size = repository, name, size
        self._resolve = resolve or (lambda refused: repository.resolve(name))
        self._address: str | None = None
        self._failure: HubError | None = None
        self._lock = threading.Lock()

    def address(self, refused: str | None) -> str:
        """Return the current address, or a new one if that is the one that was `refused`."""
        earlier_failure = self._failure
        with self._lock:
            if self._failure and self._failure is not earlier_failure:  # waiting threads do not each retry in turn
                raise self._failure
            if self._address is None or self._address == refused:
                try:
                    self._address = self._resolve(refused)
                except HubError as error:
                    self._failure = error
                    raise
            return self._address

    def fetch(self, start: int, stop: int, cancelled: threading.Event | None) -> bytearray:
        """Fetch bytes [start, stop). A response that breaks off is resumed where it ended."""
        from huggingface_hub.utils import hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

        data, done, stalls, refused = bytearray(stop - start), 0, 0, None
        while done < len(data):
            url, before = self.address(refused), done
            options = self._repository.options_for(url, Range=f"bytes={start + done}-{stop - 1}")
            with self._repository.translate_errors(self._name), http_stream_backoff("GET", url, **options) as response:
                refused = url if response.status_code in _EXPIRED else None
                errors: list[Exception] = []
                if not refused or stalls + 1 == _MAX_STALLS:
                    hf_raise_for_status(response)
                    done = self._receive(response, data, start, done, errors, cancelled)
                if (stalls := 0 if done > before else stalls + 1) == _MAX_STALLS:
                    raise errors[0] if errors else EOFError("its responses are empty")
        return data

    def _receive(
        self,
        response: Any,
        data: bytearray,
        start: int,
        done: int,
        errors: list[Exception],
        cancelled: threading.Event | None,
    ) -> int:
        """Copy a response into `data`, of which `done` bytes are filled. Return the new count, and add to `errors`."""
        if response.status_code == 200 and len(data) == self._size:
            done = 0  # the whole file is wanted, and this is the whole file
        self._check_headers(response, start + done, start + len(data))
        for chunk in _until_error(response.iter_raw(), errors.append):
            if cancelled and cancelled.is_set():
                raise HubError(f"The download of {self._name} was cancelled.")
            if done + len(chunk) > len(data):
                raise self._bad_response("more bytes than were asked for")
            data[done : done + len(chunk)] = chunk
            done += len(chunk)
        if response.status_code == 200 and done < self._size:  # this may be an error page, so discard it
            if not errors:
                raise self._bad_response(f"{done:,} bytes for a file of {self._size:,}")
            return 0
        return done

    def _check_headers(self, response: Any, start: int, stop: int) -> None:
        expected, found = f"bytes {start}-{stop - 1}/{self._size}", response.headers.get("Content-Range")
        if response.status_code != 206 and stop - start < self._size:
            raise self._bad_response("the whole file when a range was asked for")
        if response.status_code == 206 and found != expected:
            raise self._bad_response(f"{found} when {expected} were asked for")
        if (encoding := response.headers.get("Content-Encoding", "identity")) != "identity":
            raise self._bad_response(f"a response encoded as {encoding} when plain bytes were asked for")

    def _bad_response(self, what: str) -> HubError:
        repo_id = self._repository.repo_id
        return HubError(
            f"For {self._name} of {repo_id}, the server sent {what}. If a proxy or mirror is in between, bypass it; "
            f"or fetch the model with `hf download {repo_id}` and name its folder."
        )


def _until_error(chunks: Iterator[bytes], on_error: Callable[[Exception], None]) -> Iterator[bytes]:
    try:
        yield from chunks
    except Exception as error:
        on_error(error)
