"""The errors of requests to the hub, with messages that name the cause and the way out."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quantkit.core.errors import CheckpointError, QuantkitError

_LOG_IN = "run `hf auth login`, set HF_TOKEN or pass --token"
_QUERY = re.compile(r"\?[^\s'\"]+")


class HubError(QuantkitError):
    """A request to the hub failed. That says nothing about the checkpoint, so it never becomes a finding."""


class HubUnavailable(HubError):
    """The hub did not answer, or answered that it is overloaded or broken."""


class CorruptDownload(CheckpointError):
    """The bytes that arrived are not those of the file on the hub, so no work that was based on them may be kept."""


def corrupt_download(repo_id: str, name: str) -> CorruptDownload:
    return CorruptDownload(
        f"The bytes received for {name} of {repo_id} do not match the file's hash on the hub, so they were discarded. "
        "Try again. If it happens again, bypass any proxy or mirror in between."
    )


def hide_signatures(record: logging.LogRecord) -> bool:
    """A logging filter. huggingface_hub logs each URL that it retries, and a signed URL is a credential."""
    record.msg, record.args = _QUERY.sub("", record.getMessage()), ()
    return True


@contextmanager
def translate_errors(repo_id: str, revision: str, token: str | None, name: str | None) -> Iterator[None]:
    """Raise any failure as a `HubError`. `name` is the file that was asked for, or None for the list of files."""
    try:
        yield
    except QuantkitError:
        raise
    except Exception as error:  # transport errors have no common base across huggingface_hub's releases
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        status = None if response is None else response.status_code
        kind = HubUnavailable if status is None or status in (408, 429) or status >= 500 else HubError
        if response is not None and (refusal := _explain_refusal(response, repo_id, revision, token)):
            raise kind(refusal) from None
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        cause = _QUERY.sub("", cause.replace(token, "…") if token else cause)
        if name:
            remedy = "Check that the token may read it" if status in (401, 403) else "Try again"
            raise kind(f"The hub did not serve {name} of {repo_id}: {cause}. {remedy}.") from None
        raise kind(f"{repo_id} is not a path here, and the hub did not serve it: {cause}.") from None


def _explain_refusal(response: Any, repo_id: str, revision: str, token: str | None) -> str | None:
    """The hub answers 401 if it does not know who asks, and 403 or 404 if it does and that account has no access."""
    from huggingface_hub import constants

    status, code = response.status_code, response.headers.get("X-Error-Code")
    page, tokens = f"{constants.ENDPOINT}/{repo_id}", f"{constants.ENDPOINT}/settings/tokens"
    if not str(response.url).startswith(f"{constants.ENDPOINT}/"):  # the host of a signed address knows no tokens
        return None
    if status == 429:
        others = "" if token else f" Users who are logged in have a higher limit: {_LOG_IN}."
        return f"The hub keeps refusing requests for {repo_id} because of its rate limit. Try again later.{others}"
    if code == "RevisionNotFound":
        return f"{repo_id} has no branch, tag or commit {revision}. {page}/tree/main shows those that it has."
    if not token:
        if code == "GatedRepo":
            return f"{repo_id} is gated, and no token was found. Accept its terms at {page}, then {_LOG_IN}."
        if status == 401 or code == "RepoNotFound":
            return (
                f"{repo_id} is neither a path here nor a public model on the hub. Check the spelling; "
                f"for a private model, {_LOG_IN}."
            )
        return None
    which = f"the token from {_origin_of(token)}"
    if status == 401:
        return (
            f"The hub does not accept {which}, so it refused {repo_id}. The token may be mistyped, expired or "
            f"revoked. Replace it with a new one from {tokens}."
        )
    if code == "GatedRepo":
        return (
            f"{repo_id} is gated, and the account of {which} has no access yet. Accept the terms at {page}, and "
            "wait for approval if its authors review requests."
        )
    if code == "RepoNotFound":
        return (
            f"{repo_id} is neither a path here nor a model that {which} can see. Check the spelling; "
            "for a private model, use a token that may read it."
        )
    if status == 403:
        reason = response.headers.get("X-Error-Message", "it gave no reason").rstrip(".")
        return f"The hub does not let {which} read {repo_id}: {reason}. Check the token's permissions at {tokens}."
    return None


def _origin_of(token: str) -> str:
    from huggingface_hub import get_token

    if token == os.environ.get("HF_TOKEN", "").strip():
        return "HF_TOKEN"
    return "`hf auth login`" if token == get_token() else "--token"
