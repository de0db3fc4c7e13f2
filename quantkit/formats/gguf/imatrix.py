"""Importance matrices, in both of llama.cpp's file forms. Only the ratios within a row matter, so sums will do."""

import struct
from math import prod
from pathlib import Path
from typing import BinaryIO

from quantkit.containers.gguf import MAGIC, read_header
from quantkit.errors import CheckpointError
from quantkit.stored import StoredTensor

_SUMS = ".in_sum2"
_LONGEST_NAME = 1024


def read_imatrix(path: Path) -> dict[str, StoredTensor]:
    """Each GGUF tensor's summed squared inputs, flat, with one row of columns after another for its experts."""
    try:
        with path.open("rb") as file:
            entries = _from_gguf(path) if file.read(4) == MAGIC else _from_legacy(file, path)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    if not entries:
        raise CheckpointError(f"{path} is not an importance matrix, or is cut short. Make one with llama-imatrix.")
    return entries


def _from_gguf(path: Path) -> dict[str, StoredTensor]:
    return {
        name.removesuffix(_SUMS): StoredTensor(tensor.path, tensor.offset, "F32", (prod(tensor.shape),))
        for name, tensor in read_header(path).tensors.items()
        if name.endswith(_SUMS) and tensor.type == "F32"
    }


def _from_legacy(file: BinaryIO, path: Path) -> dict[str, StoredTensor] | None:
    def number() -> int:
        data = file.read(4)
        return int(struct.unpack("<i", data)[0]) if len(data) == 4 else -1

    entries, size = {}, path.stat().st_size
    file.seek(0)
    for _ in range(number()):
        if not 0 < (length := number()) <= _LONGEST_NAME:
            return None
        name, _calls, count = file.read(length).decode("utf-8", "replace"), number(), number()
        entries[name] = StoredTensor(str(path), file.tell(), "F32", (count,))
        if count < 1 or file.seek(4 * count, 1) > size:
            return None
    return entries
