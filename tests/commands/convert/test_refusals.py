"""Bad sources get an error that names the cause, and nothing is published."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantkit
from tests.support import tiny
from tests.support.gguf_models import rewritten

SHARD = "model-00001-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
WEIGHT, SCALE = f"{tiny.DOWN}.weight", f"{tiny.DOWN}.weight_scale_inv"
CT = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"FP8_BLOCK": ["Linear"]}}


@pytest.fixture
def refused(tmp_path):
    def check(source, *words, to="bf16", **arguments):
        with pytest.raises(quantkit.CheckpointError) as caught:
            quantkit.convert(source, tmp_path / "new" / "out", to, **{"calibrate": "none"} | arguments)
        assert [word for word in words if word not in str(caught.value)] == [], caught.value
        assert not (tmp_path / "new").exists()

    return check


@pytest.fixture
def copy(llama8, tmp_path):
    return shutil.copytree(llama8, tmp_path / "copy")


def with_header(header, data=b"\0" * 8):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (POINTER, "LFS pointer"),
        (b"", "truncated"),
        (b"<!DOCTYPE html><html>", "the limit is"),
        ((2).to_bytes(8, "little") + b"{]", "not valid JSON"),
        (with_header([]), "not a JSON object"),
        (with_header({"a": entry(0, 4), "b": entry(2, 6)}), "overlaps"),
        (with_header({"a": entry(4, 8)}), "gap"),
        (with_header({"a": entry(0, 4)}), "4 bytes at its end"),
        (with_header({"a": entry(0, 8)}), "is given 8 bytes"),
        (with_header({"a": entry(0, 8, shape=(-1, -2))}), "malformed"),
        (with_header({"a": 3}), "malformed"),
        (with_header({"a": entry(0, 8, "F4", (16,))}), "F4"),
    ],
)
def test_a_damaged_shard(copy, refused, content, cause):
    (copy / SHARD).write_bytes(content)
    refused(copy, SHARD, cause)


def test_a_truncated_or_missing_shard(copy, refused):
    (copy / SHARD).write_bytes((copy / SHARD).read_bytes()[:-1000])
    refused(copy, SHARD, "1,000 bytes are missing")
    (copy / SHARD).unlink()
    refused(copy, SHARD, "is missing")
    (copy / INDEX).unlink()
    refused(copy, SHARD, "missing")


def test_one_shard_of_several(copy, refused):
    refused(copy / SHARD, "one shard", "folder")


@pytest.mark.parametrize(
    ("file", "cause"), [("../x", "outside"), ("/x", "outside"), (SHARD, "does not hold"), (3, "map")]
)
def test_a_wrong_index(copy, refused, file, cause):
    index = json.loads((copy / INDEX).read_text())
    index["weight_map"]["extra"] = file
    (copy / INDEX).write_text(json.dumps(index))
    refused(copy, cause)


@pytest.mark.parametrize("content", ["", "{'a': 1}", "[]"])
def test_a_config_that_is_not_a_json_object(copy, refused, content):
    (copy / "config.json").write_text(content)
    refused(copy, "config.json", "JSON")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({SCALE: None}, "no scale"),
        ({WEIGHT: None}, "no weight"),
        ({SCALE: torch.ones(4, 2)}, "[2, 4]"),
        ({SCALE: torch.ones(1)}, "[2, 4]"),
        ({SCALE: torch.ones(2, 4).int()}, "I32"),
        ({f"{tiny.DOWN}.weight_scale": torch.ones(2, 4)}, "two scales"),
        ({WEIGHT: torch.ones(256, 512).bfloat16()}, "BF16"),
        ({WEIGHT: torch.ones(256, 256, dtype=torch.int8)}, "packed FP4"),
        ({WEIGHT: torch.ones(256, 512).to(torch.float8_e5m2)}, "F8_E5M2"),
        ({f"{tiny.DOWN}.pre_quant_scale": torch.ones(512)}, "no installed format"),
    ],
)
def test_weights_and_scales_that_do_not_fit(llama8, tmp_path, refused, changes, cause):
    tensors = {name: tensor for name, tensor in (tiny.load(llama8) | changes).items() if tensor is not None}
    refused(tiny.save(tmp_path / "in", tensors, tiny.config_of(llama8)), tiny.DOWN, cause)


def test_packed_fp4_names_the_method_and_the_installed_formats(llama8, tmp_path, refused, without_plugins):
    tensors = tiny.load(llama8) | {WEIGHT: torch.ones(256, 256, dtype=torch.int8)}
    refused(
        tiny.save(tmp_path / "in", tensors, tiny.config_of(llama8)), "quant_method 'fp8'", "formats are bf16, ct-fp8"
    )


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (None, ["no quantization config"]),
        ({"quant_method": "awq", "bits": 4}, ["awq", "fp8-block"]),
        (CT | {"format": "pack-quantized"}, ["pack-quantized", "ct-fp8"]),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, ["NVFP4"]),
        (CT | {"sparsity_config": {"format": "sparse-24-bitmask"}}, ["sparsity_config"]),
        (CT | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, ["transform_config"]),
        (CT | {"config_groups": {"g": {"weights": {"type": "float", "symmetric": False}}}}, ["asymmetric"]),
        (tiny.BLOCK_FP8 | {"weight_block_size": [128, 0]}, ["weight_block_size"]),
        (tiny.BLOCK_FP8 | {"fmt": "e5m2"}, ["e5m2"]),
    ],
)
def test_a_config_that_cannot_be_read(llama8, tmp_path, refused, config, words):
    refused(tiny.save(tmp_path / "in", tiny.load(llama8), quantization_config=config), *words)


@pytest.mark.slow
@pytest.mark.parametrize("to", tiny.FORMATS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", [WEIGHT, "model.norm.weight"])
def test_a_weight_that_is_not_finite(tmp_path, refused, name, value, to):
    tensors = tiny.llama()
    tensors[name].view(-1)[-3] = value
    refused(tiny.save(tmp_path / "in", tensors), name, "NaN or infinity", to=to)


@pytest.mark.parametrize("to", ["bf16", "fp8-block", "fp8-block:ue8m0", "ct-fp8:tensor"])
@pytest.mark.parametrize("name", [WEIGHT, SCALE])
def test_a_code_or_scale_that_is_not_finite(tmp_path, refused, name, to):
    tensors = tiny.block_fp8(tiny.llama())
    tensors[name][1, 2] = torch.nan
    refused(tiny.save(tmp_path / "in", tensors, quantization_config=tiny.BLOCK_FP8), WEIGHT, "NaN or infinity", to=to)


@pytest.mark.parametrize("quantized", [False, True])
def test_fp16_overflow(tmp_path, refused, quantized):
    tensors = tiny.llama()
    tensors[WEIGHT][5, 5] = -70000
    settings = {"quantization_config": tiny.BLOCK_FP8} if quantized else {}
    source = tiny.save(tmp_path / "in", tiny.block_fp8(tensors) if quantized else tensors, **settings)
    refused(source, WEIGHT, "overflows fp16", "bf16 holds it", to="fp16")


def findings_of(source, **arguments):
    with pytest.raises(quantkit.CheckpointError) as caught:
        quantkit.convert(source, source.parent / "out.gguf", "gguf", dry_run=True, **arguments)
    return caught.value.findings


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        (SHARD, b"", "truncated-file"),
        (SHARD, with_header({"a": entry(4, 8)}), "damaged-file"),
        (SHARD, with_header({"\ud800": entry(0, 8, shape=(2,))}), "damaged-file"),
        (INDEX, b'{"weight_map": {"a": "../b"}}', "index-outside"),
        (INDEX, b'{"weight_map": {"a": "b\\u0000"}}', "index-mismatch"),
        ("config.json", b"{", "invalid-json"),
        ("generation_config.json", b'{"eos_token_id": "a"}', "invalid-config"),
        *((name, POINTER, "lfs-pointer") for name in (SHARD, INDEX, "config.json", "tokenizer.json")),
    ],
)
def test_a_refusal_has_a_code_and_a_subject(copy, name, content, code):
    (copy / name).write_bytes(content)
    with pytest.raises(quantkit.CheckpointError) as caught:
        quantkit.inspect(copy)
    assert [(each.code, each.subject.rpartition("/")[2]) for each in caught.value.findings] == [(code, name)]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "a.gguf", "imatrix.dat"])
def test_an_lfs_pointer_in_place_of_any_file(llama, tmp_path, name):
    (tmp_path / name).write_bytes(POINTER)
    [finding] = findings_of(llama, imatrix=tmp_path / name) if name == "imatrix.dat" else findings_of(tmp_path)
    assert (finding.code, finding.subject) == ("lfs-pointer", str(tmp_path / name))


def test_every_shard_at_fault_is_listed(copy):
    for file in copy.glob("*.safetensors"):
        file.write_bytes(POINTER)
    (copy / SHARD).unlink()
    assert [each.code for each in findings_of(copy)] == ["lfs-pointer", "missing-file"]


def test_the_index_shows_how_much_is_missing(llama, convert):
    folder, _ = convert(llama, "bf16", max_shard_size="2MB")
    nbytes = sum(tensor.nbytes for tensor in load_file(folder / SHARD).values())
    (folder / SHARD).unlink()
    [finding] = findings_of(folder)
    assert finding.message == f"{folder / SHARD} is missing: by the index, it holds {nbytes:,} bytes of tensors."


@pytest.mark.parametrize("second", [entry(0, 4, "I32"), entry(4, 8)])
def test_a_name_twice_in_a_header(tmp_path, second):
    content = with_header({"__metadata__": {"a": "b"}, "x": entry(0, 4), "y": second}, bytes(second["data_offsets"][1]))
    (tmp_path / "model.safetensors").write_bytes(content.replace(b'"y"', b'"x"'))
    assert [each[:2] for each in findings_of(tmp_path)] == [("duplicate-tensor", "x")]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "is empty"),
        (["config.json", "tokenizer.json"], "only files such as config.json. Fetch"),
        (["config.json", "tf_model.h5"], "tf_model.h5, which is TensorFlow"),
        (["flax_model.msgpack"], "Flax"),
        (["model.onnx", "model.onnx_data"], "ONNX"),
        (["consolidated.00.pth", "params.json"], "outside the Hugging Face layout"),
        (["mmproj-f16.gguf"], "multimodal projector"),
        (["training_args.bin", "checkpoint-5/model.safetensors"], "Name one, such as .*/checkpoint-5/"),
    ],
)
def test_a_folder_with_no_model(tmp_path, files, cause):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"quantization_config": tiny.BLOCK_FP8}))
    [finding] = findings_of(tmp_path)
    assert finding.code == "no-weights"
    assert re.search(cause, str(finding))


@pytest.mark.parametrize("beside", [[], ["config.json"], ["adapter_config.json"]])
@pytest.mark.parametrize(
    "name", ["adapter_model.safetensors", "adapter_model.bin", "model.safetensors", "pytorch_model.bin"]
)
def test_an_adapter(tmp_path, name, beside):
    factors = {f"base_model.model.{tiny.DOWN}.lora_{x}.weight": torch.ones(2, 2) for x in "AB"}
    (torch.save if name.endswith(".bin") else save_file)(factors, tmp_path / name)
    for other in beside:
        (tmp_path / other).write_text(json.dumps(tiny.CONFIG if other == "config.json" else {"peft_type": "LORA"}))
    for source in (tmp_path, tmp_path / name):
        [finding] = findings_of(source)
        assert finding.code == "adapter" and (
            "`quantkit convert` merges" in finding.remedy or "--lora" in finding.remedy
        )


def test_a_model_that_comes_with_an_adapter_is_a_model(tmp_path, convert):
    source = tiny.save(tmp_path / "in", tiny.llama())
    (source / "adapter_config.json").write_text("{}")
    (source / "adapter_model.safetensors").touch()
    folder, report = convert(source, "bf16")
    assert "adapter_config.json" not in tiny.files_of(folder)
    assert [each.reason for each in report.dropped] == ["an adapter, which only --lora merges in"] * 2


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"general.type": "adapter"}, "adapter", "LoRA"),
        ({"architecture": "clip"}, "no-weights", "mmproj"),
        ({"general.type": "imatrix"}, "no-weights", "--imatrix"),
        ({"architecture": "rwkv7"}, "unknown-architecture", "rwkv7"),
        ({"llama.block_count": 1}, "unexpected-tensor", "blk.1."),
        ({"llama.block_count": 3}, "missing-tensor", "blk.2."),
        ({"llama.feed_forward_length": 32}, "wrong-shape", "ffn_gate"),
    ],
)
def test_a_gguf_file_that_is_not_a_valid_model(llama, tmp_path, changes, code, words):
    quantkit.convert(llama, tmp_path / "a.gguf", "gguf:bf16")
    [finding] = findings_of(rewritten(tmp_path / "a.gguf", tmp_path / "b.gguf", **changes))
    assert (finding.code, words in str(finding)) == (code, True)


def test_a_path_that_does_not_exist(tmp_path, refused):
    refused(str(tmp_path / "typo"), "typo", "does not exist")


@pytest.mark.parametrize("asked", [{"check": True}, {"calibrate": __file__}])
def test_a_refused_destination_is_reported_before_the_model_is_loaded(llama, llama8, asked):
    """This source has no tokenizer, so loading it would raise another error."""
    with pytest.raises(quantkit.OutputError, match="already holds a checkpoint"):
        quantkit.convert(llama, llama8, "int8", **asked)
