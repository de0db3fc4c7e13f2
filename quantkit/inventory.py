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
    r"(\.(safetensors|gguf|pt|pth|ckpt|h5|msgpack|ot|tflite|onnx|onnx_data)|model[^/]*\.bin)(\.index\.json)?$"
)
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")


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


def take_inventory(names: Collection[str], fetch: Callable[[str], Path], only: str | None = None) -> Inventory:
    """Sort relative file names into shards, side files and the rest. `only` names the one file to read."""
    weight_map = read_index(fetch(INDEX)) if INDEX in names else None
    indexed = sorted(set(weight_map.values())) if weight_map else []
    if only is not None:
        if (only in indexed and len(indexed) > 1) or _missing_siblings([only]):
            raise refuse("missing-file", only, "is one shard of a larger checkpoint", "Name its folder instead.")
        shards, weight_map = [only], weight_map if only in indexed else None
    elif weight_map and SINGLE in names and not any(file in names for file in indexed):
        shards, weight_map = [SINGLE], None  # the index is left over from before the shards were merged
    else:
        shards = indexed or _unindexed_shards(names)

    index = INDEX if weight_map else None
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


def _unindexed_shards(names: Collection[str]) -> list[str]:
    if SINGLE in names:
        return [SINGLE]
    files = sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)
    files = [name for name in files if not name.startswith("adapter_")]
    shards = [name for name in files if name.startswith("model")] or files
    if missing := _missing_siblings(shards):
        raise refuse("missing-file", missing, "is missing", "Fetch it.")
    return shards


def _missing_siblings(shards: list[str]) -> str | None:
    """The first file that names such as model-00001-of-00004.safetensors promise but the list lacks."""
    present = set(shards)
    sets = {(match[1], len(match[2]), match[3]): match[0] for match in filter(None, map(_NUMBERED.fullmatch, shards))}
    for (stem, width, total), example in sets.items():
        limits.SHARDS.check(int(total), example)
        first, *middle, last = (f"{stem}-{n:0{width}}-of-{total}.safetensors" for n in range(max(int(total), 1) + 1))
        # Some publishers count from zero, so either end completes the set.
        needed = middle if first in present else [*middle, last]
        if missing := next((name for name in needed if name not in present), None):
            return missing
    return None
