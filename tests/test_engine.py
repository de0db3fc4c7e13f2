"""Streaming, staging and publishing."""

import errno
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import pytest
import tiny
import torch

import quantkit
from quantkit.engine import devices, files, staging
from quantkit.engine.plan import Step, cut_tasks, plan_jobs
from quantkit.format import Request
from quantkit.registry import find_target, open_checkpoint
from quantkit.source import resolve


@pytest.mark.parametrize("to", tiny.FORMATS)
@pytest.mark.parametrize("source", ["llama", "llama8"])
def test_same_bytes_for_any_budget_and_worker_count(request, convert, monkeypatch, source, to):
    source = request.getfixturevalue(source)
    expected = tiny.files_of(convert(source, to)[0])
    assert tiny.files_of(convert(source, to, max_memory="300kB")[0]) == expected
    monkeypatch.setattr(devices, "_open_cpu", lambda: devices.Device("cpu", "CPU", "torch", 7, 9000))
    assert tiny.files_of(convert(source, to, device="cpu")[0]) == expected


def test_a_budget_below_one_row_of_blocks_is_reported(llama, convert):
    assert any("--max-memory" in warning for warning in convert(llama, "fp8-block", max_memory="300kB")[1].warnings)
    assert convert(llama, "int8", max_memory="300kB")[1].warnings == []


def test_tasks_are_picklable_and_take_turns_among_files(llama):
    format, variant = find_target("ct-fp8:tensor")
    layout = format.layout(open_checkpoint(resolve(llama)), Request(variant, format.options(), (), 600_000))
    tasks = list(cut_tasks([job for job in plan_jobs(layout.transfers) if job.step == Step.ENCODE], 9000, 9000))
    assert pickle.loads(pickle.dumps(tasks)) == tasks
    written = [task.target.parts["codes"].path for task in tasks if task.step == Step.ENCODE]
    assert len(set(written[:3])) == 3


def test_shards_keep_to_their_limit_and_the_index_is_true(llama, convert):
    folder, _ = convert(llama, "fp8-block", max_shard_size="300kB")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {file.name: tiny.load_file(file) for file in folder.glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file, tensors in shards.items() for name in tensors}
    sizes = [sum(tensor.nbytes for tensor in tensors.values()) for tensors in shards.values()]
    assert max(sizes) <= 300_000 < sum(sizes) == index["metadata"]["total_size"]
    tiny.assert_same(tiny.load(folder), tiny.block_fp8(tiny.llama()))


def test_a_dry_run_writes_nothing_and_knows_every_size(llama8, convert):
    nowhere, plan = convert(llama8, "int8", max_shard_size="1MB", dry_run=True)
    assert not nowhere.exists()
    assert plan.relative_error is None
    assert any("already rounded" in warning for warning in plan.warnings)
    written = tiny.files_of(convert(llama8, "int8", max_shard_size="1MB")[0])
    assert {file.name: file.bytes for file in plan.files} == {name: len(data) for name, data in written.items()}
    assert plan.bytes_in == sum(map(len, tiny.files_of(llama8).values()))


def test_provenance(llama, convert):
    assert json.loads((convert(llama, "FP8-Block", skip=["o_proj"])[0] / "quantkit.json").read_text()) == {
        "provenance_version": 1,
        "quantkit_version": quantkit.__version__,
        "format": "fp8-block",
        "options": {"block": 128},
        "skip": ["o_proj"],
        "source": {"name": "llama", "format": "bf16"},
    }


def test_progress_rises_to_its_total_and_torch_keeps_its_threads(llama, convert):
    calls, threads = [], torch.get_num_threads()
    convert(llama, "ct-fp8:tensor", max_memory="1MB", progress=lambda *call: calls.append(call))
    total = sum(tensor.nbytes for tensor in tiny.llama().values())
    assert calls == sorted(set(calls))
    assert calls[-1] == (total, total)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("spelling", ["in", "in/../in", "link", "."])
def test_the_destination_may_not_be_or_hold_the_source(llama, tmp_path, spelling):
    source = shutil.copytree(llama, tmp_path / "in")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(quantkit.OutputError, match="holds the source"):
        quantkit.convert(source, tmp_path / spelling, "int8", overwrite=True)
    assert tiny.files_of(source) == tiny.files_of(llama)


def test_the_destination_may_not_hold_what_the_source_links_to(llama, tmp_path):
    real, links = shutil.copytree(llama, tmp_path / "real"), tmp_path / "links"
    shutil.copytree(real, links, copy_function=os.symlink)
    with pytest.raises(quantkit.OutputError, match="holds the source"):
        quantkit.convert(links, real, "int8", overwrite=True)


def test_overwrite_replaces_a_checkpoint_and_nothing_else(llama, llama8, tmp_path, convert):
    folder = shutil.copytree(llama8, tmp_path / "old")
    others = dict.fromkeys(
        ("adapter_model.safetensors", "ds_config.json", "notes.txt", "optimizer.pt", "q4.gguf"), b"old"
    )
    for name in ("chat_template.jinja", "hf_quant_config.json", *others):
        (folder / name).write_text("old")
    with pytest.raises(quantkit.OutputError, match="--overwrite"):
        quantkit.convert(llama, folder, "int8")
    report = quantkit.convert(llama, folder, "int8", overwrite=True)
    assert tiny.files_of(folder) == tiny.files_of(convert(llama, "int8")[0]) | others
    removed, left = report.warnings
    assert "chat_template.jinja, hf_quant_config.json, model-00001" in removed
    assert "adapter_model.safetensors and 4 more" in left

    for name in ("config.json", "quantkit.json"):
        (folder / name).unlink()
    with pytest.raises(quantkit.OutputError, match="named like a file"):
        quantkit.convert(llama, folder / "new.safetensors", "int8")
    with pytest.raises(quantkit.OutputError, match="holds no checkpoint"):
        quantkit.convert(llama, folder, "int8", overwrite=True)
    with pytest.raises(quantkit.OutputError, match="not a folder"):
        quantkit.convert(llama, folder / "notes.txt", "int8", overwrite=True)


@pytest.mark.parametrize(
    ("owner", "step", "code", "words"),
    [
        (files, "write", errno.ENOSPC, r"needs .* free"),
        (staging, "_sync", errno.EIO, "Input/output error"),
        (os, "rename", errno.EIO, "Input/output error"),
    ],
)
def test_an_old_output_survives_a_failed_replacement(llama, llama8, tmp_path, monkeypatch, owner, step, code, words):
    folder = shutil.copytree(llama8, tmp_path / "old")
    real, calls = getattr(owner, step), iter(range(10**6))

    def fail_once(*arguments):
        if next(calls) == (5 if step == "rename" else 1):
            raise OSError(code, os.strerror(code))
        return real(*arguments)

    monkeypatch.setattr(owner, step, fail_once)
    with pytest.raises(quantkit.OutputError, match=words):
        quantkit.convert(llama, folder, "ct-fp8:tensor", overwrite=True)
    assert tiny.files_of(folder) == tiny.files_of(llama8)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(llama8))


def test_too_little_disk_is_found_before_the_work(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 5000))
    with pytest.raises(quantkit.OutputError, match=r"needs 1\.\d\d MB .* 5.00 kB free"):
        quantkit.convert(llama, tmp_path / "out", "int8")
    assert not (tmp_path / "out").exists()


def test_a_killed_run_leaves_nothing_loadable_and_can_be_repeated(llama, tmp_path, convert):
    script = "import os, sys, quantkit; quantkit.convert(*sys.argv[1:], progress=lambda *_: os.kill(os.getpid(), 9))"
    folder = tmp_path / "killed"
    assert subprocess.run([sys.executable, "-c", script, llama, folder, "int8"]).returncode == -signal.SIGKILL
    assert {file.suffix for file in folder.rglob("*") if file.is_file()} == {".partial", ""}
    quantkit.convert(llama, folder, "int8")
    assert tiny.files_of(folder) == tiny.files_of(convert(llama, "int8")[0])


def test_an_interrupt_removes_the_stage(llama, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantkit.convert(llama, tmp_path / "out", "int8", progress=interrupt)
    assert os.listdir(tmp_path) == []


def test_two_runs_cannot_share_a_destination(llama, tmp_path):
    def second_run(done, total):
        if done == total:
            with pytest.raises(quantkit.OutputError, match="Another conversion"):
                quantkit.convert(llama, tmp_path, "bf16")

    quantkit.convert(llama, tmp_path, "int8", progress=second_run)
    assert quantkit.inspect(tmp_path).format == "int8"


def test_files_follow_the_umask(llama, convert):
    before = os.umask(0o027)
    try:
        folder, _ = convert(llama, "int8")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o640}


def test_a_gpu_that_cannot_be_used_is_never_passed_over_in_silence(llama, convert, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(quantkit.DeviceError, match="--device cpu"):
        convert(llama, "int8", device="cuda")
    stubs = {"is_available": True, "current_device": 0, "device_count": 1, "get_device_capability": (7, 5)}
    for name, value in stubs.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    _, report = convert(llama, "int8")
    assert (report.device, report.kernels) == ("cpu", "torch")
    assert any("compute capability" in warning for warning in report.warnings)
