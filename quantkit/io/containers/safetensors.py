"""safetensors headers, with the byte offsets that the library does not expose."""

import json
import operator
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
    """A tensor that is to be written."""

    name: str
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Every tensor of a file, after checking that their byte ranges tile its data exactly."""
    text, header, size = _read_json(path)
    key_count = len(header) + 3 * (len(header) - ("__metadata__" in header))
    metadata = header.pop("__metadata__", None)
    file, data_start = str(path), 8 + len(text)
    tensors = {}
    ranges = []
    for name, entry in header.items():
        try:
            dtype, shape, nbytes = _layout(entry["dtype"], *entry["shape"])
            begin, end = entry["data_offsets"]
            if type(begin) is not int or type(end) is not int or not 0 <= begin <= end < 1 << 64:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise _damaged(path, f"the entry of {name} is malformed") from None
        if end - begin != nbytes:
            raise _misfit(path, TensorSpec(name, dtype, shape), end - begin)
        tensors[name] = StoredTensor(file, data_start + begin, dtype, shape)
        ranges.append((begin, end, name))
    _check_names_and_shapes(tensors, file)
    # Each key has its colon, so only a header with more of them than were parsed can have lost a key.
    if text.count(b":") > key_count + (len(metadata) if isinstance(metadata, dict) else 0):
        _check_distinct(path, text)
    _check_tiling(path, ranges, size - data_start)
    return tensors


@lru_cache(typed=True)  # a hundred thousand tensors have a few dozen shapes between them
def _layout(dtype: str, *shape: int) -> tuple[str, Shape, int | None]:
    if not isinstance(dtype, str) or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError
    known = dtype in DTYPES and len(shape) <= limits.AXES.most
    return dtype, shape, TensorSpec("", dtype, shape).nbytes if known else None


def _misfit(path: Path, spec: TensorSpec, nbytes: int) -> CheckpointError:
    name, dtype, shape = spec
    check_shape(shape, f"{name} in {path}")
    if dtype not in DTYPES:
        fault = f"in {path} has dtype {dtype}, which quantkit cannot read"
        return refuse("unknown-dtype", name, fault, "Convert from the unquantized model.")
    return _damaged(path, f"{name} is {dtype} {list(shape)} but is given {nbytes:,} bytes")


def _check_names_and_shapes(tensors: Mapping[str, StoredTensor], file: str) -> None:
    for name in [max(tensors, key=len)] if tensors and all(map(str.isascii, tensors)) else tensors:
        check_name(name, file)
    for shape, name in dict(zip(map(operator.attrgetter("shape"), tensors.values()), tensors, strict=True)).items():
        check_shape(shape, f"{name} in {file}")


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


def _check_distinct(path: Path, text: bytes) -> None:
    counts = Counter(name for name, _ in json.loads(text, object_pairs_hook=list))
    if twice := [name for name, count in counts.items() if count > 1]:
        raise refuse("duplicate-tensor", twice[0], f"is in the header of {path} twice")


def _check_tiling(path: Path, ranges: list[tuple[int, int, str]], data_bytes: int) -> None:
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
    limits.SAFETENSORS_HEADER_BYTES.check(len(header), f"The output's {name}")
    head = len(header).to_bytes(8, "little") + header
    places = {
        spec.name: StoredTensor(name, len(head) + entries[spec.name]["data_offsets"][0], spec.dtype, spec.shape)
        for spec in ordered
    }
    _check_names_and_shapes(places, f"the output's {name}")
    return OutputFile(name, len(head) + position, head, verify), places


def verify(path: Path) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise OutputError(f"safetensors rejects {path}: {error}. This is a bug in the format.") from None
