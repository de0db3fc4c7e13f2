"""Fingerprint everything that determines an output's bytes, to decide whether an interrupted run can resume.

The fingerprint is the same in every process, and computing it reads no tensor data.
"""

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
    """The `stat` fields that reveal a changed file. The device number is left out, since a remount may change it."""

    real_path: str
    size: int
    mtime_ns: int
    ctime_ns: int
    """Reveals an edit after which the mtime was restored."""
    inode: int
    """Compared only between runs. FAT and FUSE may renumber a file, which is no reason to refuse an output."""


Stamps = Mapping[Path, Stamp | None]


class Fingerprint(NamedTuple):
    inputs: Stamps
    record: Json

    def difference(self, earlier: Json) -> str | None:
        """Return why work done under the `earlier` fingerprint cannot be reused, or None if it can."""
        now = self.record
        if earlier["quantkit"] != now["quantkit"]:
            return f"it was made by quantkit {earlier['quantkit']}, and this is {now['quantkit']}"
        if flags := _changed_keys(earlier["flags"], now["flags"]):
            return f"{' and '.join(flags)} changed"
        if files := _changed_keys(earlier["inputs"], now["inputs"]):
            same_files = earlier["inputs"].keys() == now["inputs"].keys()
            return f"{some_of(files)} changed" if same_files else f"the source's files changed, in {some_of(files)}"
        return "the layout of the output changed" if earlier["layout"] != now["layout"] else None

    def resume_hint(self, earlier: Json) -> str | None:
        """Return how to resume, if the run differs only in the hub model's commit or in the use of `--stream`."""
        before, now = earlier.get("hub"), self.record["hub"]
        if not (before and now) or before == now or earlier["flags"] != self.record["flags"]:
            return None
        if before["name"].partition("@")[0] != now["name"].partition("@")[0]:
            return None
        return f"convert {before['name']} {'with' if before['streamed'] else 'without'} --stream"

    def check_inputs(self) -> None:
        """Refuse to publish if an input file has changed since it was stamped."""

        def same(before: Stamp | None, now: Stamp | None) -> bool:
            return before == (now._replace(inode=before.inode) if before and now else now)

        if changed := sorted(str(path) for path, stamp in self.inputs.items() if not same(stamp, _stamp(path))):
            raise CheckpointError(
                f"{some_of(changed)} changed during the conversion, so no output was written. "
                "Convert again once nothing writes to the source."
            )


def stamp_source(source: Source, imatrix: Path | None) -> Stamps:
    """Stamp every file that may turn out to be an input. Call this before any header is read."""
    names = {*source.inventory.shards, *source.inventory.side_files}
    with suppress(PermissionError):  # a file can be readable in a folder that is not
        names.update(os.listdir(source.folder))
    paths = {source.path, *(source.folder / name for name in names), *([imatrix] if imatrix else [])}
    of_adapter = stamp_source(source.adapter, None) if source.adapter else {}
    return {**of_adapter, **{path: _stamp(path) for path in paths}}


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
    paths |= source.metadata_files
    paths |= {request.imatrix} if request.imatrix else set()
    if mirror := source.mirror:  # its placeholder files are new in each run, and the hub commit identifies them
        paths = {path for path in paths if not path.is_relative_to(mirror)}
    inputs = {path: stamps[path] if path in stamps else _stamp(path) for path in paths}
    record = {
        "quantkit": __version__,
        "hub": {"name": source.name, "streamed": bool(mirror)} if "/" in source.name else None,
        "flags": {
            "--to": to,
            "--option": request.options.model_dump(mode="json"),
            "--skip": request.skip,
            **({"--include": request.include} if request.include else {}),
            "--max-shard-size": request.max_shard_bytes,
            "--imatrix": request.imatrix and os.path.realpath(request.imatrix),
            **({"the server's hashes": "absent"} if source.unverified else {}),
            "--calibrate": request.provenance.get("calibration"),
        },
        "inputs": {stamp.real_path: stamp[1:] for stamp in inputs.values() if stamp},
        "layout": _layout_digest(files, jobs, f"{mirror}/" if mirror else ""),
    }
    return Fingerprint(inputs, json.loads(json.dumps(record)))  # in the form that is read back from a journal


def _stamp(path: Path) -> Stamp | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return Stamp(os.path.realpath(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def _changed_keys(earlier: Json, now: Json) -> list[str]:
    return sorted(key for key in earlier.keys() | now.keys() if earlier.get(key) != now.get(key))


def _layout_digest(files: Iterable[OutputFile], jobs: Iterable[Job], mirror: str) -> str:
    digest, stable_repr = hashlib.sha256(), cache(_stable_repr)
    real = cache(lambda path: os.path.realpath(path).removeprefix(mirror))

    def describe(weight: Weight, is_source: bool) -> object:
        parts = [(key, real(part.path) if is_source else part.path, part[1:]) for key, part in weight.parts.items()]
        return weight.name, weight.shape, stable_repr(weight.encoding), parts

    for name, size, head, *_ in files:
        content = real(head) if isinstance(head, Path) else hashlib.sha256(head).hexdigest()
        digest.update(ascii((name, size, content)).encode())
    for job in jobs:
        importance = job.importance and job.importance.tensor[1:]
        sides = describe(job.source, True), describe(job.target, False)
        digest.update(ascii((job.step.name, sides, job.scale_group, importance)).encode())
        if rescaling := job.rescaling:  # another device may measure other factors
            digest.update(rescaling.rows + rescaling.columns)
    return digest.hexdigest()


def _stable_repr(value: object) -> str:
    """Like `repr`, but without memory addresses, and with sets in an order that does not depend on the hash seed."""
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(_stable_repr, value)))}}}"
    if isinstance(value, tuple | list):
        return f"({','.join(map(_stable_repr, value))})"
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, each.name) for each in dataclasses.fields(value)]
        return type(value).__qualname__ + _stable_repr(fields)
    if type(value).__repr__ is object.__repr__:
        return type(value).__qualname__ + _stable_repr(sorted(getattr(value, "__dict__", {}).items()))
    return repr(value)
