"""Bad sources get an error that names the cause, and nothing is published."""

import json
import shutil

import pytest
import tiny
import torch

import quantkit

SHARD = "model-00001-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHT, SCALE = f"{tiny.DOWN}.weight", f"{tiny.DOWN}.weight_scale_inv"
CT = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"FP8_BLOCK": ["Linear"]}}


@pytest.fixture
def refused(tmp_path):
    def check(source, *words, to="bf16", **arguments):
        with pytest.raises(quantkit.CheckpointError) as caught:
            quantkit.convert(source, tmp_path / "new" / "out", to, **arguments)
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
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "LFS pointer"),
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


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (None, ["no quantization config"]),
        ({"quant_method": "awq", "bits": 4}, ["awq", "fp8-block"]),
        (CT | {"format": "pack-quantized"}, ["pack-quantized", "ct-fp8"]),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, ["NVFP4"]),
        (CT | {"sparsity_config": {"format": "sparse-24-bitmask"}}, ["sparsity_config"]),
        (CT | {"transform_config": {"config_groups": {}}}, ["transform_config"]),
        (CT | {"config_groups": {"g": {"weights": {"symmetric": False}}}}, ["asymmetric"]),
        (tiny.BLOCK_FP8 | {"weight_block_size": [128, 0]}, ["weight_block_size"]),
        (tiny.BLOCK_FP8 | {"fmt": "e5m2"}, ["e5m2"]),
    ],
)
def test_a_config_that_cannot_be_read(llama8, tmp_path, refused, config, words):
    refused(tiny.save(tmp_path / "in", tiny.load(llama8), quantization_config=config), *words)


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


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "is empty"),
        (["pytorch_model.bin"], "pytorch_model.bin"),
        (["adapter_config.json", "adapter_model.safetensors"], "LoRA"),
    ],
)
def test_a_folder_with_no_model(tmp_path, refused, files, cause):
    for name in files:
        (tmp_path / name).touch()
    refused(tmp_path, cause)


def test_a_path_that_does_not_exist(tmp_path, refused):
    refused(str(tmp_path / "typo"), "typo", "does not exist")
