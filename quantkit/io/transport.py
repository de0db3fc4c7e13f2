"""HTTP requests to the hub. huggingface_hub sends, authenticates and retries them; this module checks the responses."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from quantkit.core.errors import QuantkitError, UsageError

CONNECTIONS = 16
_MAX_STALLS = 6  # consecutive responses that add no bytes to a range
_UNCOMPRESSED = {"Accept-Encoding": "identity"}


class NotServed(QuantkitError):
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
                        raise NotServed(f"The download of {name} was cancelled.")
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

    def _bad_response(self, name: str, what: str) -> NotServed:
        return NotServed(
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
        raise NotServed(f"{repo_id} is gated. Accept its terms on the hub, then {log_in}.") from None
    except RevisionNotFoundError:
        raise NotServed(f"{repo_id} has no branch, tag or commit {revision}. Check the spelling.") from None
    except RepositoryNotFoundError:
        raise NotServed(
            f"{repo_id} is neither a path here nor a model on the hub. Check the spelling; "
            f"for a private model, {log_in}."
        ) from None
    except Exception as error:  # transport errors have no common base across huggingface_hub's releases
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        cause = re.sub(r"\?[^\s'\"]+", "", cause.replace(token, "…") if token else cause)  # CDN URLs are signed
        if name:
            refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
            remedy = "Check that the token may read it" if refused else "Try again"
            raise NotServed(f"The hub did not serve {name} of {repo_id}: {cause}. {remedy}.") from None
        raise NotServed(
            f"{repo_id} is not a path here, and the hub did not serve it: {cause}. "
            "To work offline, name a local folder, or set HF_HUB_OFFLINE=1 for a model in the cache."
        ) from None
