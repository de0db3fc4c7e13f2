"""The journal, on its own."""

import shutil

import pytest

import quantkit
from quantkit.executor.output import journal
from quantkit.executor.output.completed import CompletedRanges
from quantkit.executor.output.journal import Journal, UnknownJournal
from tests.executor.output.test_resume import stop

RECORDS = [{"number": 0.1 + 0.2}, {"text": "two\nlines é"}, {"rows": [[1, 2]]}]


@pytest.fixture
def path(tmp_path):
    writer = Journal(tmp_path / "journal")
    for record in RECORDS:
        writer.append(record)
    return tmp_path / "journal"


def test_cut_at_any_byte_it_keeps_the_whole_lines_and_goes_on_after_them(path):
    whole = path.read_bytes()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        reader, kept = Journal(path), RECORDS[: max(0, whole[:length].count(b"\n") - 1)]
        assert reader.read() == kept
        reader.append({})
        assert Journal(path).read() == [*kept, {}]


def test_nothing_counts_from_a_corrupt_byte_on(path):
    whole = path.read_bytes()
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        if line := whole[:index].count(b"\n"):
            assert Journal(path).read() == RECORDS[: line - 1]
        else:
            with pytest.raises(UnknownJournal, match="damaged"):
                Journal(path).read()


def test_nothing_counts_after_a_lost_line(path):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:2] + lines[3:]))
    assert Journal(path).read() == RECORDS[:1]


def test_another_version_is_not_read(path, monkeypatch):
    monkeypatch.setattr(journal, "VERSION", 2)
    with pytest.raises(UnknownJournal, match="has version 1"):
        Journal(path).read()


@pytest.mark.slow
def test_a_file_that_was_adopted_is_known_after_a_change_of_device(llama, tmp_path, monkeypatch):
    def adopt_and_change_device(completed, device):
        name, path = next((name, completed._paths[name]) for name in completed._header["files"])
        completed.adopt(name, shutil.copy(path, tmp_path / "attempt"))
        completed.earlier_device = "H100"
        return resume_on(completed, device)

    resume_on = CompletedRanges.resume_on
    stop(llama, tmp_path / "dst", "gguf:q4_k_m")
    with monkeypatch.context() as patch:
        patch.setattr(CompletedRanges, "resume_on", adopt_and_change_device)
        stop(llama, tmp_path / "dst", "gguf:q4_k_m")
    assert quantkit.convert(llama, tmp_path / "dst", "gguf:q4_k_m", device="cpu").resumed_bytes
