"""Requests to a hub repository: listing its files, and resolving a file to the address that serves its bytes.

huggingface_hub sends the requests and retries them. After a 429 it waits for as long as the hub's headers say.
"""

import logging
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from quantkit.core.errors import UsageError
from quantkit.io.remote.errors import hide_signatures, translate_errors

RETRIES = 5
_MAX_REDIRECTS = 10
_SHA256, _SHA1 = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9a-f]{40}")


class FileInfo(NamedTuple):
    size: int | None
    """A mirror's listing may omit it."""
    hash: str | None
    """The SHA-256 of a file in Git LFS or Xet, or else the SHA-1 of its Git blob. None if the server gives neither."""


@dataclass(frozen=True)
class Repository:
    """A hub repository pinned to one commit, so that its files cannot change between requests."""

    repo_id: str
    commit: str
    endpoint: str
    token: str | None = field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """The token never leaves this process. A process that unpickles a repository uses its own login."""
        return _with_own_token, (self.repo_id, self.commit, self.endpoint)

    def resolve(self, name: str) -> str:
        """Return the address that serves a file. For a large file it is signed, on another host, and expires."""
        url = self._url(name)
        with self.translate_errors(name):
            for _ in range(_MAX_REDIRECTS):  # the hub redirects to itself for a renamed repository and for small files
                # An address that is resolved with a Range header may be signed for that range alone.
                response = _request("HEAD", url, self.options_for(url) | {"follow_redirects": False})
                if not response.has_redirect_location:
                    return url
                url = urljoin(url, response.headers["Location"])
                if not self.is_on_hub(url):
                    return url
            raise ValueError("it redirects in a circle")

    def describe(self, name: str) -> FileInfo:
        """Request the size and hash of a file that the listing gave neither for."""
        with self.translate_errors(name):
            response = _request("HEAD", url := self._url(name), self.options_for(url))
            linked = [each.headers.get("X-Linked-ETag", "").strip('"') for each in (*response.history, response)]
            return FileInfo(int(response.headers["Content-Length"]), next(filter(_SHA256.fullmatch, linked), None))

    def is_on_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]

    def options_for(self, url: str, **headers: str) -> dict[str, Any]:
        """Return a request's options. Only the hub gets the token, and httpx drops it at a redirect to another host."""
        return _options(self.token if self.is_on_hub(url) else None, headers)

    def translate_errors(self, name: str) -> AbstractContextManager[None]:
        return translate_errors(self.repo_id, self.commit, self.token, name)

    def _url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repo_id, name, revision=self.commit, endpoint=self.endpoint)


class Listing(NamedTuple):
    repository: Repository
    files: dict[str, FileInfo]


def open_repository(repo_id: str, revision: str, token: str | None, retries: int = RETRIES) -> Listing:
    """Resolve a revision to its current commit, and list that commit's files."""
    from huggingface_hub import constants

    token = _checked_token(token)
    # `HfApi.model_info` makes this request too, but never retries it.
    url = f"{constants.ENDPOINT}/api/models/{repo_id}/revision/{quote(revision, safe='')}"
    with translate_errors(repo_id, revision, token, None):
        found = _request("GET", url, _options(token, {}) | {"params": {"blobs": True}, "max_retries": retries}).json()
        commit, files = found["sha"], {each["rfilename"]: _file_info(each) for each in found["siblings"]}
        if not re.fullmatch(r"[0-9a-f]{40,64}", commit):
            raise ValueError(f"{commit!r:.80} is not a commit hash")
        for name in files:
            if name.startswith("/") or ".." in PurePosixPath(name).parts or not name.isprintable():
                raise ValueError(f"it lists {name!a}, which is not a path inside a repository")
    return Listing(Repository(repo_id, commit, constants.ENDPOINT, token), files)


def _file_info(entry: Mapping[str, Any]) -> FileInfo:
    """The blob of a file in Git LFS is only its pointer, so its `blobId` says nothing about the content."""
    pattern, hash = (_SHA256, lfs.get("sha256")) if (lfs := entry.get("lfs")) else (_SHA1, entry.get("blobId"))
    return FileInfo(entry.get("size"), hash if pattern.fullmatch(hash or "") else None)


def _with_own_token(repo_id: str, commit: str, endpoint: str) -> Repository:
    return Repository(repo_id, commit, endpoint, _checked_token(None))


def _checked_token(given: str | None) -> str | None:
    from huggingface_hub import constants, get_token

    token = given.strip() if given else None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    if token and not re.fullmatch(r"[!-~]+", token):  # or the HTTP library's error would leak it
        raise UsageError("The token holds spaces or other invalid characters. Copy it again.")
    return token


def _request(method: Any, url: str, options: Mapping[str, Any]) -> Any:
    from huggingface_hub.utils import hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

    hf_raise_for_status(response := http_backoff(method, url, **options))
    return response


def _options(token: str | None, headers: Mapping[str, str]) -> dict[str, Any]:
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, http_backoff  # type: ignore[attr-defined]

    logging.getLogger(http_backoff.__module__).addFilter(hide_signatures)  # adding it again has no effect
    common = build_hf_headers(token=token or False, library_name="quantkit")
    return {
        "headers": {**common, "Accept-Encoding": "identity", **headers},
        "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT,
        "follow_redirects": True,
    }
