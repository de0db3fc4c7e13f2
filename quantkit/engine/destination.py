"""What may be written where, and what `--overwrite` may remove."""

import os
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from quantkit.errors import OutputError
from quantkit.inventory import CONFIG, PROVENANCE, is_weight_file
from quantkit.layout import OutputFile
from quantkit.names import some_of
from quantkit.sizes import format_size

STAGE = ".quantkit-partial"

_NOT_CONTENT = {STAGE, "lost+found", ".DS_Store"}
# Left over from an older model, any of these would change what a loader makes of the new one.
_READ_BY_LOADERS = re.compile(
    r"(?!adapter_).*\.safetensors(\.index\.json)?|pytorch_model.*\.bin(\.index\.json)?"
    r"|(|generation_|tokenizer_|(video_)?(pre)?processor_|hf_quant_|quant_|quantize_)config\.json"
    r"|(tokenizer|tekken|special_tokens_map|added_tokens|vocab|params)\.json|(merges|vocab)\.txt"
    r"|(tokenizer|spiece|tiktoken)\.model|chat_template\.(jinja|json)"
)


class Destination(NamedTuple):
    folder: Path
    stage: Path
    outdated: list[str]
    """The files of the old output, the one that makes it loadable first."""
    warnings: list[str]


def check_file(folder: Path, stem: str, suffix: str, source_files: Collection[Path], overwrite: bool) -> Destination:
    """For an output of one file or its parts, which shares its folder with whatever is there."""
    if not (existing := next(place for place in (folder, *folder.parents) if os.path.lexists(place))).is_dir():
        raise OutputError(f"{existing} exists and is not a folder. Name a {suffix} file or a folder.")
    ours = re.compile(rf"{re.escape(stem)}(-\d{{5}}-of-\d{{5}})?{re.escape(suffix)}")
    old = sorted(filter(ours.fullmatch, _contents(folder)))
    for path in (folder / name for name in old):
        if path.is_dir():
            raise OutputError(f"{path} is a folder. Name another file.")
        if path.exists() and any(path.samefile(file) for file in source_files):
            raise OutputError(f"The destination {path} is the source. Name another file.")
    if old and not overwrite:
        raise OutputError(f"{folder / old[0]} already exists. Pass --overwrite to replace it.")
    return Destination(folder, folder / f".{stem}{STAGE}", old, [])


def check_folder(
    folder: Path, source: Path, source_files: Iterable[Path], files: Iterable[OutputFile], overwrite: bool
) -> Destination:
    """Refuse a destination that holds the source, or anything but a checkpoint that may be replaced."""
    if not folder.is_dir():
        if is_weight_file(folder.name):
            raise OutputError(f"{folder} is named like a file, but this format is written as a folder. Name a folder.")
        if os.path.lexists(folder):
            raise OutputError(f"{folder} exists and is not a folder. Name a new or empty folder.")
        return Destination(folder, folder / STAGE, [], [])
    # A source file counts both where its link is and where that leads.
    ends = {end for path in (source, *source_files) for end in (path.resolve(), path.parent.resolve())}
    if any(place.samefile(folder) for place in ends.union(*(end.parents for end in ends))):
        raise OutputError(f"The destination {folder} is or holds the source {source}. Name another folder.")
    if names := _contents(folder):
        if not ({CONFIG, PROVENANCE} & names and any(map(is_weight_file, names))):
            raise OutputError(
                f"{folder} is not empty, and holds no checkpoint for --overwrite to replace. "
                "Name a new or empty folder."
            )
        if not overwrite:
            raise OutputError(f"{folder} already holds a checkpoint. Pass --overwrite to replace it.")
    new_names = {file.name for file in files}
    replaced = _outdated(folder, new_names)
    warnings = []
    if removed := [name for name in replaced if name not in new_names]:
        warnings.append(f"--overwrite removes these files of the old checkpoint: {', '.join(removed)}.")
    if others := sorted(names - {name.partition("/")[0] for name in replaced}):
        warnings.append(f"--overwrite leaves in place what is no part of a checkpoint: {some_of(others)}.")
    return Destination(folder, folder / STAGE, replaced, warnings)


def _contents(folder: Path) -> set[str]:
    return set(os.listdir(folder)) - _NOT_CONTENT if folder.is_dir() else set()


def _outdated(folder: Path, new_names: Collection[str]) -> list[str]:
    """The files of the old checkpoint, its config first. What no loader reads is not ours to remove."""
    names = {name for name in _contents(folder) if _READ_BY_LOADERS.fullmatch(name)}
    names.update(new_names)
    present = [name for name in names if (folder / name).is_file() or (folder / name).is_symlink()]
    return sorted(present, key=lambda name: (name != CONFIG, name))


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free


def lack_of_space(folder: Path, needed_bytes: int) -> str:
    return (
        f"{folder} needs {format_size(needed_bytes)} ({needed_bytes:,} bytes), and its disk has "
        f"{format_size(free_bytes(folder))} free. Make room, or name a folder on another disk."
    )
