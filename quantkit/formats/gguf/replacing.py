"""Choose the files that `--overwrite` may replace, among those that are named like a GGUF output or its parts."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from quantkit.core.errors import CheckpointError
from quantkit.io.containers.gguf import MAGIC
from quantkit.io.containers.gguf_parts import first_part, read_parts
from quantkit.io.files import opened
from quantkit.io.json_files import read_json

_OTHER_KIND = re.compile(rb"general\.type\x08\0{3}.\0{7}(?!model)\w{5}", re.DOTALL)  # a key, type tag and string


def old_model_files(stem: str, new_names: Collection[str], source_name: str, present: Sequence[Path]) -> list[Path]:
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
    try:
        keys = {key: value.data for key, value in read_parts(first).metadata.items()}
        provenance = str(keys.get("quantkit.provenance", "{}")).encode(errors="replace")
        origin = read_json(provenance, first.name).get("source")
    except CheckpointError:
        with suppress(CheckpointError), opened(first) as (file, _):
            return is_named and file.read(4) == MAGIC and not _OTHER_KIND.search(file.read(1 << 16))
        return False
    is_same = isinstance(origin, dict) and str(origin.get("name")).partition("@")[0] == source_name.partition("@")[0]
    return keys.get("general.type", "model") == "model" and (is_named or is_same)
