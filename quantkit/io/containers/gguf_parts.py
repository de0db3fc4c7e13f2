"""Split GGUF models, as gguf-split writes them. Each part is a valid file, and the first holds the metadata."""

import re
from collections.abc import Mapping
from pathlib import Path

from quantkit.core import limits
from quantkit.core.errors import UsageError, refuse
from quantkit.core.layout import OutputFile
from quantkit.io import remote
from quantkit.io.containers.gguf import Header, Metadata, TensorInfo, Value, lay_out_file, padded, read_header

_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")


def _part_name(stem: str, index: int, count: int) -> str:
    return f"{stem}-{index + 1:05}-of-{count:05}.gguf"


def first_part(path: Path) -> Path:
    match = _PART.fullmatch(path.name)
    return path.with_name(_part_name(match["stem"], 0, int(match["count"]))) if match else path


def _int_key(header: Header, key: str) -> int:
    value = header.metadata.get(key)
    return value.data if value and isinstance(value.data, int) else 0


def read_parts(first: Path) -> Header:
    header = read_header(first)
    if (count := _int_key(header, "split.count")) < 2:
        return header
    limits.SHARDS.check(count, first)
    match, refetch = _PART.fullmatch(first.name), "Fetch all the parts again."
    if not match or int(match["count"]) != count or _int_key(header, "split.no"):
        remedy = f"They must be named like {_part_name('x', 0, count)}."
        raise refuse("index-mismatch", first, f"is one of {count} parts", remedy)
    paths = [first.with_name(_part_name(match["stem"], index, count)) for index in range(1, count)]
    map_files = remote.in_parallel if remote.find(first) else map
    for index, (path, part) in enumerate(zip(paths, map_files(read_header, paths), strict=True), 1):
        if _int_key(part, "split.no") != index or part.tensors.keys() & header.tensors.keys():
            raise refuse("index-mismatch", path, f"is not part {index + 1} of {first.name}", refetch)
        header.tensors.update(part.tensors)
        limits.TENSORS.check(len(header.tensors), first)
    if len(header.tensors) != (total := _int_key(header, "split.tensors.count")):
        raise refuse("index-mismatch", first, f"and its parts hold {len(header.tensors)} tensors, not {total}", refetch)
    return header


def lay_out_parts(
    stem: str,
    metadata: Metadata,
    vectors: Mapping[str, bytes],
    tensors: Mapping[str, TensorInfo],
    max_bytes: int | None,
) -> tuple[list[OutputFile], dict[str, TensorInfo]]:
    """Return the files, first part last, and each tensor's location. The F32 `vectors` are written with the header."""
    parts = [{name: TensorInfo("F32", (len(data) // 4,)) for name, data in vectors.items()}]
    used_bytes = 0
    for name, tensor in tensors.items():
        if max_bytes and used_bytes and used_bytes + tensor.nbytes > max_bytes:
            parts.append({})
            used_bytes = 0
        parts[-1][name] = tensor
        used_bytes += tensor.nbytes
    if len(parts) == 1 and _PART.fullmatch(f"{stem}.gguf"):
        raise UsageError(f"{stem}.gguf is named like a part of a split model. Choose a name without the numbers.")

    limits.SHARDS.check(len(parts), "This --max-shard-size")
    files, placed = [], {}
    for index, part in enumerate(parts):
        name, keys = f"{stem}.gguf", metadata
        if len(parts) > 1:
            name = _part_name(stem, index, len(parts))
            keys = ({} if index else metadata) | {
                "split.no": Value("u16", index),
                "split.count": Value("u16", len(parts)),
                "split.tensors.count": Value("i32", sum(map(len, parts))),
            }
        head, size, header = lay_out_file(name, keys, part)
        head += b"".join(data.ljust(padded(len(data)), b"\0") for data in vectors.values() if not index)
        files.append(OutputFile(name, size, head, read_header))
        placed.update(header.tensors)
    return files[::-1], placed
