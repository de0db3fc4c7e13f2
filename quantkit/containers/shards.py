"""A model split over safetensors files, with the index that says which file holds what."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from quantkit.checkpoint import Omission
from quantkit.containers.safetensors import TensorSpec, lay_out_file, read_header
from quantkit.errors import CheckpointError
from quantkit.jsonfiles import dump_json, read_json
from quantkit.layout import OutputFile
from quantkit.stored import StoredTensor

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


class Shards(NamedTuple):
    tensors: dict[str, StoredTensor]
    stale: list[Omission]
    """Tensors that a shard holds although the index does not put them there."""


def read_index(path: Path) -> dict[str, str]:
    """Tensor name to file name."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or {type(file) for file in weight_map.values()} != {str}:
        raise CheckpointError(f"{path} has no weight_map from tensor names to files. Fetch it again.")
    for file in set(weight_map.values()):
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise CheckpointError(f"{path} names {file}, which is outside its folder. Mend the index.")
    return weight_map


def read_shards(folder: Path, files: Iterable[str], weight_map: Mapping[str, str] | None) -> Shards:
    """The tensors of all files. Where there is an index, it decides."""
    shards = Shards({}, [])
    for file in files:
        header = read_header(folder / file)
        if weight_map is not None:
            for name in [name for name in header if weight_map.get(name) != file]:
                del header[name]
                shards.stale.append(Omission(name, f"{file} holds it, but the index does not put it there"))
        elif twice := header.keys() & shards.tensors.keys():
            raise CheckpointError(
                f"{min(twice)} is in both {shards.tensors[min(twice)].path} and {folder / file}, and no "
                "index says which counts. Name one file as the source, or remove the other."
            )
        shards.tensors.update(header)
    if weight_map is not None and (missing := weight_map.keys() - shards.tensors.keys()):
        name = min(missing)
        raise CheckpointError(
            f"The index puts {name} in {folder / weight_map[name]}, which does not hold it. Fetch both files again."
        )
    return shards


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
        raise CheckpointError(f"Two source tensors would both be written as {twice}. Remove one of them.")
    if len(shards) > 1:
        metadata = {"total_size": sum(place.nbytes for place in places.values())}
        weight_map = {name: places[name].path for name in sorted(places)}
        index = dump_json({"metadata": metadata, "weight_map": weight_map})
        files.append(OutputFile(INDEX, len(index), index))
    return files, places
