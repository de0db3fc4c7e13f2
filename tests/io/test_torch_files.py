"""pytorch_model.bin, against torch.load and against the same model in safetensors."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
import transformers as hf

import quantkit
from quantkit.core import limits
from quantkit.core.dtypes import DTYPES, torch_dtype
from quantkit.io.containers.torch_files import read_header
from tests.core.test_limits import assert_over, sparse
from tests.support import gguf_models, tiny

BIN = "pytorch_model.bin"
FORMS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}}
forms = pytest.mark.parametrize("form", FORMS)


def save(folder, state, form="zip", config=tiny.CONFIG, **settings):
    folder.mkdir(exist_ok=True)
    torch.save(state, folder / BIN, **FORMS[form], **settings)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_shards(folder, state):
    folder.mkdir(exist_ok=True)
    weight_map = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for file, form in zip(sorted(set(weight_map.values())), FORMS.values(), strict=True):
        torch.save({name: state[name] for name in state if weight_map[name] == file}, folder / file, **form)
    (folder / f"{BIN}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG))
    return folder


def values_of(file):
    """Read the tensors at the offsets that the header gives."""
    data, found = file.read_bytes(), {}
    for name, stored in read_header(file).tensors.items():
        size = DTYPES[stored.dtype].itemsize
        rest = bytearray(data[stored.offset :] + bytes(size - (len(data) - stored.offset) % size))
        found[name] = torch.frombuffer(rest, dtype=torch_dtype(stored.dtype)).as_strided(stored.shape, stored.steps)
    return {name: tensor.contiguous() for name, tensor in found.items()}


def written(folder):
    return {name: data for name, data in tiny.files_of(folder).items() if name != "quantkit.json"}


def refusal_of(source):
    with pytest.raises(quantkit.CheckpointError) as caught:
        quantkit.inspect(source)
    return f"{caught.value.findings[0].code}: {caught.value}"


def repacked(file, compression=zipfile.ZIP_STORED, **changes):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, changes.get(name.partition("/")[2], data))
    return file


def variety():
    base, marked = tiny.randn(12, 10), tiny.randn(3)
    marked.note = "an attribute"
    parameter = torch.nn.Parameter(tiny.randn(2, 3))
    parameter.note = "another"
    return torch.nn.BatchNorm1d(3).state_dict() | {
        "whole": base,
        "again": base,
        "rows": base[3:7],
        "row": base[5],
        "element": base[5, 5],
        "columns": base[:, 2:5],
        "transposed": base[1:].T,
        "every_other": base[::2, ::3],
        "expanded": base[0].expand(4, 10),
        "stack": base.view(3, 4, 10)[1:],
        "empty": base[:0],
        "position_ids": torch.arange(7).expand(1, -1),
        "parameter": torch.nn.Parameter(tiny.randn(2, 2)),
        "marked": marked,
        "marked_parameter": parameter,
    }


@pytest.mark.parametrize("protocol", [2, 4])
@forms
def test_views_and_parameters_are_where_torch_finds_them(tmp_path, form, protocol):
    expected = torch.load(save(tmp_path, variety(), form) / BIN, weights_only=True)  # which reads only protocol 2
    file = save(tmp_path, variety(), form, pickle_protocol=protocol) / BIN
    tiny.assert_same(values_of(file), {name: tensor.detach().contiguous() for name, tensor in expected.items()})


@forms
def test_every_dtype(tmp_path, form):
    data = torch.arange(64, dtype=torch.uint8) % 2
    state = {name: data.clone().view(torch_dtype(name))[2:] for name in DTYPES}
    tiny.assert_same(values_of(save(tmp_path, state, form) / BIN), state)


@pytest.mark.slow
@pytest.mark.parametrize("to", ["bf16", "fp32", "fp8-block", "ct-fp8:tensor", "int8"])
def test_the_output_is_that_of_safetensors(llama, tmp_path, convert, to):
    state = tiny.llama()
    for name in [name for name in state if "mlp" in name or "embed" in name]:
        state[name] = state[name].T.contiguous().T
    names = [f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkv"]
    state |= zip(names, torch.cat([state[name] for name in names]).split([256, 128, 128]), strict=True)
    state["model.layers.0._extra_state"] = io.BytesIO(b"as Transformer Engine writes it")
    state["model.layers.1._extra_state"] = {"history": torch.ones(2), "none": None}
    folder, report = convert(save_shards(tmp_path / "in", state), to, max_memory="1MB")
    assert written(folder) == written(convert(llama, to)[0])
    assert {each.name for each in report.dropped} == {f"model.layers.{n}._extra_state" for n in (0, 1)}


def test_fp8_with_scales_in_column_order(llama8, tmp_path, convert):
    state = {name: each.T.contiguous().T if "scale" in name else each for name, each in tiny.load(llama8).items()}
    source = save(tmp_path / "in", state, config=tiny.config_of(llama8))
    for to in ("bf16", "ct-fp8:block"):
        assert written(convert(source, to)[0]) == written(convert(llama8, to)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-llama3", "gpt2"])
@forms
def test_a_tied_head_is_left_out_as_transformers_does(tmp_path, convert, name, form):
    reference = gguf_models.generate(name, tmp_path / "a" / "model")
    source = shutil.copytree(reference, tmp_path / "b" / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    state = hf.AutoModelForCausalLM.from_pretrained(reference).state_dict()
    torch.save(state, source / BIN, **FORMS[form])
    assert "lm_head.weight" in state
    for to in ("bf16", "gguf:q8_0"):
        assert written(convert(source, to)[0]) == written(convert(reference, to)[0])


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({"tie_word_embeddings": False}, True), ({}, True), ({"transformers_version": "4.20.0"}, False)],
)
def test_a_shared_head_stays_unless_loaders_will_tie_it(tmp_path, convert, settings, kept):
    state = tiny.llama()
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    folder, _ = convert(save(tmp_path / "in", state, config=settings), "bf16")
    tiny.assert_same(tiny.load(folder), {name: state[name] for name in state if kept or name != "lm_head.weight"})


def test_the_runner_reads_transposed_weights_at_odd_offsets(tmp_path):
    reference = gguf_models.generate("llama", tmp_path / "a")
    source = shutil.copytree(reference, tmp_path / "b", ignore=shutil.ignore_patterns("*.safetensors"))
    state = {name: each.t().contiguous().t() for name, each in tiny.load(reference).items()}
    torch.save({"odd._extra_state": [torch.ones(1, dtype=torch.bool)]} | state, source / BIN, **FORMS["legacy"])
    report = quantkit.perplexity(source, baseline=reference, context=32, windows=1)
    assert report.perplexity == report.baseline_perplexity
    assert quantkit.diff(reference, source).relative_error == 0


def test_which_files_are_the_weights(llama, tmp_path, convert):
    source = save(tmp_path / "in", {name: 2 * tensor for name, tensor in tiny.llama().items()})
    torch.save(range(3), source / "training_args.bin")
    shutil.copy(llama / "model.safetensors.index.json", source)
    shutil.copy(llama / "model-00001-of-00002.safetensors", source / "value_head.safetensors")
    assert quantkit.diff(llama, source).relative_error == pytest.approx(1)
    assert "no-weights" in refusal_of(source / "training_args.bin")

    shutil.copytree(llama, source, dirs_exist_ok=True)
    folder, report = convert(source, "bf16")
    tiny.assert_same(tiny.load(folder), tiny.llama())
    assert {each.name for each in report.dropped} == {BIN, "training_args.bin", "value_head.safetensors"}
    assert quantkit.diff(llama, source / BIN).relative_error == pytest.approx(1)
    assert quantkit.inspect((source / BIN).rename(tmp_path / "any.bin")).format == "bf16"


def test_shards_without_their_index_or_each_other(tmp_path):
    source = save_shards(tmp_path / "in", tiny.llama())
    assert "one shard" in refusal_of(source / "pytorch_model-00001-of-00002.bin")
    (source / f"{BIN}.index.json").unlink()
    assert len(quantkit.inspect(source, tensors=True).tensors) == len(tiny.llama())
    (source / "pytorch_model-00002-of-00002.bin").unlink()
    assert refusal_of(source).startswith("missing-file: pytorch_model-00002-of-00002.bin is missing")


@pytest.mark.slow
def test_an_archive_past_4_gb_is_inspected_without_torch(tmp_path):
    last = torch.arange(6.0)
    with torch.serialization.skip_data():
        save(tmp_path, {"big.weight": torch.empty(1 << 16, (1 << 15) + 1, dtype=torch.bfloat16), "last": last})
    with open(tmp_path / BIN, "r+b") as file:
        assert file.seek(read_header(tmp_path / BIN).tensors["last"].offset) > 1 << 32
        file.write(last.numpy().tobytes())
    assert torch.equal(torch.load(tmp_path / BIN, weights_only=True, mmap=True)["last"], last)
    code = (
        f"import quantkit, sys; print(quantkit.inspect({str(tmp_path)!r}).parameters, "
        "sys.modules.keys() & {'torch', 'numpy'})"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed == f"{(1 << 31) + (1 << 16) + 6} set()\n"
    (tmp_path / BIN).unlink()


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 4])
@forms
def test_code_is_named_and_not_run(tmp_path, form, protocol):
    source = save(tmp_path, {"a": torch.ones(1), "b": [MakesAFolder(tmp_path / "ran")]}, form, pickle_protocol=protocol)
    assert refusal_of(source).startswith(f"unsafe-pickle: {source / BIN} names posix.mkdir")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("state", "code", "words"),
    [
        (torch.nn.Linear(1, 1), "unsafe-pickle", "torch.nn.modules.linear.Linear"),
        ({"a": torch.eye(2).to_sparse()}, "unsafe-pickle", "_rebuild_sparse_tensor"),
        ({"a": torch.ones(4)[::2]}, "unknown-format", "not contiguous"),
        ({"a": torch.ones(2, 3, 4).mT}, "unknown-format", "not contiguous"),
        ({"a": torch._neg_view(torch.ones(2))}, "unknown-format", "negated"),
        ({"epoch": 1, "state_dict": {"a": torch.ones(1)}}, "unknown-format", "nested under 'state_dict'"),
        (torch.ones(1), "no-weights", "no dictionary"),
        ({"epoch": 1}, "no-weights", "no tensors"),
    ],
)
def test_anything_but_a_plain_state_dict_is_refused(tmp_path, state, code, words):
    assert words in (found := refusal_of(save(tmp_path, state)))
    assert found.startswith(code)


@pytest.mark.parametrize(
    ("form", "damage", "code", "words"),
    [
        ("zip", lambda file: repacked(file, zipfile.ZIP_DEFLATED), "unknown-format", "compressed"),
        ("zip", lambda file: repacked(file, byteorder=b"big"), "unknown-format", "big-endian"),
        ("zip", lambda file: repacked(file, **{"data/0": b"1234"}), "damaged-file", "no storage 0 of 1,200 bytes"),
        ("zip", lambda file: repacked(file, **{"data.pkl": b"\x80\x02R."}), "damaged-file", "pickle is malformed"),
        ("zip", lambda file: os.truncate(file, 1000), "truncated-file", "zip directory"),
        ("zip", lambda file: file.write_text("<!DOCTYPE html>"), "unknown-format", "not a file of torch.save"),
        ("legacy", lambda file: os.truncate(file, file.stat().st_size - 1000), "truncated-file", "1,000 bytes"),
        ("legacy", lambda file: os.truncate(file, 200), "truncated-file", "at least"),
        ("legacy", (b"little_endianq\x02\x88", b"little_endianq\x02\x89"), "unknown-format", "big-endian"),
        ("legacy", (b"QK\x00", b"QK\x01"), "damaged-file", "4 bytes beyond its storage"),
    ],
)
def test_a_damaged_file(tmp_path, form, damage, code, words):
    file = save(tmp_path, {"a": torch.ones(300)}, form) / BIN
    damage(file) if callable(damage) else file.write_bytes(file.read_bytes().replace(*damage))
    assert words in (found := refusal_of(tmp_path))
    assert found.startswith(code)


def test_a_dictionary_as_python_2_pickled_it(tmp_path):
    file = save(tmp_path, {"a": torch.arange(3.0)}) / BIN
    tensor = zipfile.ZipFile(file).read("pytorch_model/data.pkl").partition(b"aq\x01")[2].removesuffix(b"s.")
    repacked(file, **{"data.pkl": b"\x80\x02ccollections\nOrderedDict\n]](U\x01a" + tensor + b"ea\x85R."})
    tiny.assert_same(values_of(file), torch.load(file, weights_only=True))


def test_limits(tmp_path, monkeypatch):
    file = save(tmp_path, {"a": torch.ones([1] * 9)}) / BIN
    assert_over(limits.AXES, read_header, file)
    monkeypatch.setattr(limits, "PICKLE_STEPS", limit := limits.PICKLE_STEPS._replace(max=10))
    assert_over(limit, read_header, file)
    with sparse(file, b"PK\3\4", 1 << 32).open("ab") as stream:
        stream.write(b"PK\5\6" + bytes(8) + (1 << 31).to_bytes(4, "little") + bytes(6))
    assert_over(limits.PICKLE_BYTES, read_header, file)
    monkeypatch.setattr(limits, "PICKLE_BYTES", limit := limits.PICKLE_BYTES._replace(max=1000))
    assert_over(limit, read_header, sparse(file, b"\x80\x02X\xff\xff\xff\x7f"))
