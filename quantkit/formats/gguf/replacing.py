"""Choose the files that `--overwrite` may replace, among those that are named like a GGUF output or its parts."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from quantkit.core.errors import CheckpointError, OutputError
from quantkit.formats.gguf.projector.naming import KIND, projector_name
from quantkit.io.containers.gguf import MAGIC
from quantkit.io.containers.gguf_parts import first_part, read_parts
from quantkit.io.files import opened
from quantkit.io.json_files import read_json

_OTHER_KIND = re.compile(rb"general\.type\x08\0{3}.\0{7}(?!model)\w{5}", re.DOTALL)  # a key, type tag and string


def old_output_files(stem: str, new_names: Collection[str], source_name: str, present: Sequence[Path]) -> list[Path]:
    """Return the old model's files, and its projector if the output has one.

    Otherwise a projector stays, since other mixes of its model may use it.
    """
    name = projector_name(stem)
    old = _old_model_files(stem, new_names, source_name, [path for path in present if path.name != name])
    for path in (path for path in present if path.name == name):
        kind, origin = _kind_and_origin(path)
        origins = [source_name.partition("@")[0], *(_kind_and_origin(first_part(each))[1] for each in old[:1])]
        if kind != KIND or not origin or origin not in origins:
            raise OutputError(
                f"{path} would be overwritten, and quantkit did not write it for this model or for the one that is "
                "replaced. Move it away, name another destination, or keep it with -o mmproj=none."
            )
        old.append(path)
    return old


def _old_model_files(stem: str, new_names: Collection[str], source_name: str, present: Sequence[Path]) -> list[Path]:
    """Return the files of one model: the single file if there is one, or else the parts with the output's names."""
    named = {*new_names, f"{stem}.gguf"}
    firsts = {path: first_part(path) for path in present}
    ranked = sorted({*firsts.values()}, key=lambda first: (first.stem != stem, first.name not in named, first))
    replaced = next((first for first in ranked if _is_old_model(first, first.name in named, source_name)), None)
    return [path for path in present if firsts[path] == replaced]


def _is_old_model(first: Path, is_named: bool, source_name: str) -> bool:
    """Return whether `first` starts a GGUF model that the output replaces.

    A split model whose file names differ from the output's is replaced only if it is whole and from the same source.
    """
    kind, origin = _kind_and_origin(first)
    if kind is None:
        with suppress(CheckpointError), opened(first) as (file, _):
            return is_named and file.read(4) == MAGIC and not _OTHER_KIND.search(file.read(1 << 16))
    return kind == "model" and (is_named or origin == source_name.partition("@")[0])


def _kind_and_origin(first: Path) -> tuple[object, str | None]:
    """Return a file's `general.type`, or None if it is unreadable, and the source that quantkit recorded in it."""
    try:
        keys = {key: value.data for key, value in read_parts(first).metadata.items()}
        provenance = str(keys.get("quantkit.provenance", "{}")).encode(errors="replace")
        origin = read_json(provenance, first.name).get("source")
    except CheckpointError:
        return None, None
    name = str(origin.get("name")).partition("@")[0] if isinstance(origin, dict) else None
    return keys.get("general.type", "model"), name
