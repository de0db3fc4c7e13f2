"""Make Linux look like macOS to quantkit: without Linux's own calls, and with F_FULLFSYNC."""

import fcntl
import os

from quantkit.io import system

ABSENT = "posix_fadvise", "posix_fallocate", "sched_getaffinity", "fdatasync", "copy_file_range", "O_DIRECT"
_FULL_SYNC = 51


def pretend(monkeypatch):
    """Return a set that collects the inodes which get a full sync."""
    synced, real = set(), fcntl.fcntl

    def control(descriptor, command, *arguments):
        if command != _FULL_SYNC:
            return real(descriptor, command, *arguments)
        synced.add(os.fstat(descriptor).st_ino)
        return os.fsync(descriptor)

    for name in ABSENT:
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(system, "_preadv2", None)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", _FULL_SYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    return synced
