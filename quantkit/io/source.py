"""What a user names as SRC, resolved to local files. Formats detect and open a `Source`."""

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
from quantkit.core.errors import CheckpointError, Finding, UsageError
from quantkit.core.paths import as_path
from quantkit.core.reports import Model
from quantkit.io.containers.shards import Shards, read_shards
from quantkit.io.files import CONFIG, QUANTIZATION_CONFIG, opened
from quantkit.io.hub import cache
from quantkit.io.hub.address import Address, parse_address
from quantkit.io.hub.mirror import mirrored
from quantkit.io.hub.selection import Selection, select
from quantkit.io.inventory import Inventory, is_hidden, take_inventory
from quantkit.io.json_files import read_json
from quantkit.io.transport import NotServed
from quantkit.io.unreadable import an_adapter, other_kind

_Report = TypeVar("_Report", bound=Model)


@dataclass(frozen=True)
class Source:
    path: Path
    """The folder or the single file, absolute."""
    name: str
    """What an output records as its origin: a hub id with its commit, or the path's last component."""
    inventory: Inventory
    mirror: Path | None = None
    """The temporary folder that holds `path`, if the weights stay on the hub. Read them with `inputs.opened`."""
    offline: bool = False
    """Whether it is what the cache has of a hub id, which may be only some of its files."""

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def model_name(self) -> str:
        """`name`, less its owner, commit, suffix and part number."""
        name = self.name.partition("@")[0].rpartition("/")[2]
        return re.sub(r"(-\d{5}-of-\d{5})?\.(gguf|safetensors|bin)$", "", name) or "model"

    @property
    def descriptions(self) -> set[Path]:
        """The config and the index of a folder's weights. No `Checkpoint` names them among its files."""
        names = (CONFIG, self.inventory.index_file) if self.inventory.shards else ()
        return {self.folder / name for name in names if name}

    @cached_property
    def config(self) -> Json:
        """config.json, or nothing where there is none. One beside a GGUF file is another model's."""
        path = self.folder / CONFIG
        return read_json(path) if os.path.lexists(path) and (self.inventory.shards or self.path.is_dir()) else {}

    @cached_property
    def shards(self) -> Shards:
        """The headers of the safetensors or .bin files."""
        return read_shards(self.folder, self.inventory.shards, self.inventory.weight_map, self.inventory.index_file)

    def with_hub_paths(self, report: _Report) -> _Report:
        """The report with files named as they are on the hub, not by their stand-ins."""
        return report.model_validate(_without(f"{self.mirror}/", report.model_dump())) if self.mirror else report


def resolve(src: str | os.PathLike[str], revision: str | None = None, token: str | None = None) -> Source:
    """A folder, a file, or else a hub id, which is downloaded."""
    if not (address := hub_address(src, revision)):
        return _local(as_path(src, "SRC"))
    if cache.is_offline():
        folder = cache.cached_snapshot(address)
        source = _from_hub(address, folder.name, folder, select(address, _list_files(folder), folder.joinpath))
        return replace(source, offline=True)
    try:
        folder, selection = cache.download(address, token)
    except NotServed as error:
        raise CheckpointError(str(error)) from None
    return _from_hub(address, folder.name, folder, selection)


@contextmanager
def open_source(
    src: str | os.PathLike[str],
    revision: str | None = None,
    token: str | None = None,
    *,
    download: bool = False,
    to_copy: bool = False,
) -> Iterator[Source]:
    """Like `resolve`, but without `download` a hub id's weights stay on the hub, and are fetched as they are read.

    `to_copy` fetches all its side files.
    """
    if download or not (address := hub_address(src, revision)) or cache.is_offline():
        yield resolve(src, revision, token)
        return
    try:
        with mirrored(address, token, to_copy) as (root, folder, commit, selection):
            try:
                yield replace(_from_hub(address, commit, folder, selection), mirror=root)
            except CheckpointError as error:
                error.args = _without(f"{root}/", error.args)
                error.findings = [Finding(*_without(f"{root}/", tuple(each))) for each in error.findings]
                raise
    except NotServed as error:
        raise CheckpointError(str(error)) from None


def hub_address(src: str | os.PathLike[str], revision: str | None) -> Address | None:
    """None for a path that exists, which wins over a hub id."""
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


def _without(prefix: str, data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without(prefix, value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(_without(prefix, each) for each in data)
    return data.replace(prefix, "") if isinstance(data, str) else data


def _local(path: Path) -> Source:
    if path.is_dir():
        return Source(path, path.resolve().name, _local_inventory(path, _list_files(path)))
    with opened(path) as (file, _):  # refuses a pipe or a pointer before any format looks into it
        is_pickled = path.suffix == ".bin" and file.read(4) != b"GGUF" and not other_kind(path.name)
    if path.name.startswith("adapter_model."):
        raise an_adapter(path)
    if path.suffix != ".safetensors" and not is_pickled:
        return Source(path, path.name, Inventory([], None, [], []))
    # Without a config beside it, the file's neighbours are not known to belong to the model.
    names = _list_files(path.parent) if (path.parent / CONFIG).exists() else {path.name}
    return Source(path, path.name, _local_inventory(path.parent, names, only=path.name))


def _local_inventory(folder: Path, names: set[str], only: str | None = None) -> Inventory:
    """The inventory, less the side files that are links to something other than the model's own files."""
    inventory = take_inventory(names, folder.joinpath, only)
    root = folder.resolve()
    homes = {Path(os.path.realpath(folder / shard)).parent for shard in inventory.shards}
    blobs = {(place.parent / "blobs").resolve() for place in root.parents if place.name == "snapshots"}
    blobs |= {home for home in homes if home.name == "blobs"}

    def is_outside(name: str) -> bool:
        """A link may lead to a blob of the Hugging Face cache, or to its namesake beside the weights."""
        path = folder / name
        if not path.is_symlink() or not path.exists() or QUANTIZATION_CONFIG.fullmatch(name):  # That is never copied.
            return False
        target, first_folder = path.resolve(), (path.parent / path.readlink()).parent.resolve()
        is_blob = not blobs.isdisjoint((target.parent, first_folder))
        return not (target.is_relative_to(root) or is_blob or any(target == home / name for home in homes))

    outside = {name for name in names if name.endswith("/")} | set(filter(is_outside, inventory.side_files))
    reason = "linked from outside the source folder; copy it in if the model needs it"
    left_behind = [each for each in inventory.left_behind if each.name not in outside]
    return inventory._replace(
        side_files=[name for name in inventory.side_files if name not in outside],
        left_behind=[*left_behind, *(Omission(name, reason) for name in sorted(outside))],
    )


def _list_files(folder: Path) -> set[str]:
    """Relative names, less clutter. A link to a folder outside is not followed, and its name ends in a slash."""
    names: set[str] = set()
    root = folder.resolve()

    def refuse(error: OSError) -> None:
        raise CheckpointError(f"Cannot list {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())
        targets = {name: Path(parent, name).resolve() for name in sorted(folders) if not is_hidden(name, True)}
        outside = [name for name, target in targets.items() if not target.is_relative_to(root)]
        folders[:] = [name for name, target in targets.items() if target not in seen and name not in outside]
        names.update(Path(parent, name).relative_to(folder).as_posix() + "/" for name in outside)
        names.update(Path(parent, file).relative_to(folder).as_posix() for file in files if not is_hidden(file, False))
    return names
