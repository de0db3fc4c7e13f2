"""`convert --stream`, against a loopback server."""

import os
import random
import shutil
import threading

import huggingface_hub
import pytest

import quantkit
from quantkit.executor import prefetch
from quantkit.io import remote
from tests.executor.output.test_resume import stop
from tests.io.test_torch_files import save_shards
from tests.support import gguf_models, tiny
from tests.support.faults import STAGE
from tests.support.hub_server import BREAKS, REPO

pytestmark = pytest.mark.slow

SECOND = "model-00002-of-00002.safetensors"


def without_provenance(folder):
    return {name: data for name, data in tiny.files_of(folder).items() if name != "quantkit.json"}


@pytest.fixture(scope="module")
def sharded(llama8, tmp_path_factory):
    """Eight shards or more, and a side file that no check reads."""
    folder = tmp_path_factory.mktemp("stream") / "sharded"
    quantkit.convert(llama8, folder, "bf16", max_shard_size="300kB")
    (folder / "LICENSE.pdf").write_bytes(random.Random(0).randbytes(100_000))
    return folder


def test_a_flaky_server_gives_the_same_bytes_and_no_shard_is_stored(hub, sharded, tmp_path, convert):
    expected, whole = convert(sharded, "fp8-block")
    hub.publish(sharded)
    hub.be_flaky()
    stored = []

    def measure(*_):
        files = [file for name in ("tmp", "cache") for file in (tmp_path / name).rglob("*") if file.is_file()]
        stored.append(sum(file.stat().st_size for file in files if file.suffix not in (".json", ".pdf")))

    folder, report = convert(REPO, "fp8-block", stream=True, max_memory="4MB", progress=measure)
    assert without_provenance(folder) == without_provenance(expected)
    assert (report.bytes_in, report.relative_error) == (whole.bytes_in, pytest.approx(whole.relative_error))
    assert hub.faults.keys() >= {*BREAKS}
    assert set(stored) == {0}
    assert hub.sent.total() < 1.02 * report.bytes_in
    assert not os.listdir(tmp_path / "tmp")


@pytest.mark.parametrize("to", ["bf16", "fp8-block", "fp8-block:ue8m0", "ct-fp8:tensor"])
def test_scales_in_other_shards_and_groups_across_files_in_bounded_memory(hub, llama8, convert, monkeypatch, to):
    hub.publish(llama8)
    held, hold = [], prefetch.Prefetcher._hold

    def watch(self, pieces):
        hold(self, pieces)
        held.append(sum(stop - start for file in remote._files.values() for start, stop in file.cached.copy()))

    monkeypatch.setattr(prefetch.Prefetcher, "_hold", watch)
    folder, report = convert(REPO, to, stream=True, max_memory="1MB", max_shard_size="200kB")
    assert without_provenance(folder) == without_provenance(convert(llama8, to, max_shard_size="200kB")[0])
    assert max(held) < 500_000 + 10_000 < report.bytes_in / 2  # half the budget, and the headers


def test_any_budget_gives_the_same_bytes(hub, llama8, convert):
    hub.publish(llama8)
    expected = without_provenance(convert(llama8, "ct-fp8:tensor")[0])
    for budget in ("10kB", "300kB", "2GB"):
        assert without_provenance(convert(REPO, "ct-fp8:tensor", stream=True, max_memory=budget)[0]) == expected


@pytest.mark.parametrize("model", ["deepseek3", "gpt2"])
def test_gguf_both_ways_with_stacked_and_transposed_weights(hub, tmp_path, convert, model):
    hub.publish(gguf_models.generate(model, tmp_path / "in"))
    flags = {"max_shard_size": "200kB", "max_memory": "1MB"}
    streamed, _ = convert(REPO, "gguf:q8_0", stream=True, **flags)
    assert tiny.files_of(streamed) == tiny.files_of(convert(REPO, "gguf:q8_0", **flags)[0])
    hub.publish(streamed)
    for to in ("bf16", "gguf:q8_0"):
        assert tiny.files_of(convert(REPO, to, stream=True, **flags)[0]) == tiny.files_of(convert(REPO, to, **flags)[0])


def test_bin_files(hub, tmp_path, convert):
    hub.publish(save_shards(tmp_path / "remote", tiny.llama()))
    tiny.assert_same(tiny.load(convert(REPO, "bf16", stream=True)[0]), tiny.llama())


def test_an_outage_keeps_the_work_and_the_rest_is_fetched_later(hub, sharded, tmp_path, convert):
    hub.publish(sharded)
    size = sum(map(len, tiny.files_of(sharded).values()))
    hub.fault = lambda name: "busy" if hub.sent.total() > 0.7 * size else None
    with pytest.raises(quantkit.CheckpointError, match=r"did not serve model-.*503.*The same command continues"):
        quantkit.convert(REPO, tmp_path / "dst", "int8:w8a16", stream=True, max_memory="1MB")
    assert os.listdir(tmp_path / "dst") == [STAGE]
    hub.fault = lambda name: None
    hub.sent.clear()
    report = quantkit.convert(REPO, tmp_path / "dst", "int8:w8a16", stream=True, max_memory="1MB")
    assert report.resumed_bytes and hub.sent.total() < 0.7 * size
    assert without_provenance(tmp_path / "dst") == without_provenance(convert(sharded, "int8:w8a16")[0])


def test_an_interrupt_does_not_wait_for_a_stalled_request(hub, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 120)
    hub.publish(llama)
    over, outwaited = threading.Event(), []
    hub.on_request = lambda name: name == SECOND and hub.requests[name] > 1 and outwaited.append(not over.wait(60))
    stop(REPO, tmp_path / "dst", "int8:w8a16", 0.3, stream=True, max_memory="100MB")
    over.set()
    assert not any(outwaited)


@pytest.mark.parametrize("fault", ["no-range", "shifted", "long"])
def test_a_wrong_range_of_weights_publishes_nothing(hub, llama, tmp_path, fault):
    hub.publish(llama)
    hub.fault = lambda name: fault if name == SECOND and hub.requests[name] > 4 else None
    with pytest.raises(quantkit.CheckpointError, match=f"For {SECOND} of {REPO}, the server sent"):
        quantkit.convert(REPO, tmp_path / "dst", "int8:w8a16", stream=True, max_memory="1MB")
    assert set(os.listdir(tmp_path / "dst") if (tmp_path / "dst").exists() else ()) <= {STAGE}


def test_a_proxys_page_is_not_taken_for_the_start_of_a_file(hub, sharded, convert):
    hub.publish(sharded)
    hub.fault = lambda name: "page" if name == "LICENSE.pdf" and hub.requests[name] == 1 else None
    with pytest.raises(quantkit.CheckpointError, match=r"LICENSE\.pdf.* 24 bytes for a file of 100,000"):
        convert(REPO, "int8:w8a16", stream=True)


def test_a_branch_that_moves_is_never_mixed_in(hub, llama, tmp_path, convert):
    other = tiny.save(tmp_path / "other", {name: -tensor for name, tensor in tiny.llama().items()})
    old = hub.publish(llama)
    hub.on_request = lambda name: name == SECOND and hub.branches["main"] == old and hub.publish(other)
    assert without_provenance(convert(REPO, "int8:w8a16", stream=True)[0]) == without_provenance(
        convert(llama, "int8:w8a16")[0]
    )

    for dst in ("moved", "pinned"):
        stop(f"{REPO}@{old}", tmp_path / dst, "int8:w8a16", stream=True)
    for source, stream in ((REPO, True), (f"{REPO}@{old}", False)):
        with pytest.raises(quantkit.OutputError, match=f"To continue it, convert {REPO}@{old} with --stream"):
            quantkit.convert(source, tmp_path / "pinned", "int8:w8a16", stream=stream)
    shutil.rmtree(tmp_path / "moved" / STAGE)
    quantkit.convert(REPO, tmp_path / "moved", "int8:w8a16", stream=True)
    assert without_provenance(tmp_path / "moved") == without_provenance(convert(other, "int8:w8a16")[0])
    assert quantkit.convert(REPO, tmp_path / "pinned", "int8:w8a16", stream=True, revision=old).resumed_bytes


def test_nan_is_refused_as_in_a_local_source(hub, tmp_path, convert):
    tensors = tiny.llama()
    tensors[f"{tiny.DOWN}.weight"][5, 5] = float("nan")
    hub.publish(tiny.save(tmp_path / "in", tensors))
    for to in ("bf16", "ct-fp8:tensor"):
        with pytest.raises(quantkit.CheckpointError, match=f"{tiny.DOWN}.weight holds NaN"):
            convert(REPO, to, stream=True, max_memory="300kB")


def test_what_streaming_cannot_do_is_refused_at_once(hub, llama, tmp_path, convert):
    shutil.copy(llama / "config.json", tmp_path / "text.txt")
    for source, flags, words in [
        (llama, {}, "--stream is for a hub id"),
        (REPO, {"check": True}, "--check runs the source model"),
        (REPO, {"calibrate": tmp_path / "text.txt"}, "--calibrate runs the source model"),
    ]:
        with pytest.raises(quantkit.UsageError, match=words):
            convert(source, "int8:w8a16", stream=True, **flags)
    assert not hub.requests
