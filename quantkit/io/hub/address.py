"""Parsing a hub id, OWNER/MODEL[:GGUF_FILE][@REVISION], and choosing the files that it refers to."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from quantkit.core.checkpoint import Omission
from quantkit.core.errors import CheckpointError, UsageError
from quantkit.io.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from quantkit.io.inventory import Inventory, is_hidden, take_inventory
from quantkit.io.unreadable import PROJECTOR, no_weights_error, unsupported_kind

_NAME = r"\w[\w.-]*"
_ADDRESS = re.compile(
    rf"(?P<repo>{_NAME}(/{_NAME})?)(/(?P<path>[^@:]+\.gguf)|:(?P<file>[^@:]+))?(@(?P<revision>[\w./+-]+))?", re.I
)
_LINK = re.compile(rf"((https?://)?(huggingface|hf)\.co|hf:/)/(?P<repo>{_NAME}/{_NAME})|\w+://")
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_DRAFT = re.compile(r"(mtp|eagle3|dflash|dspark)-[^/]*\.gguf$")  # in lower case only, as in llama.cpp
_MAX_LISTED = 12


class Address(NamedTuple):
    repo_id: str
    file: str | None  # a GGUF file's path in the repository, or a word in its name such as Q4_K_M
    revision: str


def parse_address(text: str, revision: str | None) -> Address | None:
    """Parse a hub id. Return None if `text` looks more like a mistyped path."""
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
        raise UsageError(f"{revision!r} is not a valid branch, tag or commit.")
    return Address(match["repo"], match["path"] or match["file"], revision)


def _choose_gguf(address: Address, names: Collection[str]) -> list[str]:
    """Return the requested GGUF file, or all its parts. Empty if no file was named and there is no GGUF model."""
    models: dict[str, list[str]] = {}
    for name in sorted(name for name in names if name.lower().endswith(".gguf")):
        models.setdefault(_PART.sub(r"-\1", name), []).append(name)
    if named := [parts for parts in models.values() if address.file in parts]:
        return named[0]
    choices = [parts for parts in models.values() if not unsupported_kind(parts[0])]
    word = re.compile(rf"(^|[-./_]){re.escape(address.file or '')}([-./]|$)", re.IGNORECASE)
    # llama.cpp never takes a draft model for speculative decoding as the model. Its full name still selects one here.
    main = [parts for parts in choices if not _DRAFT.search(parts[0])]
    matching = [parts for parts in main if word.search(parts[0])] if address.file else main
    if len(matching) == 1:
        return matching[0]
    if not choices and not address.file:
        return []
    if not choices:
        raise CheckpointError(f"{address.repo_id} has no GGUF model, so nothing matches {address.file}. Omit it.")
    firsts = [parts[0] for parts in matching or choices]
    listed = ", ".join(firsts[:_MAX_LISTED]) + (f" and {len(firsts) - _MAX_LISTED} more" * (len(firsts) > _MAX_LISTED))
    fault = f"has {len(matching)} GGUF models to choose from" if matching else f"has no GGUF model {address.file}"
    fault = fault if main else "has only GGUF files that are named like draft models for speculative decoding"
    raise CheckpointError(f"{address.repo_id} {fault}. Name one, as in {address.repo_id}:{firsts[0]}, of {listed}.")


class Selection(NamedTuple):
    inventory: Inventory
    weights: list[str]  # the shards or GGUF parts that exist in the repository
    others: list[str]  # the config, the index and the side files
    entry: str = ""  # the GGUF file to open; empty to open the folder

    @property
    def is_complete(self) -> bool:
        """Whether every shard or GGUF part exists."""
        part = _PART.search(self.entry)
        return len(self.weights) >= (int(part[1]) if part else len(self.inventory.shards))


def select(address: Address, names: Collection[str], fetch: Callable[[str], Path]) -> Selection:
    """Choose the files to fetch: one set of weights with its side files, or else one GGUF model."""
    visible = set(filter(_is_visible, names))
    inventory = Inventory([], None, [], []) if address.file else take_inventory(visible, fetch)
    if inventory.shards:
        others = [name for name in (CONFIG, inventory.index_file, *inventory.side_files) if name and name in visible]
        others += [ADAPTER_CONFIG] * (inventory.shards[0] in ADAPTER_WEIGHTS)
        return Selection(inventory, [name for name in inventory.shards if name in visible], others)
    if parts := _choose_gguf(address, visible):
        reason = "from a hub id, only the language model is read, without its projector"
        projectors = [Omission(name, reason) for name in sorted(visible) if re.search(PROJECTOR, name, re.IGNORECASE)]
        return Selection(Inventory([], None, [], projectors), parts, [], parts[0])
    raise no_weights_error(address.repo_id, inventory, is_hub_id=True)


def _is_visible(name: str) -> bool:
    *folders, file = name.split("/")
    return not (is_hidden(file, False) or any(is_hidden(folder, True) for folder in folders))
