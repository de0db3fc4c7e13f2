"""A model split over safetensors or .bin files, with the index that says which file holds what."""

import itertools
import os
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
    stale: list[Omission]
    """Tensors that a shard holds although the index does not put them there, and entries that are not tensors."""


def read_index(path: Path) -> dict[str, str]:
    """Tensor name to file name."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or {type(file) for file in weight_map.values()} != {str}:
        raise refuse("index-mismatch", path, "has no weight_map from tensor names to files")
    limits.TENSORS.check(len(weight_map), path)
    limits.SHARDS.check(len(files := set(weight_map.values())), path)
    for file in sorted(files):
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise refuse("index-outside", path, f"names {file}, which is outside its folder", "Mend the index.")
        if not file.isprintable():
            raise refuse("index-mismatch", path, f"names {file!a}, which is no name of a file", "Mend the index.")
    return weight_map


def read_shards(
    folder: Path, files: Sequence[str], weight_map: Mapping[str, str] | None, index: str | None = None
) -> Shards:
    """The tensors of all files. Where there is an index, it decides. A refusal lists every file at fault."""
    limits.SHARDS.check(len(files), folder)
    shards, faults, absent, not_tensors = Shards({}, []), list[Finding](), [], set[str]()
    paths = [folder / file for file in files]
    each_of = remote.in_parallel if any(map(remote.find, paths)) else map
    for file, found in zip(files, each_of(_try_file, paths), strict=True):
        if found is None:
            absent.append(folder / file)
            continue
        if isinstance(found, CheckpointError):
            faults += found.findings
            continue
        header, others = found
        shards.stale.extend(others)
        not_tensors.update(each.name for each in others)
        if weight_map is not None:
            for name in [name for name in header if weight_map.get(name) != file]:
                del header[name]
                shards.stale.append(Omission(name, f"{file} holds it, but the index does not put it there"))
        elif twice := header.keys() & shards.tensors.keys():
            fault = f"is in both {shards.tensors[min(twice)].path} and {folder / file}, and no index says which counts"
            raise refuse("duplicate-tensor", min(twice), fault, "Name one file as the source, or remove the other.")
        shards.tensors.update(header)
        limits.TENSORS.check(len(shards.tensors) + len(shards.stale), folder)
    if absent:
        faults += _missing(absent, _bytes_lacking(folder / index, shards) if index and not faults else 0)
    if faults:
        raise refusal(*faults)
    if weight_map is not None and (missing := weight_map.keys() - shards.tensors.keys() - not_tensors):
        name = min(missing)
        message = f"The index puts {name} in {folder / weight_map[name]}, which does not hold it."
        raise refusal(Finding("index-mismatch", name, message, "Fetch both files again."))
    return shards


def _try_file(path: Path) -> tuple[dict[str, StoredTensor], list[Omission]] | CheckpointError | None:
    try:
        return _read_file(path) if os.path.exists(path) else None
    except CheckpointError as error:
        if not error.findings:
            raise
        return error


def _read_file(path: Path) -> tuple[dict[str, StoredTensor], list[Omission]]:
    if path.suffix != ".bin":
        return read_header(path), []
    from quantkit.io.containers import torch_files  # brings in zipfile and pickletools

    return torch_files.read_header(path)


def _bytes_lacking(index: Path, shards: Shards) -> int:
    metadata = read_json(index).get("metadata")
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    return max(0, total - sum(each.nbytes for each in shards.tensors.values())) if type(total) is int else 0


def _missing(files: Sequence[Path], nbytes: int) -> list[Finding]:
    whose = "it holds" if len(files) == 1 else f"the {len(files):,} missing files hold"
    amount = f": by the index, {whose} {nbytes:,} bytes of tensors" if nbytes else ""
    return [Finding("missing-file", str(file), f"{file} is missing{amount}.", "Fetch it.") for file in files]


def lay_out_shards(
    bundles: Iterable[Sequence[TensorSpec]], max_shard_bytes: int
) -> tuple[list[OutputFile], dict[str, StoredTensor]]:
    """Shards, their index, and each tensor's place. A bundle, such as a weight with its scale, stays whole."""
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
    places: dict[str, StoredTensor] = {}
    for number, specs in enumerate(shards, 1):
        name = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        file, placed = lay_out_file(name, specs)
        files.append(file)
        places.update(placed)
    if len(places) != sum(map(len, shards)):
        names = [spec.name for specs in shards for spec in specs]
        names.sort()
        twice = next(name for name, after in itertools.pairwise(names) if name == after)
        raise refuse("duplicate-tensor", twice, "is what two source tensors would be written as", "Remove one of them.")
    if len(shards) > 1:
        metadata = {"total_size": sum(place.nbytes for place in places.values())}
        weight_map = {name: places[name].path for name in sorted(places)}
        index = dump_json({"metadata": metadata, "weight_map": weight_map})
        files.append(OutputFile(INDEX, len(index), index))
    return files, places
