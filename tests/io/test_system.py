"""The calls that differ between Linux and macOS. QUANTKIT_TEST_AS_MACOS=1 runs any test without Linux's."""

import errno
import fcntl
import os
import re
from pathlib import Path

import pytest

import quantkit
from quantkit.io import system
from tests.support import macos, tiny

ROOT = Path(quantkit.__file__).parents[1]
LINUX_ONLY = re.compile(rf"\b({'|'.join(macos.ABSENT)}|fsync(?=\()|preadv2|RWF_\w+|O_TMPFILE)\b|\"/(proc|sys)/")


def test_one_module_has_all_the_calls_that_differ():
    files = [*(ROOT / "quantkit").rglob("*.py"), *ROOT.glob("plugins/*/quantkit_*/*.py")]
    assert [file.name for file in files if LINUX_ONLY.search(file.read_text())] == ["system.py"]


@pytest.mark.parametrize("to", ["ct-fp8", "gguf:q8_0"])
def test_macos_writes_the_same_bytes_and_syncs_each_file_fully(trained, convert, monkeypatch, to):
    expected = tiny.files_of(convert(trained, to)[0])
    synced = macos.pretend(monkeypatch)
    monkeypatch.setattr(system, "MAX_TRANSFER_BYTES", 1000)
    folder, _ = convert(trained, to)
    assert tiny.files_of(folder) == expected
    assert {path.stat().st_ino for path in (folder, *folder.iterdir())} <= synced


def test_only_a_file_system_without_the_full_sync_gets_fsync(monkeypatch):
    errors, plain = [errno.EIO, errno.ENOTSUP], []

    def fail(descriptor, command):
        raise OSError(errors.pop(), "")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", fail)
    monkeypatch.setattr(os, "fsync", plain.append)
    system.sync_file(7)
    with pytest.raises(OSError):
        system.sync_file(8)
    assert plain == [7]
