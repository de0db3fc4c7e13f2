"""Importance matrices (imatrix): read llama.cpp's GGUF and legacy `.dat` files, and write the GGUF form."""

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

_SUMS_SUFFIX = ".in_sum2"
_REMEDY = "Make one with llama-imatrix."


class ImatrixEntry(NamedTuple):
    sums: bytes
    """The sum of squared inputs for each column, as float32 [matrices, columns]. Each expert is one matrix."""
    tokens: Sequence[int]
    """The number of tokens that were summed for each matrix."""


def dump_imatrix(entries: Mapping[str, ImatrixEntry], dataset: str, chunk_count: int, chunk_size: int) -> bytes:
    metadata = {
        "general.type": Value("string", "imatrix"),
        "imatrix.datasets": Value("string", [dataset]),
        "imatrix.chunk_count": Value("u32", chunk_count),
        "imatrix.chunk_size": Value("u32", chunk_size),
    }
    tensors, data = {}, []
    for name, (sums, counts) in entries.items():
        for suffix, values in ((_SUMS_SUFFIX, sums), (".counts", struct.pack(f"<{len(counts)}f", *counts))):
            tensors[name + suffix] = TensorInfo("F32", (len(counts), len(values) // 4 // len(counts)))
            data.append(values.ljust(padded(len(values)), b"\0"))
    return b"".join([lay_out_file("the importance matrix", metadata, tensors)[0], *data])


def is_imatrix(path: Path) -> bool:
    try:
        return bool(read_imatrix(path))
    except CheckpointError:
        return False


def read_imatrix(path: Path) -> dict[str, StoredTensor]:
    """Return each GGUF tensor's sums of squared inputs, as a flattened [experts, columns] array.

    The sums are not divided by the token counts, because only the ratios within a row matter.
    """
    with opened(path) as (file, size):
        entries = _from_gguf(path) if file.read(4) == MAGIC else _from_legacy(file, path, size)
    if not entries:
        raise refuse("unknown-format", path, "is not an importance matrix", _REMEDY)
    return entries


def _from_gguf(path: Path) -> dict[str, StoredTensor]:
    return {
        name.removesuffix(_SUMS_SUFFIX): StoredTensor(tensor.path, tensor.offset, "F32", (prod(tensor.shape),))
        for name, tensor in read_header(path).tensors.items()
        if name.endswith(_SUMS_SUFFIX) and tensor.type == "F32"
    }


def _from_legacy(file: BinaryIO, path: Path, size: int) -> dict[str, StoredTensor] | None:
    """Read a `.dat` file. It has no magic number, so return None if the first entry's name length is implausible."""

    def read_u32() -> int:
        data = file.read(4)
        if len(data) < 4:
            raise truncated(path, 4 - len(data), exact=False)
        return int(struct.unpack("<I", data)[0])

    file.seek(0)
    if size < 8:
        return None
    entries: dict[str, StoredTensor] = {}
    for _ in range(total := read_u32()):
        length = read_u32()
        if not entries and not 0 < length <= limits.NAME_BYTES.max:
            return None
        limits.TENSORS.check(total, path)
        limits.NAME_BYTES.check(length, path)
        name, _calls, count = file.read(length).decode("utf-8", "replace"), read_u32(), read_u32()
        if name in entries:
            raise refuse("duplicate-tensor", path, f"names {name} twice", _REMEDY)
        if not count:
            raise refuse("damaged-file", path, f"has no values for {name}", _REMEDY)
        entries[name] = StoredTensor(str(path), file.tell(), "F32", (count,))
        if (end := file.tell() + 4 * count) > size:
            raise truncated(path, end - size, exact=False)
        file.seek(end)
    return entries
