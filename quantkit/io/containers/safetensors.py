"""Reading and building safetensors headers, with the byte offsets that the library does not expose."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.core import limits
from quantkit.core.dtypes import DTYPES
from quantkit.core.errors import CheckpointError, OutputError, damaged, refuse, truncated
from quantkit.core.layout import OutputFile
from quantkit.core.limits import check_name, check_shape
from quantkit.core.stored_tensor import Shape, StoredTensor
from quantkit.io.files import opened
from quantkit.io.json_files import parse_json


class TensorSpec(NamedTuple):
    """The name, dtype and shape of a tensor to write."""

    name: str
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Return a file's tensors, after checking that their byte ranges cover its data with no gap or overlap."""
    text, header, size = _read_json(path)
    key_count = len(header) + 3 * (len(header) - ("__metadata__" in header))
    metadata = header.pop("__metadata__", None)
    file, data_start = str(path), 8 + len(text)
    tensors = {}
    ranges = []
    for name, entry in header.items():
        try:
            dtype, shape, nbytes = _parse_entry(entry["dtype"], *entry["shape"])
            begin, end = entry["data_offsets"]
            if type(begin) is not int or type(end) is not int or not 0 <= begin <= end < 1 << 64:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise _damaged(path, f"the entry of {name} is malformed") from None
        if end - begin != nbytes:
            check_shape(shape, f"{name} in {path}")
            if dtype not in DTYPES:
                fault = f"in {path} has dtype {dtype}, which quantkit cannot read"
                raise refuse("unknown-dtype", name, fault, "Convert from the unquantized model.")
            raise _damaged(path, f"{name} is {dtype} {list(shape)} but is given {end - begin:,} bytes")
        tensors[name] = StoredTensor(file, data_start + begin, dtype, shape)
        ranges.append((begin, end, name))
    _check_names_and_shapes(tensors, file)
    # json.loads hides duplicate keys. Each key has a colon, so look for them only if colons outnumber the parsed keys.
    if text.count(b":") > key_count + (len(metadata) if isinstance(metadata, dict) else 0):
        counts = Counter(name for name, _ in json.loads(text, object_pairs_hook=list))
        if twice := [name for name, count in counts.items() if count > 1]:
            raise refuse("duplicate-tensor", twice[0], f"is in the header of {path} twice")
    _check_ranges(path, ranges, size - data_start)
    return tensors


@lru_cache(typed=True)  # a hundred thousand tensors share a few dozen shapes
def _parse_entry(dtype: str, *shape: int) -> tuple[str, Shape, int | None]:
    if not isinstance(dtype, str) or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError
    known = dtype in DTYPES and len(shape) <= limits.AXES.max
    return dtype, shape, TensorSpec("", dtype, shape).nbytes if known else None


def _check_names_and_shapes(tensors: Mapping[str, StoredTensor], file: str) -> None:
    """For speed, check only the longest name if all are ASCII, and each distinct shape once."""
    for name in [max(tensors, key=len)] if tensors and all(map(str.isascii, tensors)) else tensors:
        check_name(name, file)
    for shape, name in {tensor.shape: name for name, tensor in tensors.items()}.items():
        check_shape(shape, f"{name} in {file}")


def read_framework(path: Path) -> object:
    """Return the `format` of the file's metadata, such as "pt" or "mlx", or None."""
    metadata = _read_json(path)[1].get("__metadata__")
    return metadata.get("format") if isinstance(metadata, dict) else None


def _read_json(path: Path) -> tuple[bytes, dict[str, Any], int]:
    with opened(path) as (file, size):
        length = int.from_bytes(file.read(8), "little")
        limits.SAFETENSORS_HEADER_BYTES.check(length, path)
        if 8 + length > size:
            raise truncated(path, 8 + length - size, exact=False)
        text = file.read(length)
    try:
        header = parse_json(text, path)
    except ValueError as error:
        raise _damaged(path, f"its header is not valid JSON ({error})") from None
    if not isinstance(header, dict):
        raise _damaged(path, "its header is not a JSON object")
    return text, header, size


def _check_ranges(path: Path, ranges: list[tuple[int, int, str]], data_bytes: int) -> None:
    position = 0
    for begin, end, name in sorted(ranges):
        if begin != position:
            fault = "overlaps the tensor before it" if begin < position else "starts after a gap"
            raise _damaged(path, f"{name} {fault}, by {abs(begin - position):,} bytes")
        position = end
    if position > data_bytes:
        raise truncated(path, position - data_bytes)
    if position < data_bytes:
        raise _damaged(path, f"{data_bytes - position:,} bytes at its end belong to no tensor")


def _damaged(path: Path, fault: str) -> CheckpointError:
    return damaged(path, "safetensors file", fault)


def lay_out_file(
    name: str, specs: Iterable[TensorSpec], framework: str = "pt"
) -> tuple[OutputFile, dict[str, StoredTensor]]:
    """Return the file with its header, and each tensor's location. Wider dtypes go first, so that all are aligned."""
    ordered = sorted(specs, key=lambda spec: -DTYPES[spec.dtype].itemsize)
    entries: dict[str, Any] = {"__metadata__": {"format": framework}}
    position = 0
    for spec in ordered:
        offsets = position, position + spec.nbytes
        entries[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": offsets}
        position = offsets[1]
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    limits.SAFETENSORS_HEADER_BYTES.check(len(header), f"The output's {name}")
    head = len(header).to_bytes(8, "little") + header
    locations = {
        spec.name: StoredTensor(name, len(head) + entries[spec.name]["data_offsets"][0], spec.dtype, spec.shape)
        for spec in ordered
    }
    _check_names_and_shapes(locations, f"the output's {name}")
    return OutputFile(name, len(head) + position, head, verify), locations


def verify(path: Path) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise OutputError(f"safetensors rejects {path}: {error}. This is a bug in the format.") from None
