"""What may be written where, and what `--overwrite` may remove."""

import filecmp
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantkit.engine.publishing import is_unsettled
from quantkit.errors import OutputError
from quantkit.inventory import CONFIG, PROVENANCE, is_weight_file
from quantkit.layout import OutputFile
from quantkit.names import some_of
from quantkit.paths import as_path

STAGE = ".quantkit-partial"
PARTIAL = ".partial"

_NOT_CONTENT = {STAGE, "lost+found", ".DS_Store"}
_MODEL_WEIGHTS = re.compile(r"(pytorch_)?model.*\.(safetensors|bin)(\.index\.json)?")
_TEMPLATES = "additional_chat_templates"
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


def as_place(dst: str | os.PathLike[str]) -> Path:
    """Absolute and without "..", behind which a folder that is yet to be made could hide the source."""
    parts = as_path(dst, "DST").parts
    end = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return Path(os.path.realpath(Path(*parts[:end])), *parts[end:])


def stages_at(dst: Path) -> list[Path]:
    """Those that a conversion to `dst`, as a folder or as a file, may have left."""
    stages = [dst.parent / f".{dst.stem}{STAGE}"]
    with suppress(OSError):
        stages += (dst / name for name in sorted(os.listdir(dst)) if name.startswith(".") and name.endswith(STAGE))
    return [stage for stage in stages if os.path.isdir(stage) and not stage.is_symlink()]


def check_file(
    dst: Path, folder: Path, stem: str, suffix: str, source: Path, source_files: Collection[Path], overwrite: bool
) -> Destination:
    """For an output of one file or its parts, which shares its folder with whatever is there."""
    if not (existing := nearest_existing(folder)).is_dir():
        raise OutputError(f"{existing} exists and is not a folder. Name a {suffix} file or a folder.")
    stage = _check_stage(folder / f".{stem}{STAGE}")
    if dst.is_dir() and dst.samefile(source):
        raise OutputError(f"The destination {dst} is the source {source}. Name a {suffix} file, or another folder.")
    if stage.exists() and _holds(stage, (source, *source_files)):
        raise OutputError(f"{stage}, where the output is staged, holds the source {source}. Name another file.")
    if is_unsettled(stage):
        return _unsettled(stage)
    ours = re.compile(rf"{re.escape(stem)}(-\d{{5}}-of-\d{{5}})?{re.escape(suffix)}")
    old = sorted(filter(ours.fullmatch, _contents(folder)))
    for path in (folder / name for name in old):
        if path.is_dir():
            raise OutputError(f"{path} is a folder. Name another file.")
        if path.exists() and (same := [file for file in source_files if path.samefile(file)]):
            raise OutputError(f"The destination {path} is the source {min(same)}. Name another file.")
    if old and not overwrite:
        raise OutputError(f"{folder / old[0]} already exists. Pass --overwrite to replace it.")
    return Destination(folder, stage, old, [])


def check_folder(
    folder: Path, source: Path, source_files: Collection[Path], files: Collection[OutputFile], overwrite: bool
) -> Destination:
    """Refuse a destination that holds the source, or anything but a checkpoint that may be replaced."""
    if not folder.is_dir():
        if source.is_file() and folder.exists() and folder.samefile(source):
            raise OutputError(f"The destination {folder} is the source {source}. Name a new or empty folder.")
        if is_weight_file(folder.name):
            raise OutputError(f"{folder} is named like a file, but this format is written as a folder. Name a folder.")
        if not (existing := nearest_existing(folder)).is_dir():
            raise OutputError(f"{existing} exists and is not a folder. Name a new or empty folder.")
        return Destination(folder, folder / STAGE, [], [])
    # A subfolder of the old output may be a link to one of the source.
    subfolders = {(folder / file.name).parent for file in files} - {folder}
    for place in (folder, *sorted(filter(Path.is_dir, subfolders))):
        if _holds(place, (source, *source_files)):
            raise OutputError(f"The destination {place} is or holds the source {source}. Name another folder.")
    if is_unsettled(_check_stage(folder / STAGE)):
        return _unsettled(folder / STAGE)
    return _check_replacing(folder, files, overwrite)


def _check_replacing(folder: Path, files: Collection[OutputFile], overwrite: bool) -> Destination:
    names, new_names = _contents(folder), {file.name for file in files}
    ours = PROVENANCE in names and any(map(is_weight_file, names))
    if names and not (ours or (CONFIG in names and any(map(_MODEL_WEIGHTS.fullmatch, names)))):
        raise OutputError(
            f"{folder} is not empty ({some_of(sorted(names))}), and holds no checkpoint for --overwrite to "
            "replace. Name a new or empty folder."
        )
    if blocked := sorted(name for name in new_names if (folder / name).is_dir()):
        raise OutputError(f"{folder / blocked[0]} is a folder, where the output has a file. Move it away.")
    replaced = _outdated(folder, new_names)
    warnings = []
    if removed := [name for name in replaced if name not in new_names]:
        warnings.append(f"--overwrite removes these files of the old checkpoint: {', '.join(removed)}.")
    if edited := sorted(file.name for file in files if _is_edited(folder, file)):
        warnings.append(f"--overwrite replaces these files with the source's, which differ: {', '.join(edited)}.")
    if names and not overwrite:
        raise OutputError(
            " ".join([f"{folder} already holds a checkpoint. Pass --overwrite to replace it.", *warnings])
        )
    if others := sorted(names - {name.partition("/")[0] for name in replaced}):
        warnings.append(f"--overwrite leaves in place what is no part of a checkpoint: {some_of(others)}.")
    return Destination(folder, folder / STAGE, replaced, warnings)


def nearest_existing(folder: Path) -> Path:
    return next(place for place in (folder, *folder.parents) if os.path.lexists(place))


def _check_stage(stage: Path) -> Path:
    if stage.is_symlink() or stage.is_file():
        raise OutputError(f"{stage} is a link or a file, where quantkit stages its output in a folder. Remove it.")
    return stage


def _unsettled(stage: Path) -> Destination:
    """What is in the folder cannot be judged until the publication is settled, under the lock."""
    warning = f"Another run began to publish in {stage.parent}. A real run first puts back what was there."
    return Destination(stage.parent, stage, [], [warning])


def _holds(folder: Path, paths: Iterable[Path]) -> bool:
    ends = {end for path in paths for end in _stations(path)}
    return any(place.exists() and place.samefile(folder) for place in ends.union(*(end.parents for end in ends)))


def _stations(path: Path) -> Iterator[Path]:
    """Where a path leads, and the folder of each link on the way there."""
    yield path.resolve()
    for step in (path, *path.parents):
        if step.is_symlink():
            yield step.parent.resolve()
            yield from _stations(step.parent.resolve() / step.readlink())


def _contents(folder: Path) -> set[str]:
    return set(os.listdir(folder)) - _NOT_CONTENT if folder.is_dir() else set()


def _outdated(folder: Path, new_names: Collection[str]) -> list[str]:
    """The files of the old checkpoint, its config first. What no loader reads is not ours to remove."""
    names = {name for name in _contents(folder) if _READ_BY_LOADERS.fullmatch(name)}
    names.update(new_names, _old_templates(folder, new_names))
    present = [name for name in names if (folder / name).is_file() or (folder / name).is_symlink()]
    return sorted(present, key=lambda name: (name != CONFIG, name))


def _old_templates(folder: Path, new_names: Iterable[str]) -> list[str]:
    """A link to a folder of them goes as a link, unless the output is written through it."""
    if (folder / _TEMPLATES).is_symlink() and not any(name.startswith(f"{_TEMPLATES}/") for name in new_names):
        return [_TEMPLATES]
    return [f"{_TEMPLATES}/{path.name}" for path in (folder / _TEMPLATES).glob("*.jinja")]


def _is_edited(folder: Path, file: OutputFile) -> bool:
    """Whether a copy would replace other content that is not the old model's, such as a model card."""
    old = folder / file.name
    if not isinstance(file.head, Path) or _READ_BY_LOADERS.fullmatch(file.name) or not old.is_file():
        return False
    return not (os.access(old, os.R_OK) and filecmp.cmp(old, file.head, shallow=False))
