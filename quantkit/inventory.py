"""Which files of a folder or hub repository make up its checkpoint. Works on names alone."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from quantkit import limits
from quantkit.checkpoint import Omission
from quantkit.containers.shards import INDEX, SINGLE, read_index
from quantkit.inputs import refuse

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PROVENANCE = "quantkit.json"
ADAPTER_CONFIG = "adapter_config.json"

_WEIGHT_FILE = re.compile(
    r"(\.(safetensors|gguf|pt|pth|ckpt|distcp|h5|msgpack|ot|tflite|onnx|onnx_data)|(model|optimizer|scheduler)[^/]*\.bin)"
    r"(\.index\.json)?(\.(bak|old|orig))?$"
)
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(\.safetensors|\.bin)")
_BIN, _BIN_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_BIN_SHARD = re.compile(r"pytorch_model[-_]\d+-of-\d+\.bin")


class Inventory(NamedTuple):
    shards: list[str]
    weight_map: dict[str, str] | None
    """The index, if there is one."""
    side_files: list[str]
    ignored: list[Omission]
    """Other sets of weights, which would be stale beside a converted model."""
    index_file: str | None = None
    """The file that `weight_map` is from."""
    has_config: bool = False


def is_weight_file(name: str) -> bool:
    return _WEIGHT_FILE.search(name) is not None


def is_clutter(name: str, is_folder: bool) -> bool:
    """Hidden folders (.git, .cache), Python's caches, the `._name` that macOS leaves beside a file, and secrets."""
    return (name.startswith(".") or name == "__pycache__") if is_folder else name.startswith(("._", ".env"))


def take_inventory(names: Collection[str], fetch: Callable[[str], Path], only: str | None = None) -> Inventory:
    """Sort relative file names into shards, side files and the rest. `only` names the one file to read."""
    if only is None:
        shards, weight_map, index = _choose_set(names, fetch)
    else:
        index = _BIN_INDEX if only.endswith(".bin") else INDEX
        shards, weight_map = [only], read_index(fetch(index)) if index in names else None
        indexed = set(weight_map.values()) if weight_map else set()
        if (only in indexed and len(indexed) > 1) or _missing_siblings(shards):
            raise refuse("missing-file", only, "is one shard of a larger checkpoint", "Name its folder instead.")
        if only not in indexed:
            weight_map, index = None, None

    read = {*shards, CONFIG, PROVENANCE, index}
    rest = sorted(name for name in names if name not in read)
    other_models = {name.rpartition("/")[0] + "/" for name in rest if "/" in name and is_weight_file(name)}
    inside_other = tuple(other_models)
    side_files = [name for name in rest if not is_weight_file(name) and not name.startswith(inside_other)]
    shown = shards[0] + (f" and {len(shards) - 1} more" if len(shards) > 1 else "") if shards else "none"
    others = [name for name in rest if is_weight_file(name) and "/" not in name] + sorted(other_models)
    if ADAPTER_CONFIG in side_files:  # transformers would look for the adapter in the output
        side_files.remove(ADAPTER_CONFIG)
        others.append(ADAPTER_CONFIG)
    adapter, other = "an adapter, which is not merged in", f"another set of weights; the set read is {shown}"
    ignored = [Omission(name, adapter if name.startswith("adapter_") else other) for name in others]
    return Inventory(shards, weight_map, side_files, ignored, index, CONFIG in names)


def _choose_set(
    names: Collection[str], fetch: Callable[[str], Path]
) -> tuple[list[str], dict[str, str] | None, str | None]:
    """The shards, with their index and its name. A download of one kind of weights often brings both indexes."""
    top = sorted(name for name in names if "/" not in name and not name.startswith("adapter_"))
    safetensors = [name for name in top if name.endswith(".safetensors")]
    kinds = (
        (INDEX, SINGLE, [name for name in safetensors if name.startswith(("model", "pytorch_model"))]),
        (_BIN_INDEX, _BIN, list(filter(_BIN_SHARD.fullmatch, top))),
    )
    unfulfilled = None
    for index, single, files in kinds:
        if index in names:
            weight_map = read_index(fetch(index))
            indexed = sorted(set(weight_map.values())), weight_map, index
            if any(file in names for file in indexed[0]) or (files and single not in names):
                return indexed
            unfulfilled = unfulfilled or indexed
        if single in names or files:
            return _whole_set([single] if single in names else files), None, None
    return unfulfilled or (_whole_set(safetensors), None, None)


def _whole_set(shards: list[str]) -> list[str]:
    if missing := _missing_siblings(shards):
        raise refuse("missing-file", missing, "is missing", "Fetch it.")
    return shards


def _missing_siblings(shards: list[str]) -> str | None:
    """The first file that names such as model-00001-of-00004.safetensors promise but the list lacks."""
    present = set(shards)
    matches = filter(None, map(_NUMBERED.fullmatch, shards))
    for (stem, width, total, suffix), example in {(m[1], len(m[2]), m[3], m[4]): m[0] for m in matches}.items():
        limits.SHARDS.check(int(total), example)
        first, *middle, last = (f"{stem}-{n:0{width}}-of-{total}{suffix}" for n in range(max(int(total), 1) + 1))
        # Some publishers count from zero, so either end completes the set.
        needed = middle if first in present else [*middle, last]
        if missing := next((name for name in needed if name not in present), None):
            return missing
    return None
