"""When a stopped conversion continues, when it starts over, and what it leaves behind."""

import errno
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest

import quantkit
from quantkit.commands.convert import plan
from quantkit.executor import devices, tensor_io
from quantkit.executor.array_encoder import ArrayEncoder
from quantkit.executor.output import fingerprint, journal
from quantkit.executor.worker_pool import WorkerPool
from tests.cli.test_cli import run
from tests.support import gguf_models, tiny
from tests.support.faults import STAGE


def stop(source, dst, to, share=0.6, **flags):
    def interrupt(done, total):
        if done >= share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantkit.convert(source, dst, to, **{"max_memory": "1MB", "device": "cpu"} | flags, progress=interrupt)


def edit_in_place(path):
    """Change the file's content, but keep its size and mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"  ")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def assert_started_over(report, reason):
    [warning] = [each for each in report.warnings if each.startswith("Started over")]
    assert reason in warning
    assert report.resumed_bytes == 0


@pytest.fixture
def source(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "in")
    (folder / "NOTICE.txt").write_text("a side file")
    return folder


@pytest.fixture(scope="module")
def tokenized(tmp_path_factory):
    return gguf_models.generate("llama-llama3", tmp_path_factory.mktemp("resume") / "tiny")


@pytest.mark.slow
@pytest.mark.parametrize("to", ["bf16", "fp16", "fp8-block", "ct-fp8:tensor", "int8:w8a16"])
def test_only_the_rest_is_done_whatever_the_budget_and_workers(llama, tmp_path, convert, monkeypatch, to):
    expected, whole = convert(llama, to, max_shard_size="600kB")
    stop(llama, tmp_path / "dst", to, 0.3, max_shard_size="600kB")
    stop(llama, tmp_path / "dst", to, 0.6, max_shard_size="600kB", max_memory="300kB")
    calls, written, write = [], [], tensor_io.write
    monkeypatch.setattr(devices, "_open_cpu", lambda: devices.Device("cpu", "CPU", "torch", 5, 9000))
    monkeypatch.setattr(tensor_io, "write", lambda *call: (written.append(len(call[2])), write(*call)))
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "llama").symlink_to(llama)
    report = quantkit.convert(
        tmp_path / "links" / "llama", tmp_path / "dst", to, max_shard_size="600kB", progress=lambda *c: calls.append(c)
    )
    assert tiny.files_of(tmp_path / "dst") == tiny.files_of(expected)
    assert report.warnings == whole.warnings
    assert report.tensor_errors == pytest.approx(whole.tensor_errors, rel=1e-4)  # float32 sums of other bands
    assert report.resumed_bytes + sum(written) == pytest.approx(sum(each.bytes for each in report.changes), abs=64)
    assert 0.6 * calls[0][1] <= calls[0][0] < calls[-1][0] == calls[-1][1]
    assert calls == sorted(calls)


@pytest.mark.slow
def test_the_errors_are_those_of_an_uninterrupted_run(llama, tmp_path, convert):
    stop(llama, tmp_path / "dst", "int8:w8a16")
    resumed = quantkit.convert(llama, tmp_path / "dst", "int8:w8a16", max_memory="1MB", device="cpu")
    _, whole = convert(llama, "int8:w8a16", max_memory="1MB", device="cpu")
    assert resumed.resumed_bytes
    assert resumed.relative_error == pytest.approx(whole.relative_error, rel=1e-12)
    assert resumed.tensor_errors == pytest.approx(whole.tensor_errors, rel=1e-12)


@pytest.mark.parametrize("name", ["model-00001-of-00002.safetensors", "NOTICE.txt"])
def test_an_edited_source_starts_over(source, tmp_path, convert, name):
    stop(source, tmp_path / "dst", "int8:w8a16")
    edit_in_place(source / name)
    assert_started_over(quantkit.convert(source, tmp_path / "dst", "int8:w8a16"), f"{name} changed")
    assert tiny.files_of(tmp_path / "dst") == tiny.files_of(convert(source, "int8:w8a16")[0])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"to": "int8:w8a16"}, "--to changed"),
        ({"options": {"block": 64}}, "--option changed"),
        ({"skip": ["o_proj"]}, "--skip changed"),
        ({"max_shard_size": "1MB"}, "--max-shard-size changed"),
    ],
)
def test_other_flags_start_over(llama, tmp_path, convert, change, reason):
    stop(llama, tmp_path / "dst", "fp8-block")
    flags = {"to": "fp8-block"} | change
    assert_started_over(quantkit.convert(llama, tmp_path / "dst", **flags), reason)
    assert tiny.files_of(tmp_path / "dst") == tiny.files_of(convert(llama, **flags)[0])


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (fingerprint, "__version__", "9.9", "and this is 9.9"),
        (journal, "VERSION", 2, "journal has version 1"),
        (plan, "PROVENANCE_VERSION", 2, "layout of the output changed"),
    ],
)
def test_another_program_starts_over(llama, tmp_path, monkeypatch, owner, name, value, reason):
    stop(llama, tmp_path, "int8:w8a16")
    monkeypatch.setattr(owner, name, value)
    assert_started_over(quantkit.convert(llama, tmp_path, "int8:w8a16"), reason)


def test_an_edited_imatrix_starts_over(tokenized, tmp_path):
    name, imatrix = b"blk.0.attn_q.weight", tmp_path / "imatrix.dat"
    imatrix.write_bytes(struct.pack("<2i", 1, len(name)) + name + struct.pack("<2i128f", 1, 128, *range(1, 129)))
    stop(tokenized, tmp_path / "a.gguf", "gguf:q4_0", imatrix=imatrix)
    edit_in_place(imatrix)
    assert_started_over(quantkit.convert(tokenized, tmp_path / "a.gguf", "gguf:q4_0", imatrix=imatrix), "imatrix.dat")


@pytest.mark.parametrize(("to", "searched"), [("gguf:q4_k_m", True), ("gguf:q4_0", False), ("gguf:q8_0", False)])
def test_another_device_starts_over_only_where_it_gives_other_bytes(tmp_path, monkeypatch, to, searched):
    source = gguf_models.generate("llama-llama3", tmp_path / "in", hidden_size=256 if searched else 128)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "_open_cpu", lambda: devices.Device("cpu", "H100", "torch", 2, 9000))
        stop(source, tmp_path / "a.gguf", to)
    report = quantkit.convert(source, tmp_path / "a.gguf", to, device="cpu")
    if searched:
        assert_started_over(report, "done on the H100")
    assert bool(report.resumed_bytes) != searched


def replace(path):
    os.replace(shutil.copy(path, path.with_name("copy")), path)


def blank(path):
    size = path.stat().st_size
    os.truncate(path, 8 + int.from_bytes(path.read_bytes()[:8], "little"))
    os.truncate(path, size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (os.unlink, "has gone missing"),
        (lambda path: os.truncate(path, 9000), "to 9,000 bytes"),
        (replace, "was replaced"),
        (blank, "was altered"),
        (lambda path: path.write_bytes(b"?" + path.read_bytes()[1:]), "was altered"),
        (lambda path: path.with_name("journal").write_text("something else\n"), "journal is damaged"),
    ],
)
def test_a_corrupt_stage_starts_over(llama, tmp_path, convert, corrupt, reason):
    stop(llama, tmp_path / "dst", "int8:w8a16")
    corrupt(max((tmp_path / "dst" / STAGE).iterdir(), key=os.path.getsize))
    assert_started_over(quantkit.convert(llama, tmp_path / "dst", "int8:w8a16"), reason)
    assert tiny.files_of(tmp_path / "dst") == tiny.files_of(convert(llama, "int8:w8a16")[0])


@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "NOTICE.txt", "config.json", None])
def test_a_source_or_stage_that_changes_during_the_run_is_refused(source, tmp_path, name):
    def edit(done, total):
        if done == total and name:
            edit_in_place(source / name)
        elif done == total:
            os.truncate(max((tmp_path / "new" / "dst" / STAGE).iterdir(), key=os.path.getsize), 9000)

    with pytest.raises(quantkit.QuantkitError, match=f"{name} changed during" if name else "since the conversion"):
        quantkit.convert(source, tmp_path / "new" / "dst", "int8:w8a16", progress=edit)
    assert not (tmp_path / "new").exists()


def test_a_refusal_that_a_rerun_would_repeat_leaves_nothing(tmp_path):
    tensors = tiny.llama()
    tensors["model.layers.1.self_attn.v_proj.weight"][-1, -1] = float("nan")
    with pytest.raises(quantkit.CheckpointError, match="NaN") as refusal:
        quantkit.convert(tiny.save(tmp_path / "in", tensors), tmp_path / "new" / "dst", "int8:w8a16")
    assert "continues" not in str(refusal.value)
    assert os.listdir(tmp_path) == ["in"]


def test_a_run_that_finished_nothing_leaves_nothing(llama, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tensor_io, "write", full)
    with pytest.raises(quantkit.OutputError, match=r"another disk\.$"):
        quantkit.convert(llama, tmp_path / "new" / "dst", "int8:w8a16")
    assert os.listdir(tmp_path) == []


def test_a_device_that_does_not_start_costs_no_earlier_work(llama, tmp_path):
    stop(llama, tmp_path, "int8:w8a16")
    with pytest.raises(quantkit.DeviceError, match="same command continues"):
        quantkit.convert(llama, tmp_path, "int8:w8a16", device="cuda:99")
    assert quantkit.convert(llama, tmp_path, "int8:w8a16").resumed_bytes


@pytest.mark.slow
def test_no_band_is_encoded_from_an_absmax_pass_that_failed(llama, tmp_path, convert, monkeypatch):
    absmax, taken, others_wait = ArrayEncoder.absmax, threading.Semaphore(1), threading.Event()

    def unreadable(self, task):
        if "layers.1" in task.job.source.name and task.start == 0 and taken.acquire(blocking=False):
            others_wait.wait(0.3)
            raise tensor_io.SourceReadError("Cannot read.")
        return absmax(self, task)

    source = tiny.llama()
    for weight in source.values():
        weight[0] *= 9 if weight[0].ndim else 1  # the band that fails holds the maximum
    source = tiny.save(tmp_path / "in", source)
    with monkeypatch.context() as patch:
        patch.setattr(ArrayEncoder, "absmax", unreadable)
        with pytest.raises(quantkit.CheckpointError, match="same command continues"):
            quantkit.convert(source, tmp_path / "dst", "ct-fp8:tensor", max_memory="1MB", device="cpu")
    assert quantkit.convert(source, tmp_path / "dst", "ct-fp8:tensor").resumed_bytes
    assert tiny.files_of(tmp_path / "dst") == tiny.files_of(convert(source, "ct-fp8:tensor")[0])


def test_nothing_is_recorded_after_a_failed_sync(llama, tmp_path, monkeypatch):
    stop(llama, tmp_path, "int8:w8a16", 0.3)
    before, sync, errors = (tmp_path / STAGE / "journal").read_bytes(), os.fsync, [OSError(errno.EIO, "lost")]

    def fail_once(descriptor):
        if errors:
            raise errors.pop()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(quantkit.OutputError, match=rf"lost .* same command continues .* delete {tmp_path / STAGE}"):
        quantkit.convert(llama, tmp_path, "int8:w8a16", max_memory="100kB")
    assert (tmp_path / STAGE / "journal").read_bytes() == before


@pytest.mark.slow
def test_sigterm_says_how_to_resume_and_a_process_with_another_hash_seed_resumes(llama, tmp_path):
    script = """
import os, signal
from quantkit.cli import main
from quantkit.executor.local import Copier
copy = Copier.copy
def copy_and_signal(self, task):
    copy(self, task)
    if task.job.number == task.start == 0:
        os.kill(os.getpid(), signal.SIGTERM)
Copier.copy = copy_and_signal
main()
"""
    arguments = "convert", llama, tmp_path, "--to", "ct-fp8:tensor", "--skip", "o_proj", "--skip", "down_proj"
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    ended = subprocess.run([sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True)
    assert ended.returncode == 128 + signal.SIGINT
    assert "The same command continues" in ended.stderr
    assert f"delete {tmp_path / STAGE}" in ended.stderr
    assert "from an earlier run" in run(*arguments).stdout
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]


def test_a_plugins_encoding_is_described_without_addresses_or_hash_order():
    class Plain:
        def __init__(self, bits):
            self.bits = bits

    @dataclass(frozen=True)
    class Outer:
        inner: Plain
        names: frozenset

    first, second, third = (
        Outer(Plain(bits), frozenset(names)) for bits, names in ((4, [0, 8]), (4, [8, 0]), (3, [0, 8]))
    )
    assert fingerprint._stable_repr(first) == fingerprint._stable_repr(second) != fingerprint._stable_repr(third)


def test_workers_have_ended_when_an_interrupt_arrives():
    ended = []

    def work(_):
        for _ in range(2):
            threading.Event().wait(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        threading.Event().wait(0.05)
        ended.append(True)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), WorkerPool() as pool:
            pool.start(iter([1]), 1, lambda: work)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert ended
