"""What a user names as SRC, resolved to local files. Formats detect and open a `Source`."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantkit import hub
from quantkit.checkpoint import Json
from quantkit.containers.shards import Shards, read_shards
from quantkit.contents import an_adapter, other_kind
from quantkit.errors import CheckpointError
from quantkit.inputs import opened
from quantkit.inventory import CONFIG, Inventory, take_inventory
from quantkit.jsonfiles import read_json


@dataclass(frozen=True)
class Source:
    path: Path
    """The folder or the single file, absolute."""
    name: str
    """What an output records as its origin: a hub id with its commit, or the path's last component."""
    inventory: Inventory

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


def resolve(src: str | os.PathLike[str]) -> Source:
    """A folder, a file, or else a hub id, which is downloaded."""
    path = Path(src).expanduser().absolute()
    if not os.path.exists(path):
        if not isinstance(src, str) or not hub.is_hub_id(src):
            raise CheckpointError(f"{src} does not exist. Name a folder, a file of weights, or a hub id.")
        if folder := hub.offline_snapshot(src):
            inventory = take_inventory(_list_files(folder), folder.joinpath)
        else:
            folder, inventory = hub.download(src)
        return Source(folder, f"{src}@{folder.name}", inventory)

    if path.is_dir():
        return Source(path, path.resolve().name, take_inventory(_list_files(path), path.joinpath))
    with opened(path) as (file, _):  # refuses a pipe or a pointer before any format looks into it
        is_pickled = path.suffix == ".bin" and file.read(4) != b"GGUF" and not other_kind(path.name)
    if path.name.startswith("adapter_model."):
        raise an_adapter(path)
    if path.suffix != ".safetensors" and not is_pickled:
        return Source(path, path.name, Inventory([], None, [], []))
    # Without a config beside it, the file's neighbours are not known to belong to the model.
    names = _list_files(path.parent) if (path.parent / CONFIG).exists() else {path.name}
    return Source(path, path.name, take_inventory(names, path.parent.joinpath, only=path.name))


def _list_files(folder: Path) -> set[str]:
    """Relative names, following links. Hidden folders (.git, .cache) and folders seen before are passed over."""
    names: set[str] = set()
    seen = {folder.resolve(), *folder.resolve().parents}

    def refuse(error: OSError) -> None:
        raise CheckpointError(f"Cannot list {error.filename}: {error.strerror}.")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith(".") and name != "__pycache__" and Path(parent, name).resolve() not in seen
        ]
        # macOS leaves a `._name` beside each file on foreign disks and in archives.
        names.update(Path(parent, file).relative_to(folder).as_posix() for file in files if file[:2] != "._")
    return names
