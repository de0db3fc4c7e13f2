"""Recipes: a type for each tensor or module, read from a file and applied with no search."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantkit.core.errors import CheckpointError
from quantkit.core.names import some_of
from quantkit.core.units import Unit
from quantkit.formats.gguf.mixes import recipe_types
from quantkit.io.containers.gguf import MAGIC
from quantkit.io.containers.gguf_parts import first_part, read_parts
from quantkit.io.files import PROVENANCE, File, as_path, opened
from quantkit.io.json_files import dump_json, read_json


class Recipe(NamedTuple):
    path: Path
    types: dict[str, str]

    def types_of(self, units: Sequence[Unit], to: str) -> dict[str, str]:
        names = [name for unit in units for name in unit.names]
        if missing := [name for name in names if name not in self.types]:
            raise CheckpointError(
                f"{self.path} has no type for {some_of(missing)}. Check that it was made for {to} and for a model of "
                "this shape, or give the missing types with -o types=PATTERN=TYPE."
            )
        return {name: self.types[name] for name in names}

    def warnings(self, written: Mapping[str, str]) -> Iterator[str]:
        if unused := [name for name in self.types if name not in written]:
            yield f"{self.path.name} has a type for {some_of(unused)}, which this output has no choice of type for."


def read_recipe(file: File) -> Recipe:
    """Take the tensor types of a GGUF file, or the `types` of a JSON file or of an output folder's quantkit.json."""
    path = as_path(file, "--recipe")
    path = path / PROVENANCE if path.is_dir() else path
    with opened(path) as (stream, _):
        is_gguf = stream.read(len(MAGIC)) == MAGIC
    if is_gguf:
        return Recipe(path, recipe_types(read_parts(first_part(path)).tensors))
    types = read_json(path).get("types")
    if not (isinstance(types, dict) and types):
        raise CheckpointError(
            f'{path} is no recipe, since it has no "types" that maps names to types. --save-recipe writes one.'
        )
    if names := [name for name, type in types.items() if not isinstance(type, str)]:
        raise CheckpointError(f'In {path}, the type of {some_of(names)} is not a name in quotes, such as "q4_k".')
    return Recipe(path, {name: type.strip().lower() for name, type in types.items()})


def dump_recipe(to: str, types: Mapping[str, str]) -> str:
    return dump_json({"format": to, "types": dict(types)}).decode()


def is_saved_recipe(path: Path) -> bool:
    with suppress(CheckpointError):
        return read_json(path).keys() == {"format", "types"}
    return False
