"""Planning and streaming."""

import json
import pickle

import pytest
import torch

import quantkit
from quantkit.executor import devices
from quantkit.executor.tasks import Step, cut_tasks, plan_jobs
from quantkit.formats.base import Request
from quantkit.formats.registry import find_target, open_checkpoint
from quantkit.io.source import resolve
from tests.support import tiny


@pytest.mark.slow
@pytest.mark.parametrize("to", tiny.FORMATS)
@pytest.mark.parametrize("source", ["llama", "llama8"])
def test_same_bytes_for_any_budget_and_worker_count(request, convert, monkeypatch, source, to):
    source = request.getfixturevalue(source)
    expected = tiny.files_of(convert(source, to)[0])
    assert tiny.files_of(convert(source, to, max_memory="300kB")[0]) == expected
    monkeypatch.setattr(devices, "_open_cpu", lambda: devices.Device("cpu", "CPU", "torch", 7, 9000))
    assert tiny.files_of(convert(source, to, device="cpu")[0]) == expected


@pytest.mark.slow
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


def test_a_gpu_that_cannot_be_used_is_never_passed_over_in_silence(llama, convert, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(quantkit.DeviceError, match="--device cpu"):
        convert(llama, "int8", device="cuda")
    stubs = {"is_available": True, "current_device": 0, "device_count": 1, "get_device_capability": (7, 5)}
    for name, value in stubs.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert convert(llama, "int8")[1].warnings == convert(llama, "int8", device="cpu")[1].warnings  # too small for a GPU
    monkeypatch.setattr("quantkit.executor.local.cpu_keeps_up", lambda jobs: False)
    _, report = convert(llama, "int8")
    assert (report.device, report.kernels) == ("cpu", "numba")
    assert any("compute capability" in warning for warning in report.warnings)
