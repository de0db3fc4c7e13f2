"""Reading and building GGUF headers. A file holds typed metadata, a table of tensors, and then the tensor data."""

import mmap
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf, prod
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.core import limits
from quantkit.core.errors import CheckpointError, damaged, refuse, truncated
from quantkit.core.limits import check_name, check_shape
from quantkit.core.stored_tensor import Shape
from quantkit.io import remote
from quantkit.io.containers.ggml_types import GGML_TYPES
from quantkit.io.files import opened

MAGIC = b"GGUF"
ALIGNMENT = 32
_VERSION = 3
_KINDS = ("u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "string", "array", "u64", "i64", "f64")  # by id
_CODES = dict(zip(_KINDS, "BbHhIif?  Qqd", strict=True))  # for `struct`
_TYPE_NAMES = {each.id: name for name, each in GGML_TYPES.items()}
_LENGTH = struct.Struct("<Q")


class Value(NamedTuple):
    """A metadata value with its GGUF type, which matters because llama.cpp does not convert between types."""

    kind: str  # "u32", "f32", "bool", "string" and so on; for an array, the type of its elements
    data: Any  # a list for an array


Metadata = dict[str, Value]


class TensorInfo(NamedTuple):
    type: str
    shape: Shape  # in PyTorch's order, the reverse of ggml's
    path: str = ""
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return GGML_TYPES[self.type].nbytes(prod(self.shape))


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, TensorInfo]


class _Reader:
    """A header parser that checks every count against its limit and the remaining bytes before allocating."""

    def __init__(self, data: mmap.mmap | bytes | bytearray, path: Path) -> None:
        self.data = data  # the start of the file, up to the limit on header size
        self.path = path
        self.position = 0
        self.items = 0

    def require(self, nbytes: int) -> None:
        if self.position + nbytes > len(self.data):
            self.extend(self.position + nbytes)

    def extend(self, end: int) -> None:
        raise self.truncated_error(end)

    def truncated_error(self, end: int) -> CheckpointError:
        limits.GGUF_HEADER_BYTES.check(end, self.path)
        return refuse("truncated-file", self.path, "ends in the middle of its header")

    def damaged(self, fault: str) -> CheckpointError:
        return damaged(self.path, "GGUF file", fault)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        self.require(nbytes := count * struct.calcsize(f"<{code}"))
        self.position += nbytes
        return struct.unpack_from(f"<{count}{code}", self.data, self.position - nbytes)

    def strings(self, count: int, limit: limits.Limit) -> list[str]:
        """Read `count` strings. `limit` applies to their total length in bytes."""
        self.require(count * _LENGTH.size)
        data, position, length_at, found = self.data, self.position, _LENGTH.unpack_from, []
        base = position + count * _LENGTH.size  # where the strings would end if all were empty
        end = min(len(data), base + limit.max)

        def extend_to(needed: int) -> int:
            limit.check(needed - base, self.path)
            self.extend(needed)
            return min(len(data), base + limit.max)

        for _ in range(count):
            start = position + 8
            if start > end:
                end = extend_to(start)
            if (position := start + length_at(data, position)[0]) > end:
                end = extend_to(position)
            found.append(data[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return found

    def kind(self, key: str) -> str:
        [id] = self.numbers("I")
        if id >= len(_KINDS):
            raise self.damaged(f"{key} has the unknown type {id}")
        return str(_KINDS[id])

    def value(self, key: str) -> Value:
        is_array = (kind := self.kind(key)) == "array"
        kind, count = (self.kind(key), self.numbers("Q")[0]) if is_array else (kind, 1)
        if kind == "array":
            raise self.damaged(f"{key} has nested arrays")
        self.items += count * is_array
        limits.GGUF_ITEMS.check(self.items, self.path)
        items = self.strings(count, limits.TEXT_BYTES) if kind == "string" else list(self.numbers(_CODES[kind], count))
        return Value(kind, items if is_array else items[0])

    def tensor(self, name: str) -> TensorInfo:
        check_name(name, self.path)
        [rank] = self.numbers("I")
        limits.GGUF_AXES.check(rank, subject := f"{name} in {self.path}")
        shape, [id], [offset] = self.numbers("Q", rank)[::-1], self.numbers("I"), self.numbers("Q")
        check_shape(shape, subject)
        if id not in _TYPE_NAMES:
            fault = f"in {self.path} has the type {id}, which quantkit does not know"
            raise refuse("unknown-dtype", name, fault, "Convert from another file of this model.")
        if (shape or (1,))[-1] % GGML_TYPES[_TYPE_NAMES[id]].block_size:
            raise self.damaged(f"{name} of {list(shape)} does not divide into blocks of {_TYPE_NAMES[id]}")
        return TensorInfo(_TYPE_NAMES[id], shape, offset=offset)

    def table(self, count: int, read: Callable[[str], Any], duplicate_code: str) -> dict[str, Any]:
        self.require(count * _LENGTH.size)
        entries = {}
        for _ in range(count):
            [name] = self.strings(1, limits.NAME_BYTES)
            if name in entries:
                raise refuse(duplicate_code, self.path, f"names {name} twice")
            entries[name] = read(name)
        return entries


class _GrowingReader(_Reader):
    """A parser for a file on the hub. GGUF does not store the header's length, so bytes are fetched as needed."""

    def __init__(self, file: remote.RemoteFile, path: Path) -> None:
        self._file, self._fetched = file, bytearray()
        super().__init__(self._fetched, path)

    def extend(self, end: int) -> None:
        if end > (available := min(self._file.size, limits.GGUF_HEADER_BYTES.max)):
            raise self.truncated_error(end)
        while (length := len(self._fetched)) < end:
            self._fetched += self._file.read_some(length, min(max(end, length * 5 // 4), available) - length)


def read_header(path: Path) -> Header:
    with opened(path) as (file, size):
        if file.read(4) != MAGIC:
            raise refuse("unknown-format", path, "is not a GGUF file")
        if on_hub := remote.find(path):
            return _parse(_GrowingReader(on_hub, path), size)
        with mmap.mmap(file.fileno(), min(size, limits.GGUF_HEADER_BYTES.max), access=mmap.ACCESS_READ) as data:
            return _parse(_Reader(data, path), size)


def _parse(reader: _Reader, size: float) -> Header:
    path = reader.path
    _, version = reader.numbers("I", 2)
    if version not in (2, _VERSION):
        fault = "is big-endian" if version and version & 0xFFFF == 0 else f"has the GGUF version {version}"
        raise refuse("unknown-format", path, fault, "Fetch a little-endian file of version 2 or 3.")
    tensor_count, key_count = reader.numbers("Q", 2)
    limits.TENSORS.check(tensor_count, path)
    limits.GGUF_KEYS.check(key_count, path)
    metadata = reader.table(key_count, reader.value, "damaged-file")
    tensors = reader.table(tensor_count, reader.tensor, "duplicate-tensor")
    alignment = metadata.get("general.alignment", Value("u32", ALIGNMENT)).data
    if type(alignment) is not int or alignment < 1:
        raise reader.damaged(f"its alignment is {alignment!r:.60}")
    end = start = reader.position + -reader.position % alignment
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if start + tensor.offset < end:
            raise reader.damaged(f"{name} overlaps the tensor before it")
        tensors[name] = tensor._replace(path=str(path), offset=start + tensor.offset)
        end = start + tensor.offset + tensor.nbytes
    if tensors and end > size:
        raise truncated(path, end - int(size))
    return Header(metadata, tensors)


def _pack_strings(texts: Iterable[str]) -> bytes:
    encoded = (text.encode("utf-8", "surrogateescape") for text in texts)
    return b"".join(_LENGTH.pack(len(each)) + each for each in encoded)


def pack_value(value: Value) -> bytes:
    kind, data = value
    items: Sequence[Any] = data if isinstance(data, list) else [data]
    tag = struct.pack("<I", _KINDS.index(kind))
    if isinstance(data, list):
        tag = struct.pack("<I", _KINDS.index("array")) + tag + _LENGTH.pack(len(items))
    return tag + (_pack_strings(items) if kind == "string" else struct.pack(f"<{len(items)}{_CODES[kind]}", *items))


def padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def lay_out_file(name: str, metadata: Metadata, tensors: Mapping[str, TensorInfo]) -> tuple[bytes, int, Header]:
    """Return the header's bytes, the file's total size, and the header with each tensor's offset filled in."""
    pieces = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    pieces += [_pack_strings([key]) + pack_value(value) for key, value in metadata.items()]
    offsets, size = {}, 0
    for key, tensor in tensors.items():
        rank, id = len(tensor.shape), GGML_TYPES[tensor.type].id
        pieces.append(_pack_strings([key]) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], id, size))
        offsets[key] = size
        size += padded(tensor.nbytes)
    head = b"".join(pieces)
    head = head.ljust(padded(len(head)), b"\0")
    limits.GGUF_HEADER_BYTES.check(len(head), name)
    _parse(_Reader(head, Path(name)), inf)  # refuse to write a header that we would refuse to read
    placed = {key: tensor._replace(path=name, offset=len(head) + offsets[key]) for key, tensor in tensors.items()}
    return head, len(head) + size, Header(metadata, placed)
