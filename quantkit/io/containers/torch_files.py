"""Finding the tensors in a `torch.save` file: a zip archive or, before PyTorch 1.6, five pickles and the storages."""

import io
import mmap
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from quantkit.core import limits
from quantkit.core.checkpoint import Omission
from quantkit.core.dtypes import DTYPES
from quantkit.core.errors import CheckpointError, damaged, refuse, truncated
from quantkit.core.limits import check_name, check_shape
from quantkit.core.stored_tensor import RESAVE, StoredTensor
from quantkit.io import remote
from quantkit.io.containers.pickles import BYTES_IO, ORDERED_DICT, Call, Global, Pickle, Reference
from quantkit.io.files import opened

_ZIP = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_PICKLE = b"\x80"
_LEGACY_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001

_STORAGES = {
    f"torch.{kind}Storage": dtype
    for kind, dtype in zip(
        "Bool Byte Char Short Int Long Half BFloat16 Float Double ComplexFloat storage.Untyped".split(),  # noqa: SIM905
        "BOOL U8 I8 I16 I32 I64 F16 BF16 F32 F64 C64 U8".split(),  # noqa: SIM905
        strict=True,
    )
}
_DTYPES = {f"torch.{each.torch_name}": dtype for dtype, each in DTYPES.items()}
_V1, _V2, _V3 = (f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter")
_TENSORS = (_V1, _V2, _V3, *_PARAMETERS, _WITH_ATTRIBUTES)
_EXTRA_STATE = (BYTES_IO, "_codecs.encode", "torch.Size", "torch.device")
_BUILT_IN = [f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("set", "bytes", "bytearray")]
_ALLOWED_GLOBALS = frozenset({ORDERED_DICT, *_STORAGES, *_DTYPES, *_TENSORS, *_CLASSES, *_EXTRA_STATE, *_BUILT_IN})


class _Storage(NamedTuple):
    key: str
    dtype: str
    nbytes: int


class StateDict(NamedTuple):
    tensors: dict[str, StoredTensor]
    others: list[Omission]


def _damaged(path: Path, fault: str) -> CheckpointError:
    return damaged(path, "PyTorch file", fault)


def _are_sizes(*values: object) -> bool:
    return all(type(each) is int and 0 <= each < 1 << 63 for each in values)


def _parse_storage(reference: object, path: Path) -> _Storage:
    match reference:
        case Reference(("storage", Global(kind), str(key), _, size, *view)) if kind in _STORAGES and _are_sizes(size):
            if view not in ([], [None]):
                raise refuse("unknown-format", path, "holds views of storages, from before PyTorch 0.4", RESAVE)
            return _Storage(key, _STORAGES[kind], size * DTYPES[_STORAGES[kind]].itemsize)
    raise _damaged(path, "a storage is malformed")


def _read_state(state: object, path: Path, locate: Callable[[_Storage], int]) -> StateDict:
    """Find a state dict's tensors. `locate` returns a storage's offset, after checking that the file holds it all."""
    if not isinstance(state, dict) or None in state:
        raise refuse("no-weights", path, "holds no dictionary of named tensors", "Save the model's state_dict().")
    limits.TENSORS.check(len(state), path)
    found = StateDict({}, [])
    for name, value in state.items():
        check_name(name, path)
        if isinstance(value, Call) and value.name in _TENSORS:
            found.tensors[name] = _parse_tensor(name, _unwrap(value), path, locate)
        elif isinstance(value, dict) and not name.endswith("_extra_state") and any(map(_has_tensors, value.values())):
            fault = f"has its tensors nested under {name!r}, as in a checkpoint of a training run"
            raise refuse("unknown-format", path, fault, "Save the model's state_dict() alone.")
        else:
            found.others.append(Omission(name, "it is not a tensor"))
    return found


def _has_tensors(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, Call) and value.name in _TENSORS)


def _unwrap(value: Any) -> Any:
    """Strip the wrappers that torch.save puts around a Parameter or a tensor with attributes."""
    match value:
        case Call(name, (tensor, *_)) if name in _PARAMETERS:
            value = tensor
    match value:
        case Call(name, (Global(function), Global(), tuple(arguments), _)) if name == _WITH_ATTRIBUTES:
            return Call(function, arguments)
    return value


def _parse_tensor(name: str, value: object, path: Path, locate: Callable[[_Storage], int]) -> StoredTensor:
    match value:
        case Call(function, (reference, first, tuple(shape), tuple(strides), *rest)) if function in (_V1, _V2, _V3):
            storage, subject = _parse_storage(reference, path), f"{name} in {path}"
        case _:
            raise _damaged(path, f"the entry of {name} is malformed")
    dtype, flags = storage.dtype, rest[2:]
    if function == _V3:
        named = flags.pop(0) if flags else None
        dtype = _DTYPES.get(named.name, "") if isinstance(named, Global) else ""
    limits.AXES.check(len(shape), subject)
    if not dtype or len(strides) != len(shape) or not _are_sizes(first, *shape, *strides):
        raise _damaged(path, f"the entry of {name} is malformed")
    check_shape(shape, subject)
    if any(any(each.values()) if isinstance(each, dict) else each for each in flags):
        raise refuse("unknown-format", name, f"in {path} is marked as negated or conjugated", RESAVE)

    start, itemsize = locate(storage), DTYPES[dtype].itemsize
    if 0 in shape:
        return StoredTensor(str(path), start, dtype, shape)
    strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (last + 1) * itemsize > storage.nbytes:
        raise _damaged(path, f"{name} reaches {(last + 1) * itemsize - storage.nbytes:,} bytes beyond its storage")
    tensor = StoredTensor(str(path), start, dtype, ()).view(first, shape, strides)
    if tensor.strides and len(shape) != 2:
        fault = f"in {path} is not contiguous, which quantkit allows only for a matrix, and it is {list(shape)}"
        raise refuse("unknown-format", name, fault, RESAVE)
    return tensor


def read_header(path: Path) -> StateDict:
    with opened(path) as (file, size):
        start = file.read(4)
        if start == _ZIP:
            return _Archive(file, path, size).read()
        if start[:1] == _PICKLE and remote.find(path):
            return _read_legacy(_FilePrefix(file, min(size, limits.PICKLE_BYTES.max)), file, path, size)
        if start[:1] == _PICKLE:
            with mmap.mmap(file.fileno(), min(size, limits.PICKLE_BYTES.max), access=mmap.ACCESS_READ) as data:
                return _read_legacy(data, file, path, size)
    raise _not_torch_file(path) if len(start) == 4 else truncated(path, 4 - len(start), exact=False)


def _not_torch_file(path: Path) -> CheckpointError:
    return refuse("unknown-format", path, "is not a file of torch.save", "Fetch it again, or name a model's weights.")


class _BoundedFile:
    """A file wrapper that limits read sizes, since `zipfile` trusts the directory size that an archive declares."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self.seek, self.tell = file.seek, file.tell

    def read(self, nbytes: int = -1) -> bytes:
        limits.PICKLE_BYTES.check(nbytes, self._path)
        return self._file.read(nbytes)


class _FilePrefix:
    """The start of a file on the hub, with the methods that the pickle parser would use on an mmap."""

    def __init__(self, file: BinaryIO, length: int) -> None:
        self._file, self._length, self.tell = file, length, file.tell
        file.seek(0)

    def __len__(self) -> int:
        return self._length

    def read(self, nbytes: int) -> bytes:
        return self._file.read(min(nbytes, self._length - self.tell()))

    def readline(self) -> bytes:
        return self._file.readline(self._length - self.tell())


class _Archive:
    def __init__(self, file: BinaryIO, path: Path, size: int) -> None:
        self.file, self.path, self.size = file, path, size
        bounded: Any = _BoundedFile(file, path)
        try:
            if not zipfile.is_zipfile(bounded):
                raise refuse("truncated-file", path, "is truncated: the zip directory at its end is missing")
            entries = zipfile.ZipFile(bounded).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
            raise _damaged(path, f"its zip directory is damaged ({error})") from None
        self.entries = {entry.filename.partition("/")[2]: entry for entry in entries}  # strip the top folder
        if "data.pkl" not in self.entries:
            raise _not_torch_file(path)
        if len(self.entries) < sum(not entry.filename.endswith("/") for entry in entries):
            raise _damaged(path, "its zip directory names an entry twice")

    def read(self) -> StateDict:
        if "byteorder" in self.entries and self._content("byteorder") != b"little":
            raise refuse("unknown-format", self.path, "is big-endian", RESAVE)
        try:
            state = Pickle(io.BytesIO(self._content("data.pkl")), _ALLOWED_GLOBALS, self.path).value
        except ValueError as error:
            raise _damaged(self.path, f"its pickle is malformed ({error!s:.200})") from None
        return _read_state(state, self.path, self._locate)

    def _data_offset(self, entry: zipfile.ZipInfo) -> int:
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
            raise refuse("unknown-format", self.path, "is compressed or encrypted, which torch.save never does", RESAVE)
        if 0 <= entry.header_offset <= self.size - _LOCAL_HEADER.size:
            self.file.seek(entry.header_offset)
            magic, *lengths = _LOCAL_HEADER.unpack(self.file.read(_LOCAL_HEADER.size))
            start: int = self.file.tell() + sum(lengths)
            if magic == _ZIP and entry.compress_size == entry.file_size <= self.size - start:
                return start
        raise _damaged(self.path, f"{entry.filename} is not where its zip directory says")

    def _content(self, name: str) -> bytes:
        limits.PICKLE_BYTES.check(self.entries[name].file_size, self.path)
        self.file.seek(self._data_offset(self.entries[name]))
        return self.file.read(self.entries[name].file_size)

    def _locate(self, storage: _Storage) -> int:
        entry = self.entries.get(f"data/{storage.key}")
        if entry is None or entry.file_size != storage.nbytes:
            raise _damaged(self.path, f"it has no storage {storage.key:.60} of {storage.nbytes:,} bytes")
        return self._data_offset(entry)


def _read_legacy(data: mmap.mmap | _FilePrefix, file: BinaryIO, path: Path, size: int) -> StateDict:
    def next_pickle() -> Pickle:
        try:
            return Pickle(data, _ALLOWED_GLOBALS, path)
        except ValueError as error:
            if data.tell() < len(data):
                raise _damaged(path, f"its pickle is malformed ({error!s:.200})") from None
            raise limits.PICKLE_BYTES.refusal(path) if len(data) < size else truncated(path, 1, exact=False) from None

    if next_pickle().value != _LEGACY_MAGIC or next_pickle().value != _LEGACY_VERSION:
        raise _not_torch_file(path)
    if isinstance(system := next_pickle().value, dict) and system.get("little_endian") is False:
        raise refuse("unknown-format", path, "is big-endian", RESAVE)
    state, keys = next_pickle(), next_pickle().value
    storages = {each.key: each for each in (_parse_storage(reference, path) for reference in state.references)}
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(storages):
        raise _damaged(path, "its list of storages does not match its tensors")
    if (end := data.tell() + sum(8 + each.nbytes for each in storages.values())) > size:
        raise truncated(path, end - size)
    starts, position = {}, data.tell()
    for storage in map(storages.__getitem__, keys):  # each is an element count, followed by the data
        file.seek(position)
        if int.from_bytes(file.read(8), "little") * DTYPES[storage.dtype].itemsize != storage.nbytes:
            raise _damaged(path, f"the storage {storage.key:.60} does not have the size that its tensors say")
        starts[storage] = position + 8
        position += 8 + storage.nbytes

    def locate(storage: _Storage) -> int:
        if storage not in starts:
            raise _damaged(path, f"its tensors disagree about the storage {storage.key:.60}")
        return starts[storage]

    return _read_state(state.value, path, locate)
