"""A model sharded over safetensors or .bin files, and the index that maps its tensors to files."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from quantkit.core import limits
from quantkit.core.checkpoint import Omission
from quantkit.core.errors import CheckpointError, Finding, refusal, refuse
from quantkit.core.layout import OutputFile
from quantkit.core.stored_tensor import StoredTensor
from quantkit.io import remote
from quantkit.io.containers.safetensors import TensorSpec, lay_out_file, read_header
from quantkit.io.json_files import dump_json, read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


class Shards(NamedTuple):
    tensors: dict[str, StoredTensor]
    stale: list[Omission]  # copies that the index puts elsewhere, entries that are not tensors, and an outdated index


def read_index(path: Path) -> dict[str, str]:
    """Read an index's map from tensor names to file names, and refuse files outside the folder."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or {type(file) for file in weight_map.values()} != {str}:
        raise refuse("index-mismatch", path, "has no weight_map from tensor names to files")
    limits.TENSORS.check(len(weight_map), path)
    limits.SHARDS.check(len(files := set(weight_map.values())), path)
    for file in sorted(files):
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise refuse("index-outside", path, f"names {file}, which is outside its folder", "Fix the index.")
        if not file.isprintable():
            raise refuse("index-mismatch", path, f"names {file!a}, which is not a valid file name", "Fix the index.")
    return weight_map


def read_shards(
    folder: Path, files: Sequence[str], weight_map: Mapping[str, str] | None, index: str | None = None
) -> Shards:
    """Read every shard's header. The index decides between copies of a tensor. An error lists every bad file."""
    limits.SHARDS.check(len(files), folder)
    shards, findings, absent, not_tensors = Shards({}, []), list[Finding](), [], set[str]()
    misplaced: list[tuple[str, StoredTensor]] = []
    paths = [folder / file for file in files]
    map_files = remote.in_parallel if any(map(remote.find, paths)) else map
    for file, found in zip(files, map_files(_read_shard, paths), strict=True):
        if found is None:
            absent.append(folder / file)
            continue
        if isinstance(found, CheckpointError):
            findings += found.findings
            continue
        header, others = found
        shards.stale.extend(others)
        not_tensors.update(each.name for each in others)
        if weight_map is not None:
            misplaced += [(name, header.pop(name)) for name in list(header) if weight_map.get(name) != file]
        _add_tensors(shards, header)
        limits.TENSORS.check(len(shards.tensors) + len(shards.stale) + len(misplaced), folder)
    if absent:
        findings += _missing_files(absent, folder / index if index and not findings else None, shards)
    if findings:
        raise refusal(*findings)
    if any(name not in shards.tensors for name, _ in misplaced):
        # Loaders read every tensor of the files that an index names, so they do not notice that it is outdated.
        for name, tensor in misplaced:
            _add_tensors(shards, {name: tensor})
        reason = f"it is from an earlier save, as it does not put {misplaced[0][0]} in the shard that holds it"
        shards.stale.append(Omission(index or INDEX, reason))
        return shards
    if weight_map is not None and (missing := weight_map.keys() - shards.tensors.keys() - not_tensors):
        name = min(missing)
        message = f"The index puts {name} in {folder / weight_map[name]}, which does not hold it."
        remedy = "Fetch both files again. If the tensor was removed on purpose, remove the index too."
        raise refusal(Finding("index-mismatch", name, message, remedy))
    for name, tensor in misplaced:
        file = os.path.relpath(tensor.path, folder)
        shards.stale.append(Omission(name, f"{file} holds it, but the index does not put it there"))
    return shards


def _add_tensors(shards: Shards, tensors: Mapping[str, StoredTensor]) -> None:
    if twice := tensors.keys() & shards.tensors.keys():
        name = min(twice)
        fault = f"is in both {shards.tensors[name].path} and {tensors[name].path}, and no valid index says which counts"
        raise refuse("duplicate-tensor", name, fault, "Name one file as the source, or remove the other.")
    shards.tensors.update(tensors)


def _read_shard(path: Path) -> tuple[dict[str, StoredTensor], list[Omission]] | CheckpointError | None:
    """Return the shard's tensors and other entries, the error if it is corrupt, or None if it is missing."""
    if not os.path.exists(path):
        return None
    try:
        if path.suffix != ".bin":
            return read_header(path), []
        from quantkit.io.containers import torch_files  # imports zipfile and pickletools

        return torch_files.read_header(path)
    except CheckpointError as error:
        if not error.findings:
            raise
        return error


def _missing_files(files: Sequence[Path], index: Path | None, shards: Shards) -> list[Finding]:
    metadata = read_json(index).get("metadata") if index else None
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    nbytes = total - sum(each.nbytes for each in shards.tensors.values()) if type(total) is int else 0
    holder = "it holds" if len(files) == 1 else f"the {len(files):,} missing files hold"
    amount = f": by the index, {holder} {nbytes:,} bytes of tensors" if nbytes > 0 else ""
    remedy = "Fetch it."
    if index and (others := _unindexed_weights(index, files)):
        remedy += f" If {index.name} is from an earlier save than {others[0]}, remove it and the shards that it names."
    return [Finding("missing-file", str(file), f"{file} is missing{amount}.", remedy) for file in files]


def _unindexed_weights(index: Path, missing: Sequence[Path]) -> list[str]:
    """Return the files beside the index that are named like a model's weights of its kind, but that it omits."""
    found = index.parent.glob(f"*model*{missing[0].suffix}")
    return sorted({path.name for path in found} - set(read_index(index).values()))


def lay_out_shards(
    bundles: Iterable[Sequence[TensorSpec]], max_shard_bytes: int, framework: str = "pt"
) -> tuple[list[OutputFile], dict[str, StoredTensor]]:
    """Return the shards and index, and each tensor's location. A bundle, such as a weight and scale, is not split."""
    shards: list[list[TensorSpec]] = [[]]
    used_bytes = 0
    for bundle in bundles:
        nbytes = sum(spec.nbytes for spec in bundle)
        if shards[-1] and used_bytes + nbytes > max_shard_bytes:
            shards.append([])
            used_bytes = 0
        shards[-1].extend(bundle)
        used_bytes += nbytes

    limits.SHARDS.check(len(shards), "This --max-shard-size")
    limits.TENSORS.check(sum(map(len, shards)), "The output")
    files = []
    locations: dict[str, StoredTensor] = {}
    for number, specs in enumerate(shards, 1):
        name = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        file, placed = lay_out_file(name, specs, framework)
        files.append(file)
        locations.update(placed)
    if len(locations) != sum(map(len, shards)):
        counts = Counter(spec.name for specs in shards for spec in specs)
        twice = min(name for name, count in counts.items() if count > 1)
        raise refuse("duplicate-tensor", twice, "is what two source tensors would be written as", "Remove one of them.")
    if len(shards) > 1:
        metadata = {"total_size": sum(place.nbytes for place in locations.values())}
        weight_map = {name: locations[name].path for name in sorted(locations)}
        index = dump_json({"metadata": metadata, "weight_map": weight_map})
        files.append(OutputFile(INDEX, len(index), index))
    return files, locations
