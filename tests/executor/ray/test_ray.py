"""Conversions on a Ray cluster of local nodes."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec

import gguf
import pytest

import quantkit
from quantkit.executor.ray import batches
from tests.executor.output.test_resume import stop
from tests.io.hub.test_stream import SECOND, without_provenance
from tests.support import gguf_models, language, tiny
from tests.support.adapters import make_adapter, require
from tests.support.clusters import RAY_TOKEN, add_node, local_cluster, quiet_ray
from tests.support.faults import STAGE
from tests.support.hub_server import REPO

pytestmark = [
    pytest.mark.skipif(not find_spec("ray"), reason="needs Ray: pip install 'quantkit[ray]'"),
    pytest.mark.slow,
]
SMALL_FILES = {"max_shard_size": "200kB"}


@pytest.fixture(scope="module", autouse=True)
def quiet():
    with quiet_ray(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "120")  # one test holds the workers' requests
        yield


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2) as started:
        yield started


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_same_bytes_and_report_as_a_local_run(cluster, llama8, convert):
    """q, k and v share a scale, and lie in different files."""
    expected, local = convert(llama8, "ct-fp8:tensor", device="cpu", max_shard_size="100kB")
    calls = []
    folder, report = convert(
        llama8, "ct-fp8:tensor", ray=cluster.address, max_shard_size="100kB", progress=lambda *call: calls.append(call)
    )
    assert tiny.files_of(folder) == tiny.files_of(expected)
    differing = {"path", "notes", "seconds", "cluster", "relative_error", "tensor_errors"}
    assert report.model_dump(exclude=differing) == local.model_dump(exclude=differing)
    assert report.tensor_errors == pytest.approx(local.tensor_errors, rel=1e-4)
    assert report.cluster.parcels == len(list(folder.glob("*.safetensors")))
    assert calls == sorted(calls) and calls[0][0] < calls[-1][0] == calls[-1][1]


def test_the_workers_apply_the_smoothing_that_the_driver_measures(cluster, trained, convert):
    flags = {"calibrate": None, "device": "cpu", **SMALL_FILES}
    folder, report = convert(trained, "int8", ray=cluster.address, **flags)
    assert report.calibration.smoothed == 14
    assert tiny.files_of(folder) == tiny.files_of(convert(trained, "int8", **flags)[0])


def test_one_gguf_file_is_shared_out_and_a_local_run_is_continued(cluster, tmp_path, convert):
    source = gguf_models.generate("deepseek3", tmp_path / "in", hidden_size=256)
    stop(source, tmp_path / "dst", "gguf:q4_k_m", 0.3)
    report = quantkit.convert(source, tmp_path / "dst", "gguf:q4_k_m", ray=cluster.address)
    assert tiny.files_of(tmp_path / "dst") == tiny.files_of(convert(source, "gguf:q4_k_m", device="cpu")[0])
    assert report.resumed_bytes and report.cluster.parcels > 2


def test_pieces_whose_bytes_are_interleaved(cluster, tmp_path, convert):
    """GPT-2 stores its matrices transposed, so a band of rows is written as columns."""
    source, _ = convert(gguf_models.generate("gpt2", tmp_path / "in"), "gguf:q8_0")
    stop(source, tmp_path / "dst", "bf16", 0.5, max_memory="200kB")
    assert quantkit.convert(source, tmp_path / "dst", "bf16", ray=cluster.address).resumed_bytes
    assert tiny.files_of(tmp_path / "dst") == tiny.files_of(convert(source, "bf16")[0])


def test_a_node_dies_midway_and_its_worker_wakes_after_publication(cluster, hub, llama, tmp_path, convert):
    """The source is streamed, so that the server can hold both workers in the middle of a task batch."""
    import psutil

    hub.publish(llama)
    dst, passes = tmp_path / "dst", threading.Semaphore(0)
    attempts = lambda: list(dst.glob(f"{STAGE}/attempts-*/*"))  # noqa: E731
    hub.on_request = lambda name: attempts() and passes.acquire(timeout=120)
    victim = cluster.list_all_nodes()[-1]
    raylet = psutil.Process(victim.all_processes["raylet"][0].process.pid)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(quantkit.convert, REPO, dst, "fp8-block", ray=cluster.address, stream=True, **SMALL_FILES)
        wait_until(lambda: len(attempts()) == 2 or running.done())
        passes.release(6)
        wait_until(lambda: (dst / STAGE / "journal").exists() or running.done())
        [zombie] = [each for each in raylet.children() if each.cmdline()[0].startswith("ray::Worker")]
        try:
            zombie.suspend()
            cluster.remove_node(victim, allow_graceful=False)
            passes.release(10_000)
            report = running.result(180)
            with suppress(psutil.NoSuchProcess):
                zombie.resume()
            wait_until(lambda: not zombie.is_running() or zombie.status() == psutil.STATUS_ZOMBIE)
        finally:
            with suppress(psutil.NoSuchProcess):
                zombie.kill()
            add_node(cluster)
    expected, local = convert(llama, "fp8-block", device="cpu", **SMALL_FILES)
    assert without_provenance(dst) == without_provenance(expected)
    assert report.tensor_errors == pytest.approx(local.tensor_errors, rel=1e-4)


DRIVER = """
import os, signal, sys, time, quantkit
source, dst, address = sys.argv[1:]

def die_midway(done, total):
    if done > total / 2:
        time.sleep(0.5)  # for the journal
        os.kill(os.getpid(), signal.SIGKILL)

quantkit.convert(source, dst, "int8:w8a16", ray=address, max_shard_size="200kB", progress=die_midway)
"""


def test_the_driver_is_killed_and_run_again(cluster, llama, tmp_path, convert):
    dst = tmp_path / "dst"
    assert subprocess.run([sys.executable, "-c", DRIVER, llama, dst, cluster.address]).returncode == -signal.SIGKILL
    assert os.listdir(dst) == [STAGE]
    report = quantkit.convert(llama, dst, "int8:w8a16", ray=cluster.address, **SMALL_FILES)
    expected, local = convert(llama, "int8:w8a16", device="cpu", **SMALL_FILES)
    assert tiny.files_of(dst) == tiny.files_of(expected)
    assert 0 < report.resumed_bytes < 0.9 * report.bytes_out
    assert (report.warnings, report.relative_error) == ([], pytest.approx(local.relative_error, rel=1e-4))


def test_a_fault_in_the_source_comes_back_as_it_does_locally(cluster, tmp_path):
    tensors = tiny.llama()
    tensors[f"{tiny.DOWN}.weight"][5, 5] = float("nan")
    with pytest.raises(quantkit.CheckpointError, match=f"^{tiny.DOWN}.weight holds NaN") as caught:
        quantkit.convert(tiny.save(tmp_path / "in", tensors), tmp_path / "dst", "int8:w8a16", ray=cluster.address)
    assert [each.code for each in caught.value.findings] == ["not-finite"]
    assert not (tmp_path / "dst").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc for a path that only the driver has")
def test_paths_that_the_nodes_do_not_see_are_refused(cluster, llama, tmp_path):
    folders = [os.open(each, os.O_RDONLY) for each in (llama, tmp_path)]
    source, place = (f"/proc/self/fd/{each}" for each in folders)
    with pytest.raises(quantkit.DeviceError, match=r"\(node \w+\) cannot read /proc.*2 of 2 nodes.*no work was begun"):
        quantkit.convert(source, tmp_path / "dst", "int8:w8a16", ray=cluster.address)
    with pytest.raises(quantkit.DeviceError, match=r"cannot write /proc.*Put the destination on storage"):
        quantkit.convert(llama, f"{place}/dst", "int8:w8a16", ray=cluster.address)
    assert not os.listdir(tmp_path)
    for each in folders:
        os.close(each)


def test_a_node_with_other_plugins_is_refused(cluster, llama, tmp_path, monkeypatch):
    (info := tmp_path / "site" / "extra-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[quantkit]\nextra = extra\n")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
        node = add_node(cluster)
    try:
        with pytest.raises(quantkit.DeviceError, match=r"has extra 1.0, and the driver has no extra.*1 of 3 nodes"):
            quantkit.convert(llama, tmp_path / "dst", "int8:w8a16", ray=cluster.address)
    finally:
        cluster.remove_node(node)
    with pytest.raises(quantkit.DeviceError, match="No node of the Ray cluster has a GPU"):
        quantkit.convert(llama, tmp_path / "dst", "int8:w8a16", ray=cluster.address, device="cuda")


def test_an_address_where_no_cluster_listens(llama, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(quantkit.DeviceError, match=r"Cannot join the Ray cluster at 127.0.0.1:\d+: .*refused"):
            quantkit.convert(llama, tmp_path / "dst", "int8:w8a16", ray=f"127.0.0.1:{closed.getsockname()[1]}")
    assert not (tmp_path / "dst").exists()


def test_the_cluster_is_checked_before_a_download(cluster, hub, llama, tmp_path, convert):
    hub.publish(llama)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(quantkit.DeviceError, match="Cannot join"):
            convert(REPO, "int8:w8a16", ray=f"127.0.0.1:{closed.getsockname()[1]}")
    assert not hub.requests
    folder, _ = convert(REPO, "int8:w8a16", ray=cluster.address, device="cpu")
    assert without_provenance(folder) == without_provenance(convert(llama, "int8:w8a16")[0])


def test_a_piece_that_the_driver_sees_short_costs_no_finished_work(cluster, llama, tmp_path, monkeypatch):
    taken = []

    def commit_result(batch, result, stage):
        for path in result.paths.values() if len(taken) == 2 else ():
            os.truncate(path, 10)
        taken.append(batches.commit_result(batch, result, stage))

    with (
        monkeypatch.context() as patch,
        pytest.raises(quantkit.OutputError, match=r"does not see all.*command continues"),
    ):
        patch.setattr("quantkit.executor.ray.driver.commit_result", commit_result)
        quantkit.convert(llama, tmp_path / "dst", "int8:w8a16", ray=cluster.address, device="cpu")
    assert quantkit.convert(llama, tmp_path / "dst", "int8:w8a16", device="cpu").resumed_bytes


def test_too_little_disk_for_the_attempts_is_found_before_the_work(cluster, llama, tmp_path, monkeypatch):
    size = quantkit.convert(llama, tmp_path / "dst", "int8:w8a16", dry_run=True).bytes_out

    def usage(path):
        staged = sum(file.stat().st_size for file in tmp_path.rglob("*.partial"))
        return shutil._ntuple_diskusage(0, 0, size + 5000 - staged)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    with pytest.raises(quantkit.OutputError, match=r"workers' own files need .* 5\.00 kB left"):
        quantkit.convert(llama, tmp_path / "dst", "int8:w8a16", ray=cluster.address, device="cpu")
    assert not (tmp_path / "dst").exists()
    assert quantkit.convert(llama, tmp_path / "dst", "int8:w8a16", device="cpu").bytes_out == size


def test_workers_stream_a_private_model_from_signed_addresses_that_expire(cluster, hub, llama, convert):
    hub.publish(llama)
    hub.token = "hf_private"

    def expire_once(name):
        hub.epoch += name == SECOND and hub.requests[name] == 5

    hub.on_request = expire_once
    flags = {"ray": cluster.address, "stream": True, "token": hub.token, "max_memory": "2MB"}
    folder, report = convert(REPO, "int8:w8a16", **flags, **SMALL_FILES)
    assert without_provenance(folder) == without_provenance(convert(llama, "int8:w8a16", **SMALL_FILES)[0])
    assert hub.resolved[SECOND] == 2 and not hub.cdn_credentials
    assert any("twice" in note for note in report.notes)


def test_workers_have_no_token_for_a_server_that_signs_no_addresses(cluster, hub, llama, convert):
    hub.publish(llama)
    hub.token, hub.redirects = "hf_private", False
    with pytest.raises(quantkit.CheckpointError, match=r"never sent to workers.*HF_TOKEN .* on each node"):
        convert(REPO, "int8:w8a16", ray=cluster.address, stream=True, token=hub.token)


def test_a_range_that_one_worker_received_wrong_is_found(cluster, hub, llama, tmp_path):
    hub.publish(llama)
    dst = tmp_path / "dst"
    hub.fault = lambda name: (
        "flipped" if list(dst.glob(f"{STAGE}/attempts-*/*")) and not hub.faults["flipped"] else None
    )
    with pytest.raises(quantkit.CheckpointError, match="do not match the file's hash"):
        quantkit.convert(REPO, dst, "fp32", ray=cluster.address, stream=True, **SMALL_FILES)
    assert not dst.exists()


def test_an_adapter_is_merged_into_each_output_of_a_release(cluster, tmp_path, convert):
    source = gguf_models.generate("llama", tmp_path / "in", hidden_size=256, intermediate_size=256)
    make_adapter(source, adapter := tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    plugins = ["mlx:q4"] if find_spec("quantkit_mlx") else []
    targets, flags = ["gguf:q8_0", "fp8-block", *plugins], {"lora": adapter, "device": "cpu"}
    folder, report = convert(source, targets, ray=cluster.address, **flags)
    assert all(each.cluster.parcels for each in report.outputs)
    assert tiny.files_of(folder) == tiny.files_of(convert(source, targets, **flags)[0])


@pytest.mark.skipif(not find_spec("quantkit_bnb"), reason="needs the plugin: pip install -e plugins/bnb")
def test_a_bitsandbytes_source(cluster, tmp_path, convert):
    require("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    plain = gguf_models.generate("llama", tmp_path / "plain")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=config, device_map="cpu")
    model.save_pretrained(source := tmp_path / "nf4")
    folder, report = convert(source, "bf16", ray=cluster.address, device="cpu")
    assert report.source_format == "bitsandbytes:nf4" and report.cluster
    assert tiny.files_of(folder) == tiny.files_of(convert(source, "bf16", device="cpu")[0])


def test_iq_types_from_an_importance_matrix_and_a_recipe(cluster, tmp_path, convert):
    source = gguf_models.generate("mistral", tmp_path / "in", hidden_size=256, intermediate_size=256)
    (text := tmp_path / "text.txt").write_text(language.HELD_OUT_TEXT[:2000])
    quantkit.imatrix(source, imatrix := tmp_path / "imatrix.gguf", text=text, context=128)
    flags = {"imatrix": imatrix, "device": "cpu"}
    expected, local = convert(source, "gguf:iq2_xxs", **flags, save_recipe=tmp_path / "recipe.json")
    folder, report = convert(source, "gguf", recipe=tmp_path / "recipe.json", ray=cluster.address, **flags)
    assert report.cluster and report.types == local.types and "iq2_xxs" in str(report.types).lower()
    [ours], [theirs] = folder.iterdir(), expected.iterdir()
    assert stored_bytes(ours) == stored_bytes(theirs)


def stored_bytes(file):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize(("flag", "value"), [("calibrate", "auto"), ("size", "4bpw")])
def test_what_runs_the_model_layer_by_layer_is_refused(llama, convert, flag, value):
    with pytest.raises(quantkit.UsageError, match=f"^--{flag} .* stays on one machine. Leave out --ray"):
        convert(llama, "gguf:q4_k_m" if flag == "calibrate" else "gguf", ray="auto", **{flag: value})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "this machine has no Ray token.*ray get-auth-token"),
        ({"RAY_AUTH_TOKEN": "mistyped"}, "does not accept the token in RAY_AUTH_TOKEN.*ray get-auth-token"),
        ({"RAY_AUTH_MODE": "disabled"}, "it needs a token, and RAY_AUTH_MODE is disabled here"),
        ({"RAY_AUTH_TOKEN_PATH": "absent"}, "RAY_AUTH_TOKEN_PATH names absent, which is missing"),
        ({"RAY_AUTH_TOKEN": RAY_TOKEN}, None),
    ],
    ids=["missing", "wrong", "disabled", "no-file", "right"],
)
def test_a_cluster_that_asks_for_a_token(cluster, llama, tmp_path, settings, words):
    """Ray reads its token once in each process."""
    command = [sys.executable, "-m", "quantkit", "convert", llama, "dst", "--to", "bf16", "--ray", cluster.address]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"} | settings
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == (1 if words else 0), result.stderr
    assert (tmp_path / "dst").exists() != bool(words)
    assert re.search(words or "", " ".join(result.stderr.split()))
    assert not re.search(f"Traceback|mistyped|{RAY_TOKEN}", result.stderr)


@pytest.mark.gpu
def test_workers_on_two_nodes_that_share_a_gpu(tmp_path, convert):
    source = gguf_models.generate("llama", tmp_path / "in", hidden_size=256)
    with local_cluster(2, num_gpus=1) as cluster:
        for to in ("ct-fp8:tensor", "gguf:q4_k_m"):
            folder, report = convert(source, to, ray=cluster.address, **SMALL_FILES)
            assert (report.device, report.kernels) == ("cuda", "triton")
            assert tiny.files_of(folder) == tiny.files_of(convert(source, to, device="cuda", **SMALL_FILES)[0])
