"""Streamed bytes are verified against the hub's hashes before an output is put in place."""

import hashlib
import random
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantkit
from quantkit.io.remote.errors import CorruptDownload
from quantkit.io.remote.receipts import HashPass, Receipts
from tests.executor.output.test_resume import stop
from tests.io.hub.test_stream import SECOND, without_provenance
from tests.support import gguf_models, tiny
from tests.support.hub_server import REPO

FIRST = "model-00001-of-00002.safetensors"
CONTENT = random.Random(0).randbytes(1000)
MISMATCH = f"of {REPO} do not match the file's hash"
SMALL = {"stream": True, "max_memory": "1MB"}


def make_pass(receipts, content=CONTENT, piece=100, midway=lambda: None):
    hash_pass = HashPass(receipts)
    for start in range(0, len(content), piece):
        receipts.record(start, data := bytearray(content[start : start + piece]))
        hash_pass.update(data)
        if start == 5 * piece:
            midway()


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.fixture
def receipts():
    return Receipts(REPO, "file", len(CONTENT), hashlib.sha256(CONTENT).hexdigest())


@pytest.mark.parametrize("span", [(0, 1), (0, 1000), (99, 101), (100, 200), (100, 150), (250, 720), (999, 1000)])
def test_any_range_is_verified_and_a_flip_at_either_end_is_found(receipts, span):
    data = CONTENT[slice(*span)]
    for index in (0, len(data) - 1):
        wrong = Receipts(REPO, "file", receipts.size, receipts.hash)
        wrong.record(span[0], flipped(data, index))
        with pytest.raises(CorruptDownload):
            make_pass(wrong)
    receipts.record(span[0], data)
    make_pass(receipts)
    assert receipts.all_verified


def test_a_range_behind_the_pass_waits_for_the_next(receipts):
    make_pass(receipts, midway=lambda: receipts.record(10, flipped(CONTENT[10:20], 3)))
    assert not receipts.all_verified
    with pytest.raises(CorruptDownload):
        make_pass(receipts)


def test_a_file_that_is_always_served_wrong_verifies_nothing(receipts):
    with pytest.raises(CorruptDownload):
        make_pass(receipts, flipped(CONTENT, 500))
    assert not any(each.verified for each in receipts.log)


def flip_request(hub, file, number):
    hub.fault = lambda name: "flipped" if name == file and hub.requests[name] == number else None


@pytest.mark.slow
@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_flipped_bit_in_one_response_leaves_no_output(hub, llama, tmp_path, lists_sizes):
    hub.publish(llama)
    hub.lists_sizes = lists_sizes
    quantkit.convert(REPO, tmp_path / "good", "bf16", **SMALL)
    fewest_requests = (llama / SECOND).stat().st_size >> 16  # each takes 64 KiB at most
    for number in range(1, fewest_requests + 1, 3 if lists_sizes else 11):
        hub.requests.clear()
        flip_request(hub, SECOND, number)
        with pytest.raises(quantkit.CheckpointError, match=f"{SECOND} {MISMATCH}|{SECOND} is not a valid"):
            quantkit.convert(REPO, tmp_path / "dst", "bf16", **SMALL)
        assert not (tmp_path / "dst").exists()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.model"])
def test_side_files_are_verified_too(hub, llama, tmp_path, convert, name):
    (shutil.copytree(llama, tmp_path / "remote") / "tokenizer.model").write_bytes(CONTENT)
    hub.publish(tmp_path / "remote")
    flip_request(hub, name, 1)
    with pytest.raises(quantkit.CheckpointError, match=f"{name} {MISMATCH}"):
        convert(REPO, "bf16", stream=True)


@pytest.mark.slow
def test_a_resumed_run_verifies_what_the_earlier_run_converted(hub, llama, tmp_path):
    """The second run has other pieces, and is served only the right bytes."""
    (folder := tmp_path / "one-file").mkdir()
    quantkit.convert(llama, folder, "bf16")
    hub.publish(folder)
    flip_request(hub, "model.safetensors", 4)
    with mock.patch.object(HashPass, "update"):  # as if the run were stopped before its hash pass had got far
        stop(REPO, tmp_path / "dst", "bf16", 0.5, stream=True)
    assert hub.faults["flipped"] == 1
    with pytest.raises(quantkit.CheckpointError, match=MISMATCH):
        quantkit.convert(REPO, tmp_path / "dst", "bf16", stream=True)
    report = quantkit.convert(REPO, tmp_path / "dst", "bf16", stream=True)
    assert report.resumed_bytes == 0
    tiny.assert_same(tiny.load(tmp_path / "dst"), tiny.load(llama))


@pytest.mark.slow
def test_work_from_a_server_without_hashes_is_not_taken_for_verified(hub, llama, tmp_path):
    hub.publish(llama)
    hub.gives_hashes = False
    stop(REPO, tmp_path / "dst", "bf16", 0.5, stream=True)
    hub.gives_hashes = True
    report = quantkit.convert(REPO, tmp_path / "dst", "bf16", stream=True)
    assert report.resumed_bytes == 0
    assert any("the server's hashes changed" in each for each in report.warnings)


@pytest.mark.slow
def test_a_resumed_run_fetches_only_the_header_of_a_verified_file(hub, llama, tmp_path):
    hub.publish(llama)
    stop(REPO, tmp_path / "dst", "bf16", 0.95, stream=True)
    hub.sent.clear()
    assert quantkit.convert(REPO, tmp_path / "dst", "bf16", **SMALL).resumed_bytes
    assert hub.sent[FIRST] < 10_000


@pytest.mark.slow
def test_bytes_that_no_task_needs_are_fetched_once_for_the_hash(hub, tmp_path, convert):
    [file] = gguf_models.generate("llama", tmp_path / "in").glob("*.safetensors")
    unused = "model.layers.0.self_attn.rotary_emb.inv_freq"
    save_file(load_file(file) | {unused: torch.ones(100_000)}, file)
    hub.publish(file.parent)
    _, report = convert(REPO, "gguf:f16", stream=True)  # in a small cache, timing decides what is evicted
    assert unused in {each.name for each in report.dropped}
    assert 0 <= hub.sent[file.name] - file.stat().st_size < 10_000


@pytest.mark.slow
def test_a_server_without_hashes_gives_a_warning(hub, llama, convert):
    hub.publish(llama)
    expected, verified = convert(REPO, "bf16", stream=True)
    hub.gives_hashes = False
    folder, report = convert(REPO, "bf16", stream=True)
    assert without_provenance(folder) == without_provenance(expected)
    [warning] = set(report.warnings) - set(verified.warnings)
    assert f"no hash for {FIRST} and 1 more" in warning


@pytest.mark.slow
def test_each_output_of_a_release_is_verified_on_its_own(hub, llama, tmp_path):
    hub.publish(llama)
    finished = lambda: list((tmp_path / "dst").glob("*/config.json"))  # noqa: E731
    hub.fault = lambda name: "flipped" if name == SECOND and finished() else None
    with pytest.raises(quantkit.CheckpointError, match=MISMATCH):
        quantkit.convert(REPO, tmp_path / "dst", ["fp32", "bf16"], **SMALL)
    [config] = finished()
    assert "fp32" in config.parent.name.lower()
