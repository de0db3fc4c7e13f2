"""Untidy checkpoints from other tools and people convert to the same output as clean ones."""

import json
import shutil

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file, save_file

import quantkit
from tests.support import tiny

SHARD = "model-00001-of-00002.safetensors"


def to_fp32(convert, source):
    return tiny.load(convert(source, "fp32")[0])


@pytest.fixture
def copy(llama8, tmp_path):
    return shutil.copytree(llama8, tmp_path / "copy")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale", "scale"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu, torch.uint8])
def test_scale_names_and_dtypes(tmp_path, convert, name, dtype):
    clean = tiny.block_fp8(tiny.llama(), power_of_two=True)
    stored = {
        key.replace("weight_scale_inv", name): (
            value if "scale" not in key else (value.log2() + 127 if dtype == torch.uint8 else value).to(dtype)
        )
        for key, value in clean.items()
    }
    source = tiny.save(tmp_path / "in", stored, quantization_config=tiny.BLOCK_FP8)
    tiny.assert_same(tiny.load(convert(source, "fp8-block:ue8m0")[0]), clean)
    expected = tiny.dequantized(tiny.save(tmp_path / "clean", clean, quantization_config=tiny.BLOCK_FP8))
    tiny.assert_same(to_fp32(convert, source), expected)


@pytest.mark.parametrize("shape", [(576, 256), (192, 256), (130, 200), (1, 256)])
def test_ragged_blocks_dequantize_and_requantize(tmp_path, convert, shape):
    tensors = tiny.block_fp8(tiny.llama() | {f"{tiny.DOWN}.weight": tiny.randn(*shape)})
    source = tiny.save(tmp_path / "in", tensors, quantization_config=tiny.BLOCK_FP8)
    tiny.assert_same(to_fp32(convert, source), tiny.dequantized(source))
    expected, _ = tiny.to_blocks(tiny.dequantized(source)[f"{tiny.DOWN}.weight"], power_of_two=True)
    assert torch.equal(
        tiny.load(convert(source, "fp8-block:ue8m0")[0])[f"{tiny.DOWN}.weight"].float(), expected.float()
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"compression_config": tiny.BLOCK_FP8},
        {"text_config": {"quantization_config": tiny.BLOCK_FP8}},
        {"quantization_config": tiny.BLOCK_FP8 | {"scale_fmt": None, "fmt": "float8_e4m3fn", "later": {"key": 1}}},
    ],
)
def test_the_config_is_found_in_any_place_and_written_in_one(llama8, tmp_path, convert, settings):
    source = tiny.save(tmp_path / "in", tiny.load(llama8), **settings)
    assert "quant" not in (convert(source, "bf16")[0] / "config.json").read_text()
    folder, _ = convert(source, "fp8-block")
    assert (folder / "config.json").read_text().count("quant_method") == 1
    tiny.assert_same(tiny.load(folder), tiny.load(llama8))


@pytest.mark.parametrize("to", ["ct-fp8:channel", "ct-fp8:block", "ct-fp8:tensor", "int8"])
def test_a_config_as_the_compressed_tensors_library_writes_it(llama, tmp_path, convert, to):
    clean, _ = convert(llama, to)
    config = QuantizationConfig.model_validate(tiny.quantization_of(clean)).model_dump(mode="json")
    config |= {"sparsity_config": {}, "transform_config": None, "global_compression_ratio": 1.4, "version": "9"}
    tensors = tiny.load(clean) | {f"{tiny.DOWN}.weight_zero_point": torch.zeros(256, 1, dtype=torch.int8)}
    source = tiny.save(tmp_path / "in", tensors, quantization_config=config | {"quant_method": "compressed_tensors"})
    folder, report = convert(source, to)
    assert tiny.files_of(folder, "[cm]*") == tiny.files_of(clean, "[cm]*")
    assert [each.name for each in report.dropped] == [f"{tiny.DOWN}.weight_zero_point"]


@pytest.mark.parametrize(
    "groups", [{"FP8_DYNAMIC": ["Linear"]}, {"g": {"weights": {"type": "FLOAT", "group_size": -1}}}]
)
def test_presets_and_implied_strategies(llama, tmp_path, convert, groups):
    clean, _ = convert(llama, "ct-fp8")
    tensors = {name: each.flatten() if "scale" in name else each for name, each in tiny.load(clean).items()}
    config = {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": groups}
    source = tiny.save(tmp_path / "in", tensors, quantization_config=config)
    tiny.assert_same(to_fp32(convert, source), tiny.dequantized(clean))


@pytest.mark.parametrize(
    ("format", "config", "scale", "input_scale"),
    [
        ("fp8-tensor", {"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", "input_scale"),
        ("fp8-tensor", {"quant_method": "fp8", "weight_block_size": None}, "weight_scale_inv", "activation_scale"),
        ("modelopt-fp8", {"quant_algo": "FP8", "kv_cache_scheme": "FP8"}, "weight_scale", "input_scale"),
        ("modelopt-fp8", None, "weight_scale", "input_scale"),
    ],
)
def test_per_tensor_fp8(tmp_path, convert, format, config, scale, input_scale):
    tensors = tiny.tensor_fp8(tiny.llama(), scale)
    source = tiny.save(
        tmp_path / "in", tensors | {f"{tiny.DOWN}.{input_scale}": torch.ones(1)}, quantization_config=config
    )
    if config is None:
        sidecar = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}
        (source / "hf_quant_config.json").write_text(json.dumps(sidecar))
    folder, report = convert(source, "fp32")
    assert report.source_format == format
    tiny.assert_same(tiny.load(folder), tiny.dequantized(tiny.save(tmp_path / "clean", tensors)))
    assert not (folder / "hf_quant_config.json").exists()
    assert f"{tiny.DOWN}.{input_scale}" in [each.name for each in report.dropped]


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_block_fp8(tmp_path, convert, transposed):
    layer, tensors, expected = "model.layers.0.mlp.experts", {}, {}
    for leaf, shape in (("gate_up_proj", (768, 256)), ("down_proj", (256, 384))):
        codes, scales = map(
            torch.stack, zip(*(tiny.to_blocks(tiny.randn(*shape, seed=e)) for e in (0, 1)), strict=True)
        )
        expected[leaf] = codes.float() * tiny.spread(scales, shape, (128, 128))
        tensors[f"{layer}.{leaf}"] = codes.mT if transposed else codes
        tensors[f"{layer}.{leaf}_scale_inv"] = scales.mT if transposed else scales
    source = tiny.save(tmp_path / "in", tensors, model_type="qwen3_moe", quantization_config=tiny.BLOCK_FP8)
    tiny.assert_same(to_fp32(convert, source), {f"{layer}.{k}": v.mT if transposed else v for k, v in expected.items()})

    halves = expected["gate_up_proj"].chunk(2, 1)
    stacks = {"gate_proj": halves[0], "up_proj": halves[1], "down_proj": expected["down_proj"]}
    split = {f"{layer}.{e}.{leaf}.weight": stack[e] for leaf, stack in stacks.items() for e in (0, 1)}
    tiny.assert_same(tiny.dequantized(convert(source, "fp8-block")[0]), split)
    requantized, _ = convert(source, "fp8-block:ue8m0", max_memory="1MB")
    tiny.assert_same(tiny.load(requantized), tiny.block_fp8(split, power_of_two=True))


KV_SCALE_NAMES = [
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("qkv_proj.k_scale", "qkv_proj.v_scale"),
    ("k_cache.scale", "v_cache.scale"),
    ("fa_k.scale", "fa_v.scale"),
    ("kv_scale", "kv_scale"),
]


@pytest.mark.slow
@pytest.mark.parametrize("to", ["fp8-block:ue8m0", "int8", "bf16"])
@pytest.mark.parametrize(("k", "v"), KV_SCALE_NAMES)
def test_kv_cache_scales(llama8, tmp_path, convert, k, v, to):
    attention = "model.layers.0.self_attn"
    scales = {f"{attention}.{k}": torch.tensor(0.25), f"{attention}.{v}": torch.tensor([0.5])}
    extras = scales | {f"{attention}.q_scale": torch.ones(1)}
    folder, report = convert(tiny.save(tmp_path / "in", tiny.load(llama8) | extras, tiny.config_of(llama8)), to)
    carried = {
        f"{attention}.k_scale": scales[f"{attention}.{k}"][None].flatten(),
        f"{attention}.v_scale": scales[f"{attention}.{v}"],
    }
    filled = {f"model.layers.1.self_attn.{leaf}": torch.ones(1) for leaf in ("k_scale", "v_scale")}
    expected = {} if to == "bf16" else carried | filled
    tiny.assert_same(tiny.load(folder), tiny.load(convert(llama8, to)[0]) | expected)
    assert {each.name for each in report.dropped} == {f"{attention}.q_scale", *(carried if to == "bf16" else ())}
    if to == "int8":
        assert any("written as 1.0" in note for note in report.notes)
        assert quantkit.validate(folder).findings == []
        scheme = QuantizationConfig.model_validate(tiny.quantization_of(folder)).kv_cache_scheme
        assert (scheme.num_bits, scheme.type, scheme.strategy, scheme.dynamic) == (8, "float", "tensor", False)


def test_json_with_a_byte_order_mark_and_crlf(llama8, copy, convert):
    for file in copy.glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert tiny.files_of(convert(copy, "int8")[0], "[cm]*") == tiny.files_of(convert(llama8, "int8")[0], "[cm]*")


def test_the_index_decides_and_other_weights_are_dropped(llama8, copy, convert):
    index = json.loads((copy / "model.safetensors.index.json").read_text())
    stale = index["weight_map"]["model.norm.weight"]
    save_file({"model.norm.weight": tiny.llama()["model.norm.weight"]}, copy / "mtp.safetensors")
    save_file(load_file(llama8 / stale) | {"model.norm.weight": torch.zeros(256)}, copy / stale)
    index["weight_map"]["model.norm.weight"] = "mtp.safetensors"
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))
    (copy / "onnx").mkdir()
    for name in ("consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json"):
        (copy / name).write_bytes(b"other")

    folder, report = convert(copy, "fp8-block")
    tiny.assert_same(tiny.load(folder), tiny.load(llama8))
    assert tiny.files_of(folder).keys() == {"config.json", "model.safetensors", "quantkit.json"}
    left = {"consolidated.safetensors", "pytorch_model.bin", "onnx/", "model.norm.weight"}
    assert {each.name for each in report.dropped} == left
    assert any(SHARD in warning for warning in report.warnings)


def test_side_files_behind_links_become_real_copies(copy, tmp_path, convert):
    files = {"chat_template.jinja": b"{{ x }}\r\n", "spiece.model": b"\0\xff", "additional_chat_templates/é.jinja": b""}
    snapshot = tmp_path / "snapshot"
    for name, content in (files | tiny.files_of(copy)).items():
        for folder in (copy, snapshot):
            (folder / name).parent.mkdir(exist_ok=True)
        (copy / name).write_bytes(content)
        (snapshot / name).symlink_to(copy / name)
    folder, _ = convert(snapshot, "bf16")
    assert files.items() <= tiny.files_of(folder).items()
    assert not any(file.is_symlink() for file in folder.rglob("*"))


@pytest.mark.slow
def test_a_single_file_with_or_without_its_config(llama, tmp_path, convert):
    single, _ = convert(llama, "bf16")
    expected = tiny.files_of(convert(llama, "int8")[0], "[cm]*")
    assert tiny.files_of(convert(single / "model.safetensors", "int8")[0], "[cm]*") == expected
    folder, report = convert(shutil.copy(single / "model.safetensors", tmp_path / "bare.safetensors"), "int8")
    assert (folder / "model.safetensors").read_bytes() == expected["model.safetensors"]
    assert any("no config.json" in warning for warning in report.warnings)


def test_a_weight_only_source_gains_activation_quantization_with_a_warning(llama, tmp_path, convert):
    clean, _ = convert(llama, "int8")
    config = tiny.config_of(clean)
    del config["quantization_config"]["config_groups"]["group_0"]["input_activations"]
    assert convert(clean, "int8")[1].warnings == []
    [warning] = convert(tiny.save(tmp_path / "in", tiny.load(clean), config), "int8")[1].warnings
    assert "activations" in warning


def test_a_missing_head_is_pointed_out(tmp_path):
    tensors = {name: tensor for name, tensor in tiny.llama().items() if name != "lm_head.weight"}
    [warning] = quantkit.inspect(tiny.save(tmp_path / "in", tensors)).warnings
    assert "no lm_head" in warning


def test_weights_that_the_config_names(llama, convert):
    source, _ = convert(llama, "bf16")
    (source / "model.safetensors").rename(source / "own.safetensors")
    (source / "config.json").write_text(
        json.dumps(tiny.config_of(source) | {"transformers_weights": "own.safetensors"})
    )
    assert tiny.config_of(convert(source, "fp16")[0]) == tiny.config_of(convert(llama, "fp16")[0])
    shutil.copy(source / "own.safetensors", source / "model.safetensors")
    with pytest.raises(quantkit.CheckpointError, match=r"has transformers load own\.safetensors"):
        convert(source, "fp16")


def test_trainer_state_backups_and_secrets_are_not_copied(copy, convert):
    state = ("optimizer.bin", "scheduler.bin", "model.safetensors.bak", "pytorch_model_fsdp_0/__0_0.distcp")
    for name in (*state, ".env"):
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text("left over")
    folder, report = convert(copy, "bf16")
    assert tiny.files_of(folder).keys() == {"config.json", "model.safetensors", "quantkit.json"}
    assert {each.name for each in report.dropped} == {*state[:3], "pytorch_model_fsdp_0/"}
