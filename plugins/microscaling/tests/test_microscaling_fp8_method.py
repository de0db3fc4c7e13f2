"""MXFP8 and MXFP4 under `quant_method` mxfp8 and fp8, and ModelOpt's MXFP8 and mixed precision."""

import pytest
import torch
import transformers as hf
from packaging.version import Version
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import quantkit
from tests.support import language, oracles, packed, tiny

pytestmark = pytest.mark.slow

pytest.importorskip("quantkit_microscaling")
MXFP8 = {
    "quant_method": "mxfp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [1, 32],
    "ignored_layers": ["lm_head"],
}


def respelled(folder, scale_name):
    return {name.replace("weight_scale", scale_name): each for name, each in tiny.load(folder).items()}


@pytest.mark.skipif(Version(hf.__version__) < Version("5.27"), reason="this transformers does not dequantize mxfp8")
def test_mxfp8_is_read_as_transformers_reads_it(llama, convert, tmp_path):
    ours, _ = convert(llama, "mxfp8")
    source = tiny.save(tmp_path / "in", respelled(ours, "weight_scale_inv"), quantization_config=MXFP8)
    tiny.assert_same(packed.ours(source, "bf16"), oracles.load(source).state_dict())
    tiny.assert_same(tiny.load(convert(source, "mxfp8")[0]), tiny.load(ours))
    assert quantkit.validate(source, deep=True).ok
    with language.running(source) as runner:
        assert runner.ops.describe_activations() == "mxfp8"


def test_modelopts_mxfp8(llama, convert, tmp_path):
    ours, _ = convert(llama, "mxfp8")
    config = {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ["lm_head"]}
    source = tiny.save(tmp_path / "in", tiny.load(ours), quantization_config=config)
    tiny.assert_same(packed.ours(source), packed.ours(ours))
    assert quantkit.validate(source, deep=True).ok


def test_fp4_beside_block_fp8_is_read_as_transformers_reads_it(tmp_path, convert):
    tensors, expected = tiny.block_fp8(tiny.llama(), "scale", power_of_two=True), {}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if ".mlp." in name and name.endswith(".weight")]:
        rows, columns = tensors[name].shape
        codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8, generator=generator)
        scales = torch.randint(118, 124, (rows, columns // 32), dtype=torch.uint8, generator=generator)
        tensors[name], tensors[name.replace("weight", "scale")] = codes, scales.view(torch.float8_e8m0fnu)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts = tensors[name], tensors[name.replace("weight", "scale")]
        expected[name] = Fp8Dequantize(None)._dequantize_one(*parts).bfloat16()
    config = tiny.BLOCK_FP8 | {"scale_fmt": "ue8m0"}
    source = tiny.save(tmp_path / "in", tensors, quantization_config=config, expert_dtype="fp4")
    folder, _ = convert(source, "bf16")
    tiny.assert_same({name: each for name, each in tiny.load(folder).items() if name in expected}, expected)
    assert "expert_dtype" not in tiny.config_of(folder)
    assert quantkit.validate(source, deep=True).ok


def test_modelopts_mixed_precision(exports, tmp_path):
    plain, nvfp4 = tiny.load(exports / "source"), tiny.load(exports / "modelopt")
    fp8 = {name: each for name, each in tiny.tensor_fp8(plain).items() if "self_attn" in name}
    fp8 |= {name.replace("weight_scale", "input_scale"): torch.tensor(0.02) for name in fp8 if "_scale" in name}
    tensors = {name: each for name, each in nvfp4.items() if "self_attn" not in name} | fp8
    layers = {"model.layers.0.mlp": {"quant_algo": "NVFP4"}, "model.layers.0.self_attn": {"quant_algo": "FP8"}}
    config = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
        "ignore": ["lm_head"],
    }
    source = tiny.save(tmp_path / "in", tensors, tiny.config_of(exports / "source"), quantization_config=config)
    found, query = packed.ours(source), "model.layers.0.self_attn.q_proj.weight"
    assert found[f"{tiny.DOWN}.weight"].equal(packed.ours(exports / "modelopt")[f"{tiny.DOWN}.weight"])
    assert found[query].equal(fp8[query].float() * fp8[f"{query}_scale"])
    assert quantkit.validate(source).ok
    with language.running(source) as runner:
        assert "nvfp4, static" in runner.ops.describe_activations()
