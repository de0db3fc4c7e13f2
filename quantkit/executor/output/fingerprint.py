"""What decides an output's bytes, in a form that is the same in every process. It reads no tensor data."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.errors import CheckpointError
from quantkit.core.layout import OutputFile
from quantkit.core.names import some_of
from quantkit.core.version import __version__
from quantkit.executor.tasks import Job
from quantkit.formats.base import Request
from quantkit.io.source import Source


class Stamp(NamedTuple):
    """The device number is left out, because it may change when the disk is mounted again."""

    real_path: str
    size: int
    mtime_ns: int
    ctime_ns: int
    """Shows an edit after which mtime was put back."""
    inode: int
    """Counts only between runs. FAT and FUSE may number a file anew, which is no reason to refuse an output."""


Stamps = Mapping[Path, Stamp | None]


class Fingerprint(NamedTuple):
    inputs: Stamps
    record: Json

    def difference(self, earlier: Json) -> str | None:
        """Why work done under the `earlier` record is of no use, if it is not."""
        now = self.record
        if earlier["quantkit"] != now["quantkit"]:
            return f"it was made by quantkit {earlier['quantkit']}, and this is {now['quantkit']}"
        if flags := _differing(earlier["flags"], now["flags"]):
            return f"{' and '.join(flags)} changed"
        if files := _differing(earlier["inputs"], now["inputs"]):
            same_files = earlier["inputs"].keys() == now["inputs"].keys()
            return f"{some_of(files)} changed" if same_files else f"the source's files changed, in {some_of(files)}"
        return "the layout of the output changed" if earlier["layout"] != now["layout"] else None

    def way_back(self, earlier: Json) -> str | None:
        """How to continue the earlier work, if the same command now reaches the same model on the hub differently."""
        before, now = earlier.get("hub"), self.record["hub"]
        if not (before and now) or before == now or earlier["flags"] != self.record["flags"]:
            return None
        if before["name"].partition("@")[0] != now["name"].partition("@")[0]:
            return None
        return f"convert {before['name']} {'with' if before['streamed'] else 'without'} --stream"

    def check_inputs(self) -> None:
        def same(before: Stamp | None, now: Stamp | None) -> bool:
            return before == (now._replace(inode=before.inode) if before and now else now)

        if changed := sorted(str(path) for path, stamp in self.inputs.items() if not same(stamp, _stamp(path))):
            raise CheckpointError(
                f"{some_of(changed)} changed during the conversion, so nothing was published. "
                "Convert again once nothing writes to the source."
            )


def stamp_source(source: Source, imatrix: Path | None) -> Stamps:
    """Every file that may turn out to be an input. Call it before their headers are read."""
    names = {*source.inventory.shards, *source.inventory.side_files}
    with suppress(PermissionError):  # a file can be readable in a folder that is not
        names.update(os.listdir(source.folder))
    paths = {source.path, *(source.folder / name for name in names), *([imatrix] if imatrix else [])}
    return {path: _stamp(path) for path in paths}


def take_fingerprint(
    source: Source,
    stamps: Stamps,
    checkpoint: Checkpoint,
    to: str,
    request: Request,
    files: Sequence[OutputFile],
    jobs: Sequence[Job],
) -> Fingerprint:
    paths = checkpoint.files | set(map(Path, {part.path for job in jobs for part in job.source.parts.values()}))
    paths |= {file.head for file in files if isinstance(file.head, Path)}
    paths |= source.descriptions
    paths |= {request.imatrix} if request.imatrix else set()
    if mirror := source.mirror:  # its files are new in each run, and the commit vouches for them
        paths = {path for path in paths if not path.is_relative_to(mirror)}
    inputs = {path: stamps[path] if path in stamps else _stamp(path) for path in paths}
    record = {
        "quantkit": __version__,
        "hub": {"name": source.name, "streamed": bool(mirror)} if "/" in source.name else None,
        "flags": {
            "--to": to,
            "--option": request.options.model_dump(mode="json"),
            "--skip": request.skip,
            "--max-shard-size": request.max_shard_bytes,
            "--imatrix": request.imatrix and os.path.realpath(request.imatrix),
            "--calibrate": request.provenance.get("calibration"),
        },
        "inputs": {stamp.real_path: stamp[1:] for stamp in inputs.values() if stamp},
        "layout": _digest(files, jobs, f"{mirror}/" if mirror else ""),
    }
    return Fingerprint(inputs, json.loads(json.dumps(record)))  # as it will come back from a journal


def _stamp(path: Path) -> Stamp | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return Stamp(os.path.realpath(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def _differing(earlier: Json, now: Json) -> list[str]:
    return sorted(key for key in earlier.keys() | now.keys() if earlier.get(key) != now.get(key))


def _digest(files: Iterable[OutputFile], jobs: Iterable[Job], mirror: str) -> str:
    digest, spell = hashlib.sha256(), cache(_spell)
    real = cache(lambda path: os.path.realpath(path).removeprefix(mirror))

    def describe(weight: Weight, is_source: bool) -> object:
        parts = [(key, real(part.path) if is_source else part.path, part[1:]) for key, part in weight.parts.items()]
        return weight.name, weight.shape, spell(weight.encoding), parts

    for name, size, head, *_ in files:
        content = real(head) if isinstance(head, Path) else hashlib.sha256(head).hexdigest()
        digest.update(ascii((name, size, content)).encode())
    for job in jobs:
        importance = job.importance and job.importance[1:]
        sides = describe(job.source, True), describe(job.target, False)
        digest.update(ascii((job.step.name, sides, job.scale_group, importance)).encode())
    return digest.hexdigest()


def _spell(value: object) -> str:
    """Like `repr`, without addresses or an order that follows the hash seed."""
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(_spell, value)))}}}"
    if isinstance(value, tuple | list):
        return f"({','.join(map(_spell, value))})"
    if dataclasses.is_dataclass(value):
        return type(value).__qualname__ + _spell([getattr(value, each.name) for each in dataclasses.fields(value)])
    if type(value).__repr__ is object.__repr__:
        return type(value).__qualname__ + _spell(sorted(getattr(value, "__dict__", {}).items()))
    return repr(value)
