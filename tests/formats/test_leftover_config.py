"""A quantization config over unquantized tensors is dropped, and one that the tensors bear out is not."""

import json

import pytest
import torch

import quantkit
from tests.support import tiny
from tests.support.validating import changed, found

BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
WEIGHT = f"{tiny.DOWN}.weight"


def compressed(**settings):
    return {"quant_method": "compressed-tensors", "config_groups": {"FP8_DYNAMIC": ["Linear"]}} | settings


@pytest.mark.parametrize(
    ("place", "config"),
    [
        ("quantization_config", BNB),
        ("quantization_config", {"load_in_8bit": True}),
        ("quantization_config", {"quant_method": "gptq", "bits": 3, "group_size": "any"}),
        ("quantization_config", {"quant_method": "awq", "version": "gemv"}),
        ("quantization_config", {"quant_method": "mxfp4"}),
        ("quantization_config", tiny.BLOCK_FP8 | {"activation_scheme": "static"}),
        ("quantization_config", compressed(format="pack-quantized", config_groups={"W4A16": ["Linear"]})),
        ("compression_config", compressed(sparsity_config={"format": "dense"})),
        ("quantize_config.json", {"bits": 4, "desc_act": True}),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128}),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_the_output_is_that_of_the_clean_checkpoint(llama, tmp_path, convert, place, config):
    settings = {} if "." in place else {place: config, "_pre_quantization_dtype": "float16"}
    source = changed(llama, tmp_path / "llama", **settings)
    if "." in place:
        (source / place).write_text(json.dumps(config))
    folder, report = convert(source, "bf16")
    assert tiny.files_of(folder) == tiny.files_of(convert(llama, "bf16")[0])
    assert [each.name for each in report.dropped] == [place]
    assert any(place in warning and "left-over" in warning for warning in report.warnings)
    assert found(source) == {"config-without-codes": [place]}
    assert not quantkit.validate(source).ok


def test_nested_configs_and_mlx_s_copy(llama, tmp_path, convert):
    mlx = {"group_size": 64, "bits": 4}
    nested = {"text_config": tiny.CONFIG | {"quantization_config": mlx}, "quantization": mlx}
    folder, _ = convert(changed(llama, tmp_path / "in", model_type="novel", **nested), "bf16")
    assert "quant" not in (folder / "config.json").read_text()


@pytest.mark.parametrize(
    ("config", "tensors"),
    [
        (BNB, {WEIGHT: torch.ones(65536, 1, dtype=torch.uint8), f"{WEIGHT}.absmax": torch.ones(2048)}),
        (BNB, {WEIGHT: torch.ones(32768, 1, dtype=torch.bfloat16), f"{WEIGHT}.absmax": torch.ones(2048)}),
        (BNB, {WEIGHT: torch.ones(256, 512, dtype=torch.int8), f"{tiny.DOWN}.SCB": torch.ones(256)}),
        ({"quant_method": "hqq"}, {WEIGHT: None, f"{tiny.DOWN}.W_q": torch.ones(32, 1024)}),
        ({"quant_method": "bitnet", "quantization_mode": "online"}, {}),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), {}),
    ],
)
def test_a_config_that_still_matters_is_refused(llama, tmp_path, convert, config, tensors, without_plugins):
    with pytest.raises(quantkit.CheckpointError, match=f"{config['quant_method']}|transform_config"):
        convert(changed(llama, tmp_path / "in", tensors, quantization_config=config), "bf16")
