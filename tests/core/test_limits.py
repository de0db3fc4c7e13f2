"""Input over a limit is refused, naming the limit, before memory is allocated. The large files here are sparse."""

import json
import os
import re
import shutil
import struct
import tracemalloc

import pytest

import quantkit
from quantkit.core import limits
from quantkit.formats.gguf.imatrix import read_imatrix
from quantkit.io.containers.gguf import read_header
from tests import ROOT
from tests.commands.convert.test_refusals import INDEX, SHARD, entry, with_header
from tests.support import tiny
from tests.support.gguf_models import rewritten

HUGE = 1 << 34


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def sparse(path, start, size=HUGE):
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def assert_over(limit, action, *arguments, **keywords):
    tracemalloc.start()
    try:
        with pytest.raises(quantkit.CheckpointError, match=f"{limit.unit}; the limit is {limit.max:,}") as caught:
            action(*arguments, **keywords)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert caught.value.findings[0].code == "over-limit"


def string(text):
    return struct.pack("<Q", len(text)) + text


def gguf_start(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def test_the_docs_state_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text("utf-8")
    found = re.findall(r"(\d[\d,]*) ([^;.]+)", page.partition("## Sizes")[2])
    stated = {(int(most.replace(",", "")), unit) for most, unit in found}
    assert stated == {tuple(each) for each in vars(limits).values() if isinstance(each, limits.Limit)}


@pytest.mark.parametrize("name", ["config.json", INDEX, "tokenizer.json", "generation_config.json"])
def test_a_json_file(copy, name):
    sparse(copy / name, b"{")
    assert_over(limits.TEXT_BYTES, quantkit.inspect, copy)
    for depth in (limits.JSON_DEPTH.max, 100_000):
        (copy / name).write_text('{"a":' + "[" * depth + "0" + "]" * depth + "}")
        assert_over(limits.JSON_DEPTH, quantkit.inspect, copy)


def test_a_config_that_nests_up_to_the_limit_converts(tmp_path, convert):
    nested = 0
    for _ in range(limits.JSON_DEPTH.max - 1):
        nested = {"a_config": nested}
    folder, _ = convert(tiny.save(tmp_path / "in", tiny.llama(), a_config=nested), "bf16")
    assert quantkit.inspect(folder).format == "bf16"


@pytest.mark.parametrize(
    ("limit", "header"),
    [
        (limits.NAME_BYTES, {"a" * 1025: entry(0, 8, shape=(2,))}),
        (limits.NAME_BYTES, {"é" * 513: entry(0, 4), "b" * 600: entry(4, 8)}),
        (limits.AXES, {"a": entry(0, 8, shape=(2, *[1] * 8))}),
        (limits.AXES, {"a": entry(0, 8, shape=[1 << 60] * 10_000)}),
        (limits.ELEMENTS, {"a": entry(0, 8, shape=(10**4000, 10**4000))}),
        (limits.ELEMENTS, {"a": entry(0, 4 << 41, shape=(1 << 41,))}),
        (limits.EMPTY_AXIS, {"experts.down_proj": entry(0, 0, shape=(1 << 30, 0, 1))}),
        (limits.JSON_DEPTH, {"__metadata__": json.loads("[" * 99 + "]" * 99)}),
    ],
)
def test_a_safetensors_header(tmp_path, limit, header):
    (tmp_path / "model.safetensors").write_bytes(with_header(header))
    assert_over(limit, quantkit.inspect, tmp_path)


def test_a_safetensors_header_as_large_as_it_claims(copy):
    sparse(copy / SHARD, struct.pack("<Q", HUGE - 8))
    assert_over(limits.SAFETENSORS_HEADER_BYTES, quantkit.inspect, copy)


def test_a_stack_of_countless_experts(tmp_path):
    start = with_header({"mlp.experts.down_proj": entry(0, 1 << 30, shape=(1 << 28, 1, 1))}, b"")
    assert_over(limits.TENSORS, quantkit.inspect, sparse(tmp_path / "a.safetensors", start, len(start) + (1 << 30)))


@pytest.mark.parametrize("factor", [1e300, 10**400, float("nan")], ids=["large", "long", "nan"])
def test_rope_factors_that_float32_does_not_hold(tmp_path, factor):
    rope = {"rope_type": "longrope", "long_factor": [factor] * 32, "short_factor": [1] * 32}
    with pytest.raises(quantkit.CheckpointError, match="long_factor, where a list of 32 numbers"):
        quantkit.convert(tiny.save(tmp_path / "in", tiny.llama(), rope_scaling=rope), tmp_path / "a.gguf", "gguf")


def test_a_count_in_a_file_name(tmp_path):
    (tmp_path / "model-00001-of-99999999999.safetensors").touch()
    assert_over(limits.SHARDS, quantkit.inspect, tmp_path)


@pytest.mark.slow
def test_an_index_of_too_many_files(copy):
    (copy / INDEX).write_text(json.dumps({"weight_map": {str(n): str(n) for n in range(limits.SHARDS.max + 1)}}))
    assert_over(limits.SHARDS, quantkit.inspect, copy)


@pytest.mark.parametrize(
    ("limit", "start"),
    [
        (limits.TENSORS, gguf_start(1 << 28, 0)),
        (limits.GGUF_KEYS, gguf_start(0, 1 << 28)),
        (limits.NAME_BYTES, gguf_start(0, 1) + struct.pack("<Q", 1 << 28)),
        (limits.TEXT_BYTES, gguf_start(0, 1) + string(b"a") + struct.pack("<IQ", 8, 1 << 33)),
        (limits.TEXT_BYTES, gguf_start(0, 1) + string(b"a") + struct.pack("<IIQQ", 9, 8, 2, 1 << 28)),
        (limits.GGUF_ITEMS, gguf_start(0, 1) + string(b"a") + struct.pack("<IIQ", 9, 0, 1 << 28)),
        (limits.GGUF_ITEMS, gguf_start(0, 1) + string(b"a") + struct.pack("<IIQ", 9, 8, 1 << 25)),
        (limits.GGUF_AXES, gguf_start(1, 0) + string(b"a") + struct.pack("<I", 1 << 28)),
        (limits.EMPTY_AXIS, gguf_start(1, 0) + string(b"a") + struct.pack("<IQQ", 2, 0, 1 << 30)),
        (limits.SHARDS, gguf_start(0, 1) + string(b"split.count") + struct.pack("<IQ", 10, 1 << 40)),
    ],
)
def test_a_gguf_header(tmp_path, limit, start):
    assert_over(limit, quantkit.inspect, sparse(tmp_path / "a.gguf", start))


@pytest.mark.slow
def test_a_gguf_header_whose_parts_are_each_within_their_limits(llama, tmp_path, monkeypatch):
    quantkit.convert(llama, tmp_path / "a.gguf", "gguf:bf16")
    monkeypatch.setattr(limits, "GGUF_HEADER_BYTES", limit := limits.GGUF_HEADER_BYTES._replace(max=1000))
    assert_over(limit, read_header, tmp_path / "a.gguf")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "changes"),
    [
        (limits.GGUF_LAYERS, {"llama.block_count": 1 << 30}),
        (limits.GGUF_EXPERTS, {"llama.expert_count": 1 << 30, "llama.expert_used_count": 1}),
        (limits.GGUF_ROTARY, {"llama.rope.dimension_count": 1 << 30}),
    ],
)
def test_a_gguf_key_that_drives_a_loop(llama, tmp_path, limit, changes):
    quantkit.convert(llama, tmp_path / "a.gguf", "gguf:bf16")
    assert_over(limit, quantkit.inspect, rewritten(tmp_path / "a.gguf", tmp_path / "b.gguf", **changes))


def test_a_legacy_imatrix(tmp_path):
    first = struct.pack("<I", 1) + b"a" + struct.pack("<IIf", 1, 1, 1.0)
    assert_over(limits.TENSORS, read_imatrix, sparse(tmp_path / "a.dat", struct.pack("<I", 1 << 30) + first))
    start = struct.pack("<I", 2) + first + struct.pack("<I", 1 << 30)
    assert_over(limits.NAME_BYTES, read_imatrix, sparse(tmp_path / "a.dat", start))


@pytest.mark.parametrize(
    ("name", "most", "to"),
    [
        ("SHARDS", 5, "bf16"),
        ("SHARDS", 5, "gguf"),
        ("TENSORS", 21, "fp8-block"),
        ("NAME_BYTES", 46, "fp8-block"),
        ("GGUF_KEYS", 5, "gguf"),
        ("GGUF_HEADER_BYTES", 500, "gguf"),
        ("GGUF_TOKENS", 100, "gguf"),
    ],
)
def test_what_could_not_be_read_is_not_written(llama, tmp_path, monkeypatch, name, most, to):
    monkeypatch.setattr(limits, name, limit := getattr(limits, name)._replace(max=most))
    assert quantkit.inspect(llama).format == "bf16"
    assert_over(limit, quantkit.convert, llama, tmp_path / "out", to, max_shard_size=1, dry_run=True)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(os.devnull)])
@pytest.mark.parametrize("name", [SHARD, "config.json"])
def test_what_is_not_a_regular_file_is_not_opened(copy, make, name):
    (copy / name).unlink()
    make(copy / name)
    with pytest.raises(quantkit.CheckpointError, match=f"{name} is not a regular file"):
        quantkit.inspect(copy)


@pytest.mark.parametrize("name", [INDEX, "tokenizer.json", "tokenizer.model", "a.gguf", "imatrix.dat"])
def test_a_pipe_does_not_block(copy, tmp_path, name):
    (copy / name).unlink(missing_ok=True)
    os.mkfifo(copy / name)
    source, imatrix = copy / name if name == "a.gguf" else copy, copy / name if name == "imatrix.dat" else None
    with pytest.raises(quantkit.CheckpointError, match=f"{name} is not a regular file"):
        quantkit.convert(source, tmp_path / "out.gguf", "gguf", imatrix=imatrix, dry_run=True)
