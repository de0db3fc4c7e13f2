"""A file of JSON records that survives a crash at any byte. It knows nothing of what the records mean.

Each line is a CRC-32 in hex, a space and an object. A checksum continues from the one before, so a line counts only
if all before it do. The first line gives the version.
"""

import json
import os
import zlib
from pathlib import Path

from quantkit.core.checkpoint import Json
from quantkit.executor.output.disk import opened, sync_folder, write_at

VERSION = 1


class UnknownJournal(Exception):
    """The message completes "the journal …"."""


class Journal:
    """For one writer at a time. `append` continues after what was read or written, and drops the rest."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._length = self._checksum = 0

    def read(self) -> list[Json]:
        """The records before the first that is torn or corrupt."""
        self._length = self._checksum = 0
        lines = self._path.read_bytes().split(b"\n")[:-1] if self._path.exists() else []
        records = []
        for line in lines:
            checksum = zlib.crc32(line[9:], self._checksum)
            if line[:9] != b"%08x " % checksum:
                break
            records.append(json.loads(line[9:]))
            self._length, self._checksum = self._length + len(line) + 1, checksum
        if lines and not records:
            raise UnknownJournal("is damaged")
        if records and (version := records[0].get("journal_version")) != VERSION:
            raise UnknownJournal(f"has version {version}, and this quantkit reads version {VERSION}")
        return records[1:]

    def append(self, *records: Json) -> None:
        """They are on disk when this returns."""
        data, checksum = b"", self._checksum
        for record in records if self._length else ({"journal_version": VERSION}, *records):
            text = json.dumps(record, separators=(",", ":")).encode()
            checksum = zlib.crc32(text, checksum)
            data += b"%08x %s\n" % (checksum, text)
        with opened(self._path, os.O_WRONLY | os.O_CREAT) as file:
            if os.fstat(file).st_size > self._length:
                os.ftruncate(file, self._length)
            write_at(file, data, self._length)
            os.fsync(file)
        if not self._length:
            sync_folder(self._path.parent)
        self._length, self._checksum = self._length + len(data), checksum

    def remove(self) -> None:
        """No crash brings the records back once this returns."""
        self._length = self._checksum = 0
        if os.path.lexists(self._path):
            self._path.unlink()
            sync_folder(self._path.parent)
