"""An append-only file of JSON records that survives a crash at any byte. It does not interpret the records.

Each line is a CRC-32 in hex, a space and a JSON object. Each checksum is chained to the previous one, so a line is
valid only if all earlier lines are. The first line gives the format version.
"""

import json
import os
import zlib
from pathlib import Path

from quantkit.core.checkpoint import Json
from quantkit.executor.output.disk import opened, sync_folder, write_at
from quantkit.io import system

VERSION = 1


class UnknownJournal(Exception):
    """The journal is corrupt or has another version. The message continues the phrase "the journal …"."""


class Journal:
    """Supports one writer at a time. `append` writes after the last record read or written, and truncates the rest."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._length = self._checksum = 0

    def read(self) -> list[Json]:
        """Return the records that precede the first torn or corrupt line."""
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
        """Append the records and fsync them."""
        data, checksum = b"", self._checksum
        for record in records if self._length else ({"journal_version": VERSION}, *records):
            text = json.dumps(record, separators=(",", ":")).encode()
            checksum = zlib.crc32(text, checksum)
            data += b"%08x %s\n" % (checksum, text)
        with opened(self._path, os.O_WRONLY | os.O_CREAT) as file:
            if os.fstat(file).st_size > self._length:
                os.ftruncate(file, self._length)
            write_at(file, data, self._length)
            system.sync_file(file)
        if not self._length:
            sync_folder(self._path.parent)
        self._length, self._checksum = self._length + len(data), checksum

    def remove(self) -> None:
        """Delete the journal durably: once this returns, no crash brings the records back."""
        self._length = self._checksum = 0
        if os.path.lexists(self._path):
            self._path.unlink()
            sync_folder(self._path.parent)
