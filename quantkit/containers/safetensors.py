"""safetensors headers, with the byte offsets that the library does not expose."""

import json
import os
from collections.abc import Iterable
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.dtypes import DTYPES
from quantkit.errors import CheckpointError, OutputError
from quantkit.layout import OutputFile
from quantkit.stored import Shape, StoredTensor

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LFS_POINTER = b"version https://git-lfs"


class TensorSpec(NamedTuple):
    """A tensor that is to be written."""

    name: str
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Every tensor of a file, after checking that their byte ranges tile its data exactly."""
    header, data_start, size = _read_json(path)
    header.pop("__metadata__", None)
    file = str(path)
    tensors = {}
    ranges = []
    for name, entry in header.items():
        try:
            dtype, shape, nbytes = _layout(entry["dtype"], *entry["shape"])
            begin, end = entry["data_offsets"]
            if type(begin) is not int or type(end) is not int:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise _damaged(path, f"the entry of {name} is malformed") from None
        if nbytes is None:
            raise CheckpointError(f"{name} in {path} has dtype {dtype}, which quantkit cannot read.")
        if end - begin != nbytes:
            raise _damaged(path, f"{name} is {dtype} {list(shape)} but is given {end - begin:,} bytes")
        tensors[name] = StoredTensor(file, data_start + begin, dtype, shape)
        ranges.append((begin, end, name))
    _check_tiling(path, ranges, size - data_start)
    return tensors


@lru_cache(typed=True)  # a hundred thousand tensors have a few dozen shapes between them
def _layout(dtype: str, *shape: int) -> tuple[str, Shape, int | None]:
    if not isinstance(dtype, str) or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError
    return dtype, shape, TensorSpec("", dtype, shape).nbytes if dtype in DTYPES else None


def _read_json(path: Path) -> tuple[dict[str, Any], int, int]:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = file.read(len(_LFS_POINTER))
            if start == _LFS_POINTER:
                raise CheckpointError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
            length = int.from_bytes(start[:8], "little")
            if length > MAX_HEADER_BYTES:
                raise _damaged(path, f"its header claims {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
            if 8 + length > size:
                raise _damaged(path, f"it is truncated: at least {8 + length - size:,} bytes are missing")
            file.seek(8)
            header = json.loads(file.read(length))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Fetch the file again.") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"its header is not valid JSON ({error})") from None
    if not isinstance(header, dict):
        raise _damaged(path, "its header is not a JSON object")
    return header, 8 + length, size


def _check_tiling(path: Path, ranges: list[tuple[int, int, str]], data_bytes: int) -> None:
    position = 0
    for begin, end, name in sorted(ranges):
        if begin != position:
            fault = "overlaps the tensor before it" if begin < position else "starts after a gap"
            raise _damaged(path, f"{name} {fault}, by {abs(begin - position):,} bytes")
        position = end
    if position > data_bytes:
        raise _damaged(path, f"it is truncated: {position - data_bytes:,} bytes are missing")
    if position < data_bytes:
        raise _damaged(path, f"{data_bytes - position:,} bytes at its end belong to no tensor")


def _damaged(path: Path, fault: str) -> CheckpointError:
    return CheckpointError(f"{path} is not a sound safetensors file: {fault}. Fetch the file again.")


def lay_out_file(name: str, specs: Iterable[TensorSpec]) -> tuple[OutputFile, dict[str, StoredTensor]]:
    """A file's header and the place of each tensor. Wider dtypes go first, which keeps all aligned."""
    ordered = sorted(specs, key=lambda spec: -DTYPES[spec.dtype].itemsize)
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    position = 0
    for spec in ordered:
        offsets = position, position + spec.nbytes
        entries[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": offsets}
        position = offsets[1]
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    head = len(header).to_bytes(8, "little") + header
    places = {
        spec.name: StoredTensor(name, len(head) + entries[spec.name]["data_offsets"][0], spec.dtype, spec.shape)
        for spec in ordered
    }
    return OutputFile(name, len(head) + position, head, verify), places


def verify(path: Path) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise OutputError(f"safetensors rejects {path}: {error}. This is a bug in the format.") from None
