"""Check a destination and its free space before writing, and decide which files `--overwrite` may remove."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantkit.core.errors import CheckpointError, OutputError
from quantkit.core.layout import OutputFile
from quantkit.core.names import listed, some_of
from quantkit.core.sizes import format_size
from quantkit.executor.output.publishing import has_pending_publish
from quantkit.io import remote
from quantkit.io.files import ADAPTER_CONFIG, CONFIG, MODULES, PROVENANCE, as_path, is_weight_file, nearest_existing
from quantkit.io.inventory import choose_weights, index_name
from quantkit.io.side_files import PARAMS, STANDARD_FILE, is_optional, select_side_files, vocabulary_names
from quantkit.io.source import Source

STAGE = ".quantkit-partial"
PARTIAL = ".partial"

_IGNORED_NAMES = {STAGE, "lost+found", ".DS_Store"}
_MODEL_WEIGHTS = re.compile(r"(pytorch_)?model([-_]\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_MODULE_FILE = re.compile(rf"\d+_\w+/(.+/)?({_MODEL_WEIGHTS.pattern}|{STANDARD_FILE.pattern})")
_TEMPLATES = "additional_chat_templates"
# Left beside the output, any of these files would change how the model is loaded.
_READ_BY_LOADERS = re.compile(
    r"(?!adapter_)[^/]*\.safetensors(\.index\.json)?|pytorch_model[^/]*\.bin(\.index\.json)?"
    rf"|{re.escape(ADAPTER_CONFIG)}|params\.json|{STANDARD_FILE.pattern}"
)
_VOCABULARIES = {"vocab.txt", "vocab.json", "merges.txt"}  # a tokenizer's files, or a user's own


class Destination(NamedTuple):
    folder: Path
    stage: Path
    outdated: list[str]
    """The files of the old output, starting with the one that makes it loadable."""
    warnings: list[str]


def resolve_destination(dst: str | os.PathLike[str]) -> Path:
    """Return an absolute path without "..", so that a path such as `new/../source` cannot hide the source."""
    parts = as_path(dst, "DST").parts
    end = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return Path(os.path.realpath(Path(*parts[:end])), *parts[end:])


def find_stages(dst: Path) -> list[Path]:
    """Return the staging folders that a conversion to `dst`, as a folder or as a file, may have left behind."""
    stages = [dst.parent / f".{dst.stem}{STAGE}"]
    with suppress(OSError):
        stages += (dst / name for name in sorted(os.listdir(dst)) if name.startswith(".") and name.endswith(STAGE))
    return [stage for stage in stages if os.path.isdir(stage) and not stage.is_symlink()]


def check_file(
    dst: Path,
    folder: Path,
    stem: str,
    suffix: str,
    source: Source,
    source_files: Collection[Path],
    files: Collection[OutputFile],
    overwrite: bool,
) -> Destination:
    """Check the destination of a single-file output, or of its split parts. The folder may contain other files."""
    if not (existing := nearest_existing(folder)).is_dir():
        raise OutputError(f"{existing} exists and is not a folder. Name a {suffix} file or a folder.")
    stage = _check_stage(folder / f".{stem}{STAGE}")
    if dst.is_dir() and dst.samefile(source.path):
        raise OutputError(
            f"The destination {dst} is the source {source.path}. Name a {suffix} file, or another folder."
        )
    if stage.exists() and _contains(stage, (source.path, *source_files)):
        raise OutputError(f"{stage}, where the output is staged, holds the source {source.path}. Name another file.")
    if has_pending_publish(stage):
        return _pending_destination(stage)
    ours = re.compile(rf"{re.escape(stem)}(-\d{{5}}-of-\d{{5}})?{re.escape(suffix)}")
    new = {file.name for file in files}
    present = sorted(name for name in _contents(folder) if name in new or ours.fullmatch(name))
    for path in (folder / name for name in present):
        if path.is_dir():
            raise OutputError(f"{path} is a folder. Name another file.")
        if path.exists() and (same := [file for file in source_files if path.samefile(file)]):
            raise OutputError(f"The destination {path} is the source {min(same)}. Name another file.")
    old = present
    if replaces := next((file.replaces for file in files if file.replaces), None):
        old = [path.name for path in replaces([folder / name for name in present])]
    _refuse_conflicts(folder, new.intersection(present) - {*old})
    if old and not overwrite:
        raise OutputError(f"{folder / old[0]} already exists. Pass --overwrite to replace it.")
    lost = listed([name for name in source.inventory.side_files if is_weight_file(name)])
    return Destination(folder, stage, old, [f"Left out {lost}: a {suffix} file holds only one model."] if lost else [])


def check_folder(
    folder: Path, source: Path, source_files: Collection[Path], files: Collection[OutputFile], overwrite: bool
) -> Destination:
    """Refuse a destination folder that contains the source, or anything but a checkpoint that may be replaced."""
    if not folder.is_dir():
        if source.is_file() and folder.exists() and folder.samefile(source):
            raise OutputError(f"The destination {folder} is the source {source}. Name a new or empty folder.")
        if is_weight_file(folder.name):
            raise OutputError(f"{folder} is named like a file, but this format is written as a folder. Name a folder.")
        if not (existing := nearest_existing(folder)).is_dir():
            raise OutputError(f"{existing} exists and is not a folder. Name a new or empty folder.")
        return Destination(folder, folder / STAGE, [], [])
    # A subfolder of the old output may be a symlink into the source.
    subfolders = {(folder / file.name).parent for file in files} - {folder}
    for place in (folder, *sorted(filter(Path.is_dir, subfolders))):
        if _contains(place, (source, *source_files)):
            held = (
                source
                if _contains(place, (source,))
                else min(each for each in source_files if _contains(place, (each,)))
            )
            raise OutputError(f"The destination {place} is or holds the source {held}. Name another folder.")
    if has_pending_publish(_check_stage(folder / STAGE)):
        return _pending_destination(folder / STAGE)
    return _check_overwrite(folder, files, overwrite)


def _check_overwrite(folder: Path, files: Collection[OutputFile], overwrite: bool) -> Destination:
    names, new = _contents(folder), {file.name: file for file in files}
    if names and not (PROVENANCE in names or (CONFIG in names and any(map(_MODEL_WEIGHTS.fullmatch, names)))):
        raise OutputError(
            f"{folder} is not empty ({some_of(sorted(names))}), and holds no checkpoint for --overwrite to "
            "replace. Name a new or empty folder."
        )
    old = _old_checkpoint_files(folder, names, new)
    # Nothing is lost where a file already has the content that would be copied over it.
    old |= {name for name in new.keys() - old if _is_inside(folder, name) and _is_same(folder / name, new[name])}
    conflicts = {*filter(_READ_BY_LOADERS.fullmatch, names), *_templates(folder)}
    if strays := (names & _VOCABULARIES) - old - new.keys():
        read = vocabulary_names(new, lambda name: new[name].head) if "tokenizer.json" in new else _VOCABULARIES
        conflicts |= strays & read
    in_the_way = {name for name in new if os.path.lexists(folder / name)}
    subfolders = {parent for name in new for parent in Path(name).parents[:-1]}
    not_folders = {str(each) for each in subfolders if (folder / each).is_symlink() or (folder / each).is_file()}
    _refuse_conflicts(folder, (in_the_way - old) | not_folders, conflicts - old)
    replaced = sorted(old, key=lambda name: (name != CONFIG, name))
    warnings = []
    if removed := [name for name in replaced if name not in new]:
        warnings.append(f"--overwrite removes these files of the old checkpoint: {', '.join(removed)}.")
    if names and not overwrite:
        message = f"{folder} already holds a checkpoint. Pass --overwrite to replace it."
        raise OutputError(" ".join([message, *warnings]))
    if others := sorted(names - {name.partition("/")[0] for name in replaced}):
        warnings.append(f"--overwrite keeps the files that are not part of a checkpoint: {some_of(others)}.")
    return Destination(folder, folder / STAGE, replaced, warnings)


def _refuse_conflicts(folder: Path, overwritten: Iterable[str], loaded: Iterable[str] = ()) -> None:
    causes = dict.fromkeys(loaded, "loaded with the new model") | dict.fromkeys(overwritten, "overwritten")
    if causes:
        raise OutputError(
            f"In {folder}, {listed([f'{name} would be {causes[name]}' for name in sorted(causes)])}. "
            "--overwrite replaces only the old checkpoint's files. Move these away, or name another destination."
        )


def _check_stage(stage: Path) -> Path:
    if stage.is_symlink() or stage.is_file():
        raise OutputError(f"{stage} is a link or a file, where quantkit stages its output in a folder. Remove it.")
    return stage


def _pending_destination(stage: Path) -> Destination:
    """Skip the checks, which must wait until the pending publish is resolved under the lock."""
    warning = f"Another run began to move its output into {stage.parent}. A real run first puts back the old files."
    return Destination(stage.parent, stage, [], [warning])


def _contains(folder: Path, paths: Iterable[Path]) -> bool:
    ends = {end for path in paths for end in _link_chain(path)}
    return any(place.exists() and place.samefile(folder) for place in ends.union(*(end.parents for end in ends)))


def _link_chain(path: Path) -> Iterator[Path]:
    """Yield the resolved path, and the folder of each symlink that is followed to reach it."""
    yield path.resolve()
    for step in (path, *path.parents):
        if step.is_symlink():
            yield step.parent.resolve()
            yield from _link_chain(step.parent.resolve() / step.readlink())


def _contents(folder: Path) -> set[str]:
    return set(os.listdir(folder)) - _IGNORED_NAMES if folder.is_dir() else set()


def _old_checkpoint_files(folder: Path, names: set[str], new: Collection[str]) -> set[str]:
    """Return the files that are surely the old checkpoint's. A model card or licence may be the user's own."""
    files = [PROVENANCE, *filter(STANDARD_FILE.fullmatch, names), *_templates(folder)]
    if names & _VOCABULARIES and (vocabulary := vocabulary_names(names, folder.joinpath)) <= names:
        files += vocabulary
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    try:
        loaded = select_side_files(present, folder.joinpath)
    except CheckpointError:  # a corrupt list of modules names none
        loaded = select_side_files(present - {MODULES}, folder.joinpath)
    for name in loaded - (_VOCABULARIES if "tokenizer.json" in names else set()):
        is_module_file = _MODULE_FILE.fullmatch(name)
        # Remote code and rarer tokenizer files give way to a new file of the same name, but are never just removed.
        if name == PARAMS or is_module_file or (name in new and not is_optional(name)):
            files.append(name)
    with suppress(CheckpointError):  # If the shards cannot be identified, no weights may be removed.
        shards, _, index = choose_weights(names, folder.joinpath)
        files += [*filter(is_weight_file, shards), index] if index else filter(_MODEL_WEIGHTS.fullmatch, shards)
        files += map(index_name, shards[:1])  # even one of an earlier save
    return {name for name in files if _is_inside(folder, name)}


def _templates(folder: Path) -> list[str]:
    """Return the additional chat templates. A symlink to a folder of templates counts as one file."""
    if (folder / _TEMPLATES).is_symlink():
        return [_TEMPLATES]
    return [f"{_TEMPLATES}/{path.name}" for path in (folder / _TEMPLATES).glob("*.jinja")]


def _is_inside(folder: Path, name: str) -> bool:
    """Return whether `name` is a file or a symlink inside `folder`, and not behind a symlink to another folder."""
    path = Path(name)
    if path.is_absolute() or ".." in path.parts or any(os.path.islink(folder / each) for each in path.parents[:-1]):
        return False
    return bool(path.parts) and (os.path.isfile(folder / path) or os.path.islink(folder / path))


def _is_same(old: Path, new: OutputFile) -> bool:
    digest = _digest(new.head) if isinstance(new.head, Path) else None
    return (digest is not None and digest == _digest(old)) or bool(new.supersedes and new.supersedes(old))


def _digest(path: Path) -> str | None:
    """Return the SHA-256 of a regular file, local or on the hub, or None if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with on_hub.open() if (on_hub := remote.find(path)) else path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def has_free_space(destination: Destination, size: int) -> bool:
    return free_bytes(destination.folder) + _staged_bytes(destination.stage) >= size


def free_space_message(destination: Destination, size: int) -> str:
    free, staged_bytes = free_bytes(destination.folder), _staged_bytes(destination.stage)
    staged = f", of which {destination.stage} already holds {staged_bytes:,}" if staged_bytes else ""
    return (
        f"{destination.folder} needs {format_size(size)} ({size:,} bytes{staged}), and its disk has "
        f"{format_size(free)} free ({free:,} bytes). Free some space, or name a folder on another disk."
    )


def _staged_bytes(stage: Path) -> int:
    """Return the disk space of an unfinished run's files, including Ray attempts. The next run reuses or frees it."""
    staged_bytes = 0
    for folder, _, names in os.walk(stage):
        for name in (name for name in names if name.endswith(PARTIAL)):
            with suppress(FileNotFoundError):  # a dry run holds no lock
                staged_bytes += min((found := Path(folder, name).lstat()).st_size, found.st_blocks * 512)
    return staged_bytes
