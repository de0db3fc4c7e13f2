"""Several devices in one machine, and the parts of a cluster's work that need no Ray."""

import pytest

import quantkit
from quantkit.commands.convert import args
from quantkit.executor import devices, encoder
from quantkit.executor.ray.batches import pack
from quantkit.executor.ray.nodes import find_capacity
from quantkit.executor.tasks import plan_jobs
from quantkit.formats.base import Request
from quantkit.formats.registry import find_target, open_checkpoint
from quantkit.io.source import resolve
from tests.executor.output.test_resume import assert_started_over, stop
from tests.support import gguf_models, tiny


@pytest.fixture
def gpus(monkeypatch):
    """Fake GPUs that run on the CPU, with cuda:2 as another model. Returns the device of each encoder created."""

    def open_device(name):
        index = int(name.partition(":")[2] or 0)
        return devices.Device(f"cpu:{index}", "H200" if index == 2 else "H100", "torch", 8, 9000)

    used, start = [], encoder.Encoder.__init__
    monkeypatch.setattr(devices, "open_device", open_device)
    monkeypatch.setattr(
        encoder.Encoder, "__init__", lambda self, name, *rest: (used.append(name), start(self, name, *rest))[1]
    )
    return used


@pytest.fixture(scope="module")
def tokenized(tmp_path_factory):
    return gguf_models.generate("llama", tmp_path_factory.mktemp("spreading") / "tiny", hidden_size=256)


@pytest.mark.slow
def test_workers_are_spread_evenly_and_share_scales(llama, convert, request):
    expected = tiny.files_of(convert(llama, "ct-fp8:tensor", device="cpu")[0])
    used = request.getfixturevalue("gpus")
    folder, report = convert(llama, "ct-fp8:tensor", device="cuda:0, CUDA:1,cuda:2")
    assert tiny.files_of(folder) == expected
    assert (report.device, report.device_name, report.warnings) == ("cpu:0,cpu:1,cpu:2", "H100 and H200", [])
    assert sorted(used) == ["cpu:0"] * 5 + ["cpu:1"] * 5 + ["cpu:2"] * 5


def test_a_budget_that_leaves_a_gpu_idle_is_reported(llama, convert, gpus):
    _, report = convert(llama, "ct-fp8:block", device="cuda:0,cuda:1", max_memory="2MB")
    assert report.warnings == ["--max-memory leaves room for only 1 of the 2 devices. Raise it."]


@pytest.mark.slow
def test_searched_types_need_gpus_of_one_model(tokenized, tmp_path, gpus):
    with pytest.raises(quantkit.DeviceError, match="The H100 and the H200 may round this format differently"):
        quantkit.convert(tokenized, tmp_path / "mixed", "gguf:q4_k_m", device="cuda:0,cuda:2")
    assert not (tmp_path / "mixed").exists()
    for dst in ("alike", "other"):
        stop(tokenized, tmp_path / dst, "gguf:q4_k_m", device="cuda:0")
    assert quantkit.convert(tokenized, tmp_path / "alike", "gguf:q4_k_m", device="cuda:0,cuda:1").resumed_bytes
    assert_started_over(quantkit.convert(tokenized, tmp_path / "other", "gguf:q4_k_m", device="cuda:2,cuda:2"), "H200")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"device": "cpu,cuda:0"}, "numbered GPUs"),
        ({"device": "cuda:0,"}, "numbered GPUs"),
        ({"ray": " "}, "takes a cluster's address"),
        ({"ray": "auto", "device": "cuda:1"}, "Ray assigns the GPUs"),
        ({"ray": "auto", "calibrate": __file__}, "stays on one machine"),
        ({"ray": "auto"}, r"pip install 'quantkit\[ray\]'"),
    ],
)
def test_wrong_usage(llama, convert, monkeypatch, flags, words):
    monkeypatch.setattr(args, "find_spec", lambda name: None)
    with pytest.raises(quantkit.UsageError, match=words):
        convert(llama, "int8", **flags)


def test_what_stays_on_one_device_is_reported(tokenized, convert):
    _, report = convert(tokenized, "int8", device="cuda:0,cuda:1", calibrate=__file__, dry_run=True)
    assert "Calibration runs on cuda:0 alone." in report.notes
    with pytest.raises(quantkit.UsageError, match="Only `convert` takes several"):
        quantkit.diff(tokenized, tokenized, device="cuda:0,cuda:1")


def test_workers_take_the_shape_of_the_nodes():
    def shape(device, *nodes):
        found = find_capacity([{"Resources": {"CPU": cores, "GPU": gpus}} for cores, gpus in nodes], device)
        return found.device, found.workers, found.cores, len(found.nodes), len(found.warnings)

    assert shape("auto", (0, 0), (64, 8), (64, 8)) == ("cuda", 16, 0, 2, 0)
    assert shape("auto", (16, 0), (64, 8)) == ("cuda", 8, 0, 1, 1)
    assert shape("cpu", (2, 0), (64, 8), (32, 0)) == ("cpu", 12, 8, 2, 0)
    assert shape("auto", (4, 0), (12, 0)) == ("cpu", 4, 4, 2, 0)
    mixed = [{"Resources": {"CPU": 8, "GPU": 1, f"accelerator_type:{model}": 1}} for model in ("A100", "H100")]
    assert [find_capacity(mixed, device).gpu_models for device in ("auto", "cpu")] == [{"A100", "H100"}, set()]
    with pytest.raises(quantkit.DeviceError, match="offers a core"):
        shape("auto", (0, 0))


@pytest.mark.parametrize("shard_bytes", [100_000, 900_000, None])
def test_each_row_is_in_one_batch_and_a_partly_written_file_is_never_replaced(llama, shard_bytes):
    format, variant = find_target("ct-fp8:tensor")
    layout = format.layout(open_checkpoint(resolve(llama)), Request(variant, format.options(), (), shard_bytes))
    jobs = plan_jobs(layout.transfers)
    finished = {0: [(0, jobs[0].source.shape[0])], 5: [(0, 1)]}
    batches = pack(jobs, layout.files, finished, 2)
    own = [
        [job for job in each.jobs if each.finished.get(job.number) != [(0, job.source.shape[0])]] for each in batches
    ]
    assert sorted(job.number for each in own for job in each) == list(range(1, len(jobs)))
    begun = {part.path for number in finished for part in jobs[number].target.parts.values()}
    assert begun.isdisjoint(each.whole.name for each in batches if each.whole)
    for batch, its_own in zip(batches, own, strict=True):
        groups = {job.scale_group for job in its_own} - {None}
        assert all(job in batch.jobs for job in jobs if job.scale_group in groups)


@pytest.mark.gpu
@pytest.mark.parametrize("to", ["fp8-block:ue8m0", "ct-fp8:tensor", "int8", "fp16", "gguf:q4_k_m"])
def test_several_workers_that_share_one_gpu(tokenized, convert, to):
    folder, report = convert(tokenized, to, device="cuda:0,cuda:0", max_memory="20MB")
    assert (report.device, report.kernels) == ("cuda:0,cuda:0", "triton")
    assert tiny.files_of(folder) == tiny.files_of(convert(tokenized, to, device="cuda:0")[0])


@pytest.mark.gpu
def test_streaming_to_a_gpu(hub, llama8, convert):
    hub.publish(llama8)
    folder, _ = convert("owner/model", "ct-fp8:tensor", device="cuda:0,cuda:0", stream=True, max_memory="40MB")
    tiny.assert_same(tiny.load(folder), tiny.load(convert(llama8, "ct-fp8:tensor", device="cpu")[0]))
