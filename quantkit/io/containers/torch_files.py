"""The files of `torch.save`: a zip archive, or before PyTorch 1.6 five pickles and then the storages."""

import io
import mmap
import struct
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from quantkit.core import limits
from quantkit.core.dtypes import DTYPES
from quantkit.core.errors import CheckpointError, refuse, truncated
from quantkit.core.stored_tensor import RESAVE
from quantkit.io import remote
from quantkit.io.containers.pickles import Pickle
from quantkit.io.containers.state_dicts import GLOBALS, StateDict, Storage, read_state, storage_of, unsound
from quantkit.io.files import opened

_ZIP = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_PICKLE = b"\x80"
_LEGACY_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001


def read_header(path: Path) -> StateDict:
    with opened(path) as (file, size):
        start = file.read(4)
        if start == _ZIP:
            return _Archive(file, path, size).read()
        if start[:1] == _PICKLE and remote.find(path):
            return _read_legacy(_Prefix(file, min(size, limits.PICKLE_BYTES.most)), file, path, size)
        if start[:1] == _PICKLE:
            with mmap.mmap(file.fileno(), min(size, limits.PICKLE_BYTES.most), access=mmap.ACCESS_READ) as data:
                return _read_legacy(data, file, path, size)
    raise _foreign(path) if len(start) == 4 else truncated(path, 4 - len(start), exact=False)


def _foreign(path: Path) -> CheckpointError:
    return refuse("unknown-format", path, "is not a file of torch.save", "Fetch it again, or name a model's weights.")


def _big_endian(path: Path) -> CheckpointError:
    return refuse("unknown-format", path, "is big-endian", RESAVE)


class _Bounded:
    """A file for `zipfile`, which reads as much as an archive says that its directory takes."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self.seek, self.tell = file.seek, file.tell

    def read(self, nbytes: int = -1) -> bytes:
        limits.PICKLE_BYTES.check(nbytes, self._path)
        return self._file.read(nbytes)


class _Prefix:
    """The start of a file that cannot be mapped, with what a pickle's parser asks of a mapping."""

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
        bounded: Any = _Bounded(file, path)
        try:
            if not zipfile.is_zipfile(bounded):
                raise refuse("truncated-file", path, "is truncated: the zip directory at its end is missing")
            entries = zipfile.ZipFile(bounded).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
            raise unsound(path, f"its zip directory is damaged ({error})") from None
        self.entries = {entry.filename.partition("/")[2]: entry for entry in entries}  # all lie in one folder
        if "data.pkl" not in self.entries:
            raise _foreign(path)
        if len(self.entries) < sum(not entry.filename.endswith("/") for entry in entries):
            raise unsound(path, "its zip directory names an entry twice")

    def read(self) -> StateDict:
        if "byteorder" in self.entries and self._content("byteorder") != b"little":
            raise _big_endian(self.path)
        try:
            state = Pickle(io.BytesIO(self._content("data.pkl")), GLOBALS, self.path).value
        except ValueError as error:
            raise unsound(self.path, f"its pickle is malformed ({error!s:.200})") from None
        return read_state(state, self.path, self._locate)

    def _start(self, entry: zipfile.ZipInfo) -> int:
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
            raise refuse("unknown-format", self.path, "is compressed or encrypted, which torch.save never does", RESAVE)
        if 0 <= entry.header_offset <= self.size - _LOCAL_HEADER.size:
            self.file.seek(entry.header_offset)
            magic, *lengths = _LOCAL_HEADER.unpack(self.file.read(_LOCAL_HEADER.size))
            start: int = self.file.tell() + sum(lengths)
            if magic == _ZIP and entry.compress_size == entry.file_size <= self.size - start:
                return start
        raise unsound(self.path, f"{entry.filename} is not where its zip directory says")

    def _content(self, name: str) -> bytes:
        limits.PICKLE_BYTES.check(self.entries[name].file_size, self.path)
        self.file.seek(self._start(self.entries[name]))
        return self.file.read(self.entries[name].file_size)

    def _locate(self, storage: Storage) -> int:
        entry = self.entries.get(f"data/{storage.key}")
        if entry is None or entry.file_size != storage.nbytes:
            raise unsound(self.path, f"it has no storage {storage.key:.60} of {storage.nbytes:,} bytes")
        return self._start(entry)


def _read_legacy(data: mmap.mmap | _Prefix, file: BinaryIO, path: Path, size: int) -> StateDict:
    def next_pickle() -> Pickle:
        try:
            return Pickle(data, GLOBALS, path)
        except ValueError as error:
            if data.tell() < len(data):
                raise unsound(path, f"its pickle is malformed ({error!s:.200})") from None
            raise limits.PICKLE_BYTES.refusal(path) if len(data) < size else truncated(path, 1, exact=False) from None

    if next_pickle().value != _LEGACY_MAGIC or next_pickle().value != _LEGACY_VERSION:
        raise _foreign(path)
    if isinstance(system := next_pickle().value, dict) and system.get("little_endian") is False:
        raise _big_endian(path)
    state, keys = next_pickle(), next_pickle().value
    storages = {each.key: each for each in (storage_of(reference, path) for reference in state.references)}
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(storages):
        raise unsound(path, "its list of storages does not match its tensors")
    if (end := data.tell() + sum(8 + each.nbytes for each in storages.values())) > size:
        raise truncated(path, end - size)
    starts, position = {}, data.tell()
    for storage in map(storages.__getitem__, keys):  # each is its number of elements, then those
        file.seek(position)
        if int.from_bytes(file.read(8), "little") * DTYPES[storage.dtype].itemsize != storage.nbytes:
            raise unsound(path, f"the storage {storage.key:.60} does not have the size that its tensors say")
        starts[storage] = position + 8
        position += 8 + storage.nbytes

    def locate(storage: Storage) -> int:
        if storage not in starts:
            raise unsound(path, f"its tensors disagree about the storage {storage.key:.60}")
        return starts[storage]

    return read_state(state.value, path, locate)
