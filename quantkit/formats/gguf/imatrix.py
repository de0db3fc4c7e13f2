"""Importance matrices, in both of llama.cpp's file forms. Only the ratios within a row matter, so sums will do."""

import struct
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import BinaryIO, NamedTuple

from quantkit.core import limits
from quantkit.core.errors import CheckpointError, refuse, truncated
from quantkit.core.stored_tensor import StoredTensor
from quantkit.io.containers.gguf import MAGIC, TensorInfo, Value, lay_out_file, padded, read_header
from quantkit.io.files import opened

_SUMS = ".in_sum2"
_REMEDY = "Make one with llama-imatrix."


class Entry(NamedTuple):
    sums: bytes
    """Float32 [matrices, columns]."""
    tokens: Sequence[int]
    """Those behind each matrix's sums."""


def dump_imatrix(entries: Mapping[str, Entry], text: str, windows: int, context: int) -> bytes:
    metadata = {
        "general.type": Value("string", "imatrix"),
        "imatrix.datasets": Value("string", [text]),
        "imatrix.chunk_count": Value("u32", windows),
        "imatrix.chunk_size": Value("u32", context),
    }
    tensors, data = {}, []
    for name, (sums, counts) in entries.items():
        for suffix, values in ((_SUMS, sums), (".counts", struct.pack(f"<{len(counts)}f", *counts))):
            tensors[name + suffix] = TensorInfo("F32", (len(counts), len(values) // 4 // len(counts)))
            data.append(values.ljust(padded(len(values)), b"\0"))
    return b"".join([lay_out_file("the importance matrix", metadata, tensors)[0], *data])


def is_imatrix(path: Path) -> bool:
    try:
        return bool(read_imatrix(path))
    except CheckpointError:
        return False


def read_imatrix(path: Path) -> dict[str, StoredTensor]:
    """Each GGUF tensor's summed squared inputs, flat, with one row of columns after another for its experts."""
    with opened(path) as (file, size):
        entries = _from_gguf(path) if file.read(4) == MAGIC else _from_legacy(file, path, size)
    if not entries:
        raise refuse("unknown-format", path, "is not an importance matrix", _REMEDY)
    return entries


def _from_gguf(path: Path) -> dict[str, StoredTensor]:
    return {
        name.removesuffix(_SUMS): StoredTensor(tensor.path, tensor.offset, "F32", (prod(tensor.shape),))
        for name, tensor in read_header(path).tensors.items()
        if name.endswith(_SUMS) and tensor.type == "F32"
    }


def _from_legacy(file: BinaryIO, path: Path, size: int) -> dict[str, StoredTensor] | None:
    """This form has no magic, so a file that fails within its first name is taken to be something else."""

    def number() -> int:
        data = file.read(4)
        if len(data) < 4:
            raise truncated(path, 4 - len(data), exact=False)
        return int(struct.unpack("<I", data)[0])

    file.seek(0)
    if size < 8:
        return None
    entries: dict[str, StoredTensor] = {}
    for _ in range(total := number()):
        length = number()
        if not entries and not 0 < length <= limits.NAME_BYTES.most:
            return None
        limits.TENSORS.check(total, path)
        limits.NAME_BYTES.check(length, path)
        name, _calls, count = file.read(length).decode("utf-8", "replace"), number(), number()
        if name in entries:
            raise refuse("duplicate-tensor", path, f"names {name} twice", _REMEDY)
        if not count:
            raise refuse("damaged-file", path, f"has no values for {name}", _REMEDY)
        entries[name] = StoredTensor(str(path), file.tell(), "F32", (count,))
        if (end := file.tell() + 4 * count) > size:
            raise truncated(path, end - size, exact=False)
        file.seek(end)
    return entries
