"""Validation of GGUF files. Where possible, each finding is confirmed by running llama.cpp."""

import shutil

import gguf
import numpy as np
import pytest

import quantkit
from quantkit.io.containers.gguf import Value, lay_out_file, read_header
from tests.support import gguf_models, llama_cpp
from tests.support.gguf_models import rewritten, tensors_of
from tests.support.validating import edit_json, findings, found, only

pytestmark = pytest.mark.slow

PREFIX = "tokenizer.ggml."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return gguf_models.generate("llama", tmp_path_factory.mktemp("gguf") / "in")


@pytest.fixture(scope="module")
def file(folder):
    quantkit.convert(folder, folder.parent / "model.gguf", "gguf:q8_0")
    return folder.parent / "model.gguf"


def with_keys(file, out, changes):
    """Copy the file without `quantkit.*` keys, and with changes that the `gguf` package would refuse to write."""
    metadata, tensors = read_header(file)
    metadata = {key: value for key, value in (metadata | changes).items() if value and not key.startswith("quantkit.")}
    out.write_bytes(
        lay_out_file("", metadata, tensors)[0] + file.read_bytes()[min(t.offset for t in tensors.values()) :]
    )
    return out


def assert_llama_cpp_fails(file):
    with pytest.raises(AssertionError):
        llama_cpp.complete(file, "a", 1)


def assert_repairs(source, out):
    quantkit.convert(source, out, "gguf:q8_0")
    assert found(out) == {}
    matrices = [{name: t.data.tobytes() for name, t in tensors_of(x).items() if t.data.ndim > 1} for x in (source, out)]
    assert matrices[0] == matrices[1]


@pytest.mark.parametrize("name", gguf_models.MODELS)
def test_every_architecture_passes(tmp_path, name):
    quantkit.convert(gguf_models.generate(name, tmp_path / "in"), tmp_path / "out.gguf", "gguf:q4_0")
    assert findings(tmp_path / "out.gguf", engine="llama.cpp", deep=True) == []
    assert found(rewritten(tmp_path / "out.gguf", tmp_path / "foreign.gguf")).keys() <= {"reader-warning"}


def test_every_mix_passes_whole_or_split(tmp_path):
    source = gguf_models.generate("llama", tmp_path / "in", hidden_size=256)
    [mixes] = [each.variants for each in quantkit.formats() if each.name == "gguf"]
    for index, mix in enumerate(each for each in mixes if ":tq" not in each):  # which need ternary weights
        shards = "400kB" if index % 2 else None
        quantkit.convert(source, tmp_path / str(index), mix, max_shard_size=shards, calibrate="none")
        assert findings(tmp_path / str(index), engine="llama.cpp", deep=True) == []


def test_gguf_is_for_llama_cpp(file):
    assert only(file, engine="vllm").code == "wrong-engine"


@pytest.mark.parametrize(
    ("key", "change", "code"),
    [
        ("llama.block_count", lambda old: old._replace(kind="i32"), "key-type"),
        ("llama.rope.freq_base", lambda old: old._replace(kind="f64"), "key-type"),
        (PREFIX + "eos_token_id", lambda old: old._replace(kind="i32"), "key-type"),
        (PREFIX + "tokens", lambda old: old._replace(data=[*old.data[:-1], old.data[50]]), "tokenizer-invalid"),
        ("general.name", lambda old: Value("string", "my-phi3"), "tokenizer-invalid"),
    ],
)
def test_keys_on_which_llama_cpp_fails(file, tmp_path, key, change, code):
    source = with_keys(file, tmp_path / "in.gguf", {key: change(read_header(file).metadata[key])})
    errors = [each for each in findings(source) if each.severity == "error"]
    assert [(each.code, each.subject) for each in errors] == [(code, key)]
    if errors[0].repairable:
        assert_repairs(source, tmp_path / "out.gguf")
    assert_llama_cpp_fails(source)


def test_fewer_tokens_than_rows(file, tmp_path):
    metadata = read_header(file).metadata
    cut = {
        key: metadata[key]._replace(data=metadata[key].data[:-1]) for key in (PREFIX + "tokens", PREFIX + "token_type")
    }
    source = with_keys(file, tmp_path / "in.gguf", cut)
    assert only(source).code == "wrong-shape"
    assert_llama_cpp_fails(source)


def test_a_norm_that_is_not_f32(file, tmp_path):
    name = "output_norm.weight"
    half = {name: tensors_of(file)[name].data.astype(np.float16)}
    source = rewritten(file, tmp_path / "in.gguf", lambda key: key != name and "quantkit" not in key, half)
    assert (only(source).code, only(source).subject) == ("wrong-dtype", name)
    assert_repairs(source, tmp_path / "out.gguf")
    assert_llama_cpp_fails(source)


def test_tensors_out_of_order(file, tmp_path):
    data = bytearray(file.read_bytes())
    first, second = (tensors_of(file)[f"blk.0.attn_{x}.weight"].field for x in "kv")
    ends = [field.offset + sum(part.nbytes for part in field.parts) for field in (first, second)]
    one, other = (slice(end - 8, end) for end in ends)
    data[one], data[other] = data[other], data[one]
    (source := tmp_path / "in.gguf").write_bytes(data)
    assert only(source).code == "tensor-order"
    quantkit.convert(source, tmp_path / "out.gguf", "gguf:q8_0")
    assert found(tmp_path / "out.gguf") == {}
    assert_llama_cpp_fails(source)


def test_a_missing_pre_tokenizer_is_a_warning(file, tmp_path):
    source = with_keys(file, tmp_path / "in.gguf", {PREFIX + "pre": None})
    assert quantkit.validate(source).ok
    assert PREFIX + "pre" in found(source)["tokenizer-invalid"]


def test_an_unknown_pre_tokenizer(file, tmp_path):
    source = with_keys(file, tmp_path / "in.gguf", {PREFIX + "pre": Value("string", "novel")})
    assert quantkit.validate(source).ok
    assert found(source)["unknown-split-rule"] == [PREFIX + "pre"]
    assert_llama_cpp_fails(source)


def test_a_file_that_names_no_kind_of_tokenizer(file, tmp_path):
    keys = [key for key in read_header(file).metadata if key.startswith("tokenizer.")]
    source = with_keys(file, tmp_path / "in.gguf", dict.fromkeys(keys))
    errors = [(each.code, each.subject) for each in findings(source) if each.severity == "error"]
    assert errors == [("tokenizer-invalid", PREFIX + "model")]
    quantkit.convert(source, tmp_path / "out.gguf", "gguf:q8_0")
    assert quantkit.validate(tmp_path / "out.gguf").ok
    [error, *_] = findings(with_keys(file, tmp_path / "tokens.gguf", {PREFIX + "model": None}))
    assert (error.subject, error.severity, error.repairable) == (PREFIX + "model", "error", False)
    assert_llama_cpp_fails(source)


@pytest.mark.parametrize("marker", ["<|end_of_turn|>", "<|eot_id|>"])
def test_an_end_of_turn_token_that_no_key_names(file, tmp_path, marker):
    tokens = read_header(file).metadata[PREFIX + "tokens"]
    changes = {
        PREFIX + "tokens": tokens._replace(data=[*tokens.data[:-1], marker]),
        "tokenizer.chat_template": Value("string", "{{ messages[0].content }}" + marker),
        **dict.fromkeys((PREFIX + "eot_token_id", PREFIX + "eom_token_id")),
    }
    source = with_keys(file, tmp_path / "in.gguf", changes)
    assert (only(source).code, only(source).subject, only(source).severity) == ("stop-token-missing", marker, "warning")
    assert_repairs(source, tmp_path / "out.gguf")
    assert gguf.GGUFReader(tmp_path / "out.gguf").fields[PREFIX + "eot_token_id"].contents() == 319


def test_more_stop_tokens_than_keys(folder, tmp_path):
    edit_json(shutil.copytree(folder, tmp_path / "in") / "generation_config.json", eos_token_id=[40, 41, 42, 43])
    quantkit.convert(tmp_path / "in", tmp_path / "out.gguf", "gguf:q8_0")
    assert set(found(tmp_path / "out.gguf")) == {"stop-token-missing"}


def test_deep_finds_a_block_that_is_not_finite(file, tmp_path):
    source = shutil.copy(file, tmp_path / "in.gguf")
    [tensor] = [each for each in gguf.GGUFReader(source, "r+").tensors if each.name == "blk.1.attn_q.weight"]
    tensor.data[3, :2] = 0xFF
    assert (found(source), found(source, deep=True)) == ({}, {"not-finite": ["model.layers.1.self_attn.q_proj.weight"]})
