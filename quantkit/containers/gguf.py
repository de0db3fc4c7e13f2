"""The GGUF file: typed metadata, a table of tensors, then their bytes."""

import mmap
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.containers.ggml_types import GGML_TYPES
from quantkit.errors import CheckpointError
from quantkit.stored import Shape

MAGIC = b"GGUF"
ALIGNMENT = 32
_VERSION = 3
_MOST_AXES = 4
_KINDS = ("u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "string", "array", "u64", "i64", "f64")  # by id
_CODES = dict(zip(_KINDS, "BbHhIif?  Qqd", strict=True))
_TYPE_NAMES = {each.id: name for name, each in GGML_TYPES.items()}
_LENGTH = struct.Struct("<Q")


class Value(NamedTuple):
    """llama.cpp converts nothing, so a value goes with its type."""

    kind: str
    """"u32", "f32", "bool", "string" and so on. For an array it is the type of the elements."""
    data: Any
    """A list for an array."""


Metadata = dict[str, Value]


class TensorInfo(NamedTuple):
    type: str
    shape: Shape
    """In PyTorch's order."""
    path: str = ""
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return GGML_TYPES[self.type].nbytes(prod(self.shape))


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, TensorInfo]


class _Reader:
    """Every count is checked against the bytes that are left before anything is allocated for it."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 0

    def need(self, nbytes: int) -> None:
        if self.position + nbytes > len(self.data):
            raise EOFError

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        self.need(nbytes := count * struct.calcsize(f"<{code}"))
        self.position += nbytes
        return struct.unpack_from(f"<{count}{code}", self.data, self.position - nbytes)

    def strings(self, count: int = 1) -> list[str]:
        self.need(count * _LENGTH.size)
        data, position, size, length_at, found = self.data, self.position, len(self.data), _LENGTH.unpack_from, []
        for _ in range(count):
            start = position + 8
            if start > size or (position := start + length_at(data, position)[0]) > size:
                raise EOFError
            found.append(data[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return found

    def kind(self) -> str:
        [id] = self.numbers("I")
        if id >= len(_KINDS):
            raise ValueError(f"a value has the unknown type {id}")
        return str(_KINDS[id])

    def value(self) -> Value:
        is_array = (kind := self.kind()) == "array"
        kind, count = (self.kind(), self.numbers("Q")[0]) if is_array else (kind, 1)
        if kind == "array":
            raise ValueError("it has nested arrays")
        items = self.strings(count) if kind == "string" else list(self.numbers(_CODES[kind], count))
        return Value(kind, items if is_array else items[0])

    def tensor(self) -> TensorInfo:
        [rank] = self.numbers("I")
        if rank > _MOST_AXES:
            raise ValueError(f"a tensor has {rank} axes")
        shape, [id], [offset] = self.numbers("Q", rank)[::-1], self.numbers("I"), self.numbers("Q")
        if id not in _TYPE_NAMES:
            raise ValueError(f"a tensor has the type {id}, which quantkit does not know")
        if (shape or (1,))[-1] % GGML_TYPES[_TYPE_NAMES[id]].block_size:
            raise ValueError(f"a tensor of {list(shape)} does not divide into blocks of {_TYPE_NAMES[id]}")
        return TensorInfo(_TYPE_NAMES[id], shape, offset=offset)

    def table(self, count: int, read: Callable[[], Any]) -> dict[str, Any]:
        self.need(count * _LENGTH.size)
        entries = {}
        for _ in range(count):
            [name] = self.strings()
            if name in entries:
                raise ValueError(f"it names {name} twice")
            entries[name] = read()
        return entries


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if (start := file.read(64))[:4] != MAGIC:
                what = "a Git LFS pointer. Run `git lfs pull`" if b"git-lfs" in start else "not a GGUF file"
                raise CheckpointError(f"{path} is {what}.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(_Reader(data), path)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except EOFError:
        raise CheckpointError(f"{path} ends in the middle of its header. Fetch it again.") from None
    except ValueError as error:
        raise CheckpointError(f"{path} cannot be read as GGUF: {error}.") from None


def _parse(reader: _Reader, path: Path) -> Header:
    _, version = reader.numbers("I", 2)
    if version not in (2, _VERSION):
        raise ValueError("it is big-endian" if version & 0xFFFF == 0 else f"its version is {version}, not 2 or 3")
    tensor_count, key_count = reader.numbers("Q", 2)
    metadata = reader.table(key_count, reader.value)
    tensors = reader.table(tensor_count, reader.tensor)
    alignment = metadata.get("general.alignment", Value("u32", ALIGNMENT)).data
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    end = start = reader.position + -reader.position % alignment
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if start + tensor.offset < end:
            raise ValueError(f"{name} overlaps the tensor before it")
        tensors[name] = tensor._replace(path=str(path), offset=start + tensor.offset)
        end = start + tensor.offset + tensor.nbytes
    if tensors and end > len(reader.data):
        raise CheckpointError(f"{path} is truncated: {end - len(reader.data):,} bytes are missing. Fetch it again.")
    return Header(metadata, tensors)


def _strings(texts: Iterable[str]) -> bytes:
    encoded = (text.encode("utf-8", "surrogateescape") for text in texts)
    return b"".join(_LENGTH.pack(len(each)) + each for each in encoded)


def pack_value(value: Value) -> bytes:
    kind, data = value
    items: Sequence[Any] = data if isinstance(data, list) else [data]
    tag = struct.pack("<I", _KINDS.index(kind))
    if isinstance(data, list):
        tag = struct.pack("<I", _KINDS.index("array")) + tag + _LENGTH.pack(len(items))
    return tag + (_strings(items) if kind == "string" else struct.pack(f"<{len(items)}{_CODES[kind]}", *items))


def padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def lay_out_file(name: str, metadata: Metadata, tensors: Mapping[str, TensorInfo]) -> tuple[bytes, int, Header]:
    """The file's header, its whole size, and where its tensors go."""
    pieces = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    pieces += [_strings([key]) + pack_value(value) for key, value in metadata.items()]
    offsets, size = {}, 0
    for key, tensor in tensors.items():
        rank, id = len(tensor.shape), GGML_TYPES[tensor.type].id
        pieces.append(_strings([key]) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], id, size))
        offsets[key] = size
        size += padded(tensor.nbytes)
    head = b"".join(pieces)
    head = head.ljust(padded(len(head)), b"\0")
    placed = {key: tensor._replace(path=name, offset=len(head) + offsets[key]) for key, tensor in tensors.items()}
    return head, len(head) + size, Header(metadata, placed)
