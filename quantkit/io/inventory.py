"""Sorting the files of a folder or hub repository into weights, side files and everything else."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from quantkit.core import limits
from quantkit.core.checkpoint import Omission
from quantkit.core.errors import refuse
from quantkit.io.containers.shards import INDEX, SINGLE, read_index
from quantkit.io.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, PROVENANCE, is_weight_file
from quantkit.io.side_files import PARAMS, select_side_files

_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(\.safetensors|\.bin)")
_BIN, _BIN_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_BIN_SHARD = re.compile(r"pytorch_model[-_]\d+-of-\d+\.bin")
STALE_INDEX = "it is the index of an earlier save, whose files are gone"

_Weights = tuple[list[str], dict[str, str] | None, str | None]  # shards, the index's weight map, the index's name


class Inventory(NamedTuple):
    shards: list[str]
    weight_map: dict[str, str] | None  # from `index_file`, if there is one
    side_files: list[str]
    ignored: list[Omission]  # other sets of weights, which would be stale beside a converted model
    index_file: str | None = None
    has_config: bool = False
    left_behind: Sequence[Omission] = ()  # files and folders that are neither weights nor side files


def is_hidden(name: str, is_folder: bool) -> bool:
    """Whether to skip an entry unreported: a dot folder (.git), __pycache__, a macOS `._name` file or a .env file."""
    return (name.startswith(".") or name == "__pycache__") if is_folder else name.startswith(("._", ".env"))


def take_inventory(names: Collection[str], fetch: Callable[[str], Path], only: str | None = None) -> Inventory:
    """Sort relative file names into shards, side files and the rest. `only` restricts the weights to one file."""
    shards, weight_map, index = choose_weights(names, fetch) if only is None else _single_file(only, names, fetch)
    if not shards and ADAPTER_CONFIG in names:
        shards = [name for name in ADAPTER_WEIGHTS if name in names][:1]
    rest = set(names) - {*shards, CONFIG, PROVENANCE, index}
    needed = select_side_files(rest | ({CONFIG} & set(names)), fetch) if shards else set()
    # A subfolder with weights of its own is another model, unless this one needs a file in it.
    with_weights = {name.rpartition("/")[0] + "/" for name in rest if "/" in name and is_weight_file(name)}
    other_models = sorted(folder for folder in with_weights if not any(name.startswith(folder) for name in needed))
    unused = sorted(name for name in rest - needed if not name.startswith(tuple(other_models)))

    # With an adapter's config in the output, transformers would look for the adapter there.
    other_weights = [name for name in unused if is_weight_file(name) or name == ADAPTER_CONFIG] + other_models
    chosen = shards[0] + (f" and {len(shards) - 1} more" if len(shards) > 1 else "") if shards else "none"
    adapter, other = "an adapter, which only --lora merges in", f"another set of weights; the set read is {chosen}"
    reasons = {name: adapter for name in other_weights if name.startswith("adapter_")}
    if index:
        reasons[index.removesuffix(".index.json")] = f"{other}, which {index} names. transformers would load this one"
    elif shards and only is None:
        reasons[index_name(shards[0])] = f"{STALE_INDEX}; the set read is {chosen}"
    ignored = [Omission(name, reasons.get(name, other)) for name in other_weights]

    # A top-level folder from which nothing is used is reported once, as "folder/".
    used_roots = {name.partition("/")[0] for name in (*needed, *shards, *other_models)}
    left = {name if name.partition("/")[0] in used_roots else "".join(name.partition("/")[:2]) for name in unused}
    unknown = "not among the files that loaders are known to read"
    mismatch = f"it does not describe the same model as {CONFIG}"
    left_behind = [Omission(name, mismatch if name == PARAMS else unknown) for name in sorted(left - {*other_weights})]
    return Inventory(shards, weight_map, sorted(rest & needed), ignored, index, CONFIG in names, left_behind)


def index_name(shard: str) -> str:
    return _BIN_INDEX if shard.endswith(".bin") else INDEX


def _single_file(file: str, names: Collection[str], fetch: Callable[[str], Path]) -> _Weights:
    """Take one file as the weights, with the index if that lists it. Refuse one shard of several."""
    weight_map = read_index(fetch(index)) if (index := index_name(file)) in names else None
    indexed = set(weight_map.values()) if weight_map else set()
    if (file in indexed and len(indexed) > 1) or _first_missing_shard([file]):
        raise refuse("missing-file", file, "is one shard of a larger checkpoint", "Name its folder instead.")
    return ([file], weight_map, index) if file in indexed else ([file], None, None)


def choose_weights(names: Collection[str], fetch: Callable[[str], Path]) -> _Weights:
    """Choose a set of weights, preferring safetensors. A download of one kind often includes both kinds' indexes.

    An index whose files are all gone is from an earlier save if other files make a complete set by their own names.
    """
    top_level = sorted(name for name in names if "/" not in name and not name.startswith("adapter_"))
    safetensors = [name for name in top_level if name.endswith(".safetensors")]
    kinds = (
        (INDEX, SINGLE, [name for name in safetensors if name.startswith(("model", "pytorch_model"))]),
        (_BIN_INDEX, _BIN, list(filter(_BIN_SHARD.fullmatch, top_level))),
    )
    without_files = None
    for index, single, files in kinds:
        if index in names:
            weight_map = read_index(fetch(index))
            indexed = sorted(set(weight_map.values())), weight_map, index
            is_whole = single in names or (any(map(_NUMBERED.fullmatch, files)) and not _first_missing_shard(files))
            if any(file in names for file in indexed[0]) or (files and not is_whole):
                return indexed
            without_files = without_files or indexed
        if single in names or files:
            return _only_set(single if single in names else None, files), None, None
    return without_files or (_require_complete(safetensors), None, None)


def _only_set(single: str | None, files: list[str]) -> list[str]:
    """Return the single file or else the shards. Refuse two complete sets, as no index says which is the model."""
    sets: dict[tuple[str, str], list[str]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, files)):
        sets.setdefault((match[1], match[3]), []).append(match[0])
    firsts = {Path(single).stem: single} if single else {}
    for (stem, _), shards in sets.items():
        if not _first_missing_shard(shards) and (other := firsts.setdefault(stem, shards[0])) != shards[0]:
            fault = f"and {shards[0]} each start a complete set of weights, and no valid index says which is the model"
            raise refuse("duplicate-tensor", other, fault, "Move the other set out of the folder.")
    return [single] if single else _require_complete(files)


def _require_complete(shards: list[str]) -> list[str]:
    if missing := _first_missing_shard(shards):
        raise refuse("missing-file", missing, "is missing", "Fetch it.")
    return shards


def _first_missing_shard(shards: list[str]) -> str | None:
    """Return the first absent file that names such as model-00001-of-00004.safetensors imply, if any."""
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
