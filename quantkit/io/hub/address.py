"""How a model on the hub is named: OWNER/MODEL, then :FILE for one GGUF file, then @REVISION."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from quantkit.core.errors import CheckpointError, UsageError
from quantkit.io.unreadable import other_kind

_NAME = r"\w[\w.-]*"
_ADDRESS = re.compile(
    rf"(?P<repo>{_NAME}(/{_NAME})?)(/(?P<path>[^@:]+\.gguf)|:(?P<file>[^@:]+))?(@(?P<revision>[\w./+-]+))?", re.I
)
_LINK = re.compile(rf"((https?://)?(huggingface|hf)\.co|hf:/)/(?P<repo>{_NAME}/{_NAME})|\w+://")
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_MOST_NAMES = 12


class Address(NamedTuple):
    repo_id: str
    file: str | None
    """A GGUF file's path in the repository, or a word of its name such as Q4_K_M."""
    revision: str


def parse_address(text: str, revision: str | None) -> Address | None:
    """None if `text` is shaped like a mistyped path rather than like a hub id."""
    if link := _LINK.match(text):
        raise UsageError(f"{text} is a link. Name a local path, or a hub id such as {link['repo'] or 'OWNER/MODEL'}.")
    if not (match := _ADDRESS.fullmatch(text)):
        return None
    owner, slash, _ = match["repo"].partition("/")
    if match["repo"].endswith((".safetensors", ".gguf", ".bin")) or (slash and Path(owner).is_dir()):
        return None
    if revision and match["revision"] not in (None, revision):
        raise UsageError(f"{text} names a revision, and --revision names another, {revision}. Give one.")
    revision = revision or match["revision"] or "main"
    if ".." in revision or revision.startswith("/"):
        raise UsageError(f"{revision!r} is no branch, tag or commit.")
    return Address(match["repo"], match["path"] or match["file"], revision)


def choose_gguf(address: Address, names: Collection[str]) -> list[str]:
    """The file that is meant, or all its parts. Nothing if the repository has no GGUF model and none was named."""
    models: dict[str, list[str]] = {}
    for name in sorted(name for name in names if name.lower().endswith(".gguf")):
        models.setdefault(_PART.sub(r"-\1", name), []).append(name)
    if named := [parts for parts in models.values() if address.file in parts]:
        return named[0]
    choices = [parts for parts in models.values() if not other_kind(parts[0])]
    word = re.compile(rf"(^|[-./_]){re.escape(address.file or '')}([-./]|$)", re.IGNORECASE)
    matching = [parts for parts in choices if word.search(parts[0])] if address.file else choices
    if len(matching) == 1:
        return matching[0]
    if not choices and not address.file:
        return []
    if not choices:
        raise CheckpointError(f"{address.repo_id} has no GGUF model, so {address.file} names none. Leave that out.")
    firsts = [parts[0] for parts in matching or choices]
    listed = ", ".join(firsts[:_MOST_NAMES]) + (f" and {len(firsts) - _MOST_NAMES} more" * (len(firsts) > _MOST_NAMES))
    fault = f"has {len(matching)} GGUF models to choose from" if matching else f"has no GGUF file {address.file}"
    raise CheckpointError(f"{address.repo_id} {fault}. Name one, as in {address.repo_id}:{firsts[0]}, of {listed}.")
