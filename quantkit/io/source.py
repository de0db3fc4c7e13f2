"""Resolving the SRC argument, a path or a hub id, to a `Source` that formats can detect and open."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from quantkit.core.checkpoint import Json, Omission
from quantkit.core.errors import CheckpointError, Finding, UsageError, refuse
from quantkit.core.names import listed, some_of
from quantkit.core.reports import FrozenModel
from quantkit.io import remote
from quantkit.io.adapter import AdapterConfig, read_adapter_config
from quantkit.io.containers.shards import Shards, read_shards
from quantkit.io.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, QUANTIZATION_CONFIG, as_path, opened
from quantkit.io.hub import cache
from quantkit.io.hub.address import Address, Selection, parse_address, select
from quantkit.io.hub.mirror import mirrored
from quantkit.io.inventory import Inventory, is_hidden, take_inventory
from quantkit.io.json_files import read_json
from quantkit.io.remote.errors import HubError, HubUnavailable
from quantkit.io.remote.repository import RETRIES, Listing, open_repository
from quantkit.io.side_files import is_optional
from quantkit.io.unreadable import adapter_error, unsupported_kind

_Report = TypeVar("_Report", bound=FrozenModel)
_BLOB = re.compile(r"/blobs/[0-9a-f]+$")  # in the Hugging Face cache
_SNAPSHOT = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/[0-9a-f]+$")
# A path without this suffix is the file's store: its folder, above any that DVC or git-annex names after a hash.
_PLACE_IN_STORE = re.compile(r"((?:/\w\w)*(?:/[^/]*[0-9a-f]{30}[^/]*)+)$|/[^/]*$")


@dataclass(frozen=True)
class Source:
    path: Path
    """The absolute path of the folder or the single file."""
    name: str
    """The origin that an output records: a hub id with its commit, or the path's last component."""
    inventory: Inventory
    mirror: Path | None = None
    """The temporary folder that contains `path` when the weights stay on the hub. Read such files with `opened`."""
    offline: bool = False
    """Whether a hub id was read from the local cache, which may hold only some of the repository's files."""
    unverified: bool = False
    """Whether the weights are streamed from a server that gives no hashes to verify them against."""
    adapter: Source | None = None
    """A PEFT adapter that is merged into this model."""
    warnings: tuple[str, ...] = ()
    """What the user should know about how this source, or its adapter, was fetched."""

    @property
    def is_adapter(self) -> bool:
        return any(name in ADAPTER_WEIGHTS for name in self.inventory.shards)

    @cached_property
    def adapter_config(self) -> AdapterConfig:
        return read_adapter_config(self.folder / ADAPTER_CONFIG)

    @property
    def namesake(self) -> Source:
        """The source that the model is named after: a merged model is no longer its base."""
        return self.adapter or self

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def model_name(self) -> str:
        """`name` without the owner, commit, file extension and part number."""
        if self.is_adapter and not self.path.is_dir():
            return self.folder.resolve().name
        is_snapshot = self.path.is_dir() and "/" not in self.name  # a folder in the cache is named after its commit
        name = ((is_snapshot and self.hub_id) or self.name.partition("@")[0]).rpartition("/")[2]
        return re.sub(r"(-\d{5}-of-\d{5})?\.(gguf|safetensors|bin)$", "", name) or "model"

    @property
    def hub_id(self) -> str | None:
        """OWNER/MODEL, if the source was named by it or lies in the Hugging Face cache."""
        if "/" in self.name:
            return "/".join(self.name.partition("@")[0].split("/")[:2])
        return "/".join(match.groups()) if (match := _SNAPSHOT.search(self.folder.resolve().as_posix())) else None

    @property
    def metadata_files(self) -> set[Path]:
        """The paths of config.json and the shard index, which `Checkpoint.files` does not include."""
        names = (CONFIG, self.inventory.index_file) if self.inventory.shards else ()
        return {self.folder / name for name in names if name} | (
            {self.adapter.folder / ADAPTER_CONFIG} if self.adapter else set()
        )

    @cached_property
    def config(self) -> Json:
        """The content of config.json. Empty if there is none, or if the source is a file in another format."""
        path = self.folder / CONFIG  # beside a GGUF file, it belongs to another model
        return read_json(path) if os.path.lexists(path) and (self.inventory.shards or self.path.is_dir()) else {}

    @cached_property
    def shards(self) -> Shards:
        """The headers of the safetensors or .bin files."""
        return read_shards(self.folder, self.inventory.shards, self.inventory.weight_map, self.inventory.index_file)

    def with_hub_paths(self, report: _Report) -> _Report:
        """Return the report with temporary local paths replaced by the files' names on the hub."""
        return report.model_validate(_strip_prefix(f"{self.mirror}/", report.model_dump())) if self.mirror else report


def resolve(src: str | os.PathLike[str], revision: str | None = None, token: str | None = None) -> Source:
    """Resolve a folder, a file or a hub id. A hub id is downloaded into the cache."""
    with open_source(src, revision, token, download=True) as source:
        return source


@contextmanager
def open_source(
    src: str | os.PathLike[str],
    revision: str | None = None,
    token: str | None = None,
    *,
    download: bool = False,
    for_conversion: bool = False,
) -> Iterator[Source]:
    """Like `resolve`, but unless `download` is set, weights stay on the hub and are fetched as they are read.

    `for_conversion` fetches all the side files up front, and has what is fetched verified against the hub's hashes.
    """
    if not (address := hub_address(src, revision)):
        yield _from_path(as_path(src, "SRC"))
        return
    try:
        if isinstance(found := _list_or_find_cached(address, token), Source):
            yield found
        elif download:
            yield _from_hub(address, found.repository.commit, *cache.download(address, found))
        else:
            yield from _stream(address, found, for_conversion)
    except HubError as error:
        raise CheckpointError(str(error)) from None


def _list_or_find_cached(address: Address, token: str | None) -> Listing | Source:
    """Ask the hub for the model's files. If it is unavailable or HF_HUB_OFFLINE is set, return the cached model."""
    cached = _from_cache(address)
    if cache.is_offline():
        if isinstance(cached, Source):
            return cached
        raise CheckpointError(
            f"{address.repo_id} is not a path here, and HF_HUB_OFFLINE is set. {cached} "
            "Unset HF_HUB_OFFLINE, or name a local folder."
        )
    if isinstance(cached, Source):
        cached = _doubt_about(cached, address) or cached
    try:
        return open_repository(address.repo_id, address.revision, token, 1 if isinstance(cached, Source) else RETRIES)
    except HubUnavailable as error:
        if isinstance(cached, str):
            raise HubError(f"{error} {cached} Try again when the hub answers, or name a local folder.") from None
        warning = f"The hub is unavailable, so {cached.name} was read from the cache. The hub may have a newer commit."
        return replace(cached, warnings=(warning,))


def _from_cache(address: Address) -> Source | str:
    """Return the cached model, or a sentence that says what the cache lacks."""
    if not (folder := cache.cached_snapshot(address)):
        return f"The cache lacks its revision {address.revision}."
    try:
        selection = select(address, _list_files(folder), folder.joinpath)
    except CheckpointError as error:  # other tools cache single files, such as a config or one GGUF file of many
        return f"In the cache, {error}"
    if not selection.is_complete:
        return "The cache has only some of its weights."
    return replace(_from_hub(address, folder.name, folder, selection), offline=True)


def _doubt_about(cached: Source, address: Address) -> str | None:
    """Say why a cached model may not be what the hub would give, since other tools cache only the files they use."""
    if not (cached.inventory.shards or address.file):
        return f"The cache has one of its GGUF files. To use that, name it as {address.repo_id}:{cached.path.name}."
    if cached.is_adapter and "tokenizer_config.json" not in cached.inventory.side_files:
        return (
            "The cache has the adapter's weights, but not any tokenizer or chat template that it may have. "
            "If it has none, set HF_HUB_OFFLINE=1."
        )
    return None


def _stream(address: Address, listing: Listing, for_conversion: bool) -> Iterator[Source]:
    with mirrored(address, listing, for_conversion) as (root, folder, selection):
        source = replace(_from_hub(address, listing.repository.commit, folder, selection), mirror=root)
        unhashed = [name for name in selection.weights if (file := remote.find(folder / name)) and not file.hash]
        if for_conversion and unhashed:
            warning = f"The server gives no hash for {some_of(unhashed)}, so the streamed bytes were not verified."
            source = replace(source, unverified=True, warnings=(warning,))
        try:
            yield source
        except CheckpointError as error:
            error.args = _strip_prefix(f"{root}/", error.args)
            error.findings = [Finding(*_strip_prefix(f"{root}/", tuple(each))) for each in error.findings]
            raise


def hub_address(src: str | os.PathLike[str], revision: str | None) -> Address | None:
    """Parse `src` as a hub id. Return None if it is an existing path, which takes precedence."""
    if os.path.exists(as_path(src, "SRC")):
        if revision:
            raise UsageError(f"--revision is for a hub id, and {src} is a path here. Leave it out.")
        return None
    if isinstance(src, str) and (address := parse_address(src, revision)):
        return address
    raise CheckpointError(f"{src} does not exist. Name a folder, a file of weights, or a hub id.")


def _from_hub(address: Address, commit: str, folder: Path, selection: Selection) -> Source:
    name = f"{address.repo_id}/{selection.entry}".rstrip("/")
    return Source(folder / selection.entry, f"{name}@{commit}", selection.inventory)


def _strip_prefix(prefix: str, data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _strip_prefix(prefix, value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(_strip_prefix(prefix, each) for each in data)
    return data.replace(prefix, "") if isinstance(data, str) else data


def _from_path(path: Path) -> Source:
    if path.is_dir():
        return Source(path, path.resolve().name, _local_inventory(path, _list_files(path)))
    with opened(path) as (file, _):  # refuses a pipe or a Git LFS pointer before any format reads it
        is_pickled = path.suffix == ".bin" and file.read(4) != b"GGUF" and not unsupported_kind(path.name)
    has_adapter_config = (path.parent / ADAPTER_CONFIG).exists()
    if path.name.startswith("adapter_model.") and not (has_adapter_config and path.name in ADAPTER_WEIGHTS):
        raise adapter_error(path)
    if path.suffix != ".safetensors" and not is_pickled:
        return Source(path, path.name, Inventory([], None, [], []))
    # Without a config beside it, the file's neighbours are not known to belong to the model.
    names = _list_files(path.parent) if has_adapter_config or (path.parent / CONFIG).exists() else {path.name}
    return Source(path, path.name, _local_inventory(path.parent, names, only=path.name))


def _local_inventory(folder: Path, names: set[str], only: str | None = None) -> Inventory:
    """Take the inventory, and follow only the symlinks that lead to the model's own files."""
    inventory = take_inventory(names, folder.joinpath, only)
    linked_folders = {name for name in inventory.side_files if name.endswith("/")}
    if followed := {name for name in linked_folders if (folder / name).resolve().name == Path(name).name}:
        inner = {name + file for name in followed for file in _list_files(folder / name)}
        return _local_inventory(folder, (names - followed) | inner, only)
    stores = {_PLACE_IN_STORE.sub("", os.path.realpath(folder / shard)) for shard in inventory.shards}

    def is_outside(name: str) -> bool:
        """A card or licence must come from where the weights do. What loaders need may come from a base model too."""
        path = folder / name
        if not path.is_symlink() or not path.exists() or QUANTIZATION_CONFIG.fullmatch(name):  # only read, not copied
            return False
        ends = path.readlink(), (target := path.resolve())
        if target.is_relative_to(folder.resolve()) or any(_BLOB.search(f"/{end}") for end in ends):
            return False
        store, hashed, _ = _PLACE_IN_STORE.split(str(target), maxsplit=1)
        in_store, same_name = store in stores, any(end.name == path.name for end in ends)
        return not (in_store and (same_name or hashed)) if is_optional(name) else not (in_store or same_name)

    outside = {name for name in names if name.endswith("/")} | set(filter(is_outside, inventory.side_files))
    if needed := sorted(name for name in outside.intersection(inventory.side_files) if not is_optional(name)):
        fault = f"needs {listed(needed)} to load, but links to something of another name outside the folder instead"
        raise refuse("missing-file", folder, fault, "Replace each link with a copy, or remove it.")
    reason = "linked from outside the source folder; copy it in if the output should have it"
    left_behind = [each for each in inventory.left_behind if each.name not in outside]
    return inventory._replace(
        side_files=[name for name in inventory.side_files if name not in outside],
        left_behind=[*left_behind, *(Omission(name, reason) for name in sorted(outside))],
    )


def _list_files(folder: Path) -> set[str]:
    """List all but hidden files by relative name. A symlink to an outside folder is listed as "name/", unfollowed."""
    names: set[str] = set()
    root = folder.resolve()

    def fail(error: OSError) -> None:
        raise CheckpointError(f"Cannot list {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(Path(parent).resolve())
        targets = {name: Path(parent, name).resolve() for name in sorted(folders) if not is_hidden(name, True)}
        outside = [name for name, target in targets.items() if not target.is_relative_to(root)]
        folders[:] = [name for name, target in targets.items() if target not in seen and name not in outside]
        names.update(Path(parent, name).relative_to(folder).as_posix() + "/" for name in outside)
        names.update(Path(parent, file).relative_to(folder).as_posix() for file in files if not is_hidden(file, False))
    return names
