"""Checkpoints that transformers and bitsandbytes save, judged by that library's own decoding."""

import shutil

import pytest
import torch

import quantkit
from quantkit.encodings.interleaved import interleave
from quantkit.formats.registry import open_checkpoint
from quantkit.io.source import resolve
from quantkit.runner.store import opened_store
from quantkit.testing import ReadConformance, model
from tests.support.adapters import load, make_adapter, require
from tests.support.gguf_models import generate

pytest.importorskip("quantkit_bnb", reason="needs the plugin: pip install -e plugins/bnb")
pytestmark = pytest.mark.slow
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def quantize(source, folder, dtype=torch.bfloat16, **settings):
    """Return the weights as bitsandbytes decodes them."""
    bnb = require("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(**settings)
    loaded = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu", dtype=dtype)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    loaded.save_pretrained(folder)
    decoded = {}
    for name, weight in loaded.named_parameters():
        if isinstance(weight, bnb.nn.Params4bit):
            decoded[name] = bnb.functional.dequantize_4bit(weight.data, weight.quant_state).float()
        elif isinstance(weight, bnb.nn.Int8Params):
            decoded[name] = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    assert decoded
    return decoded


class TestNf4(ReadConformance):
    format, max_error, settings = "bitsandbytes:nf4", 0.11, NF4

    def export(self, source, folder):
        return quantize(source, folder, **self.settings)


class TestFp4(TestNf4):
    format, max_error, settings = "bitsandbytes:fp4", 0.14, {"load_in_4bit": True}


class TestInt8(TestNf4):
    format, max_error, settings = "bitsandbytes:int8", 0.01, {"load_in_8bit": True}


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, NF4),
        (torch.float16, NF4 | {"bnb_4bit_quant_type": "fp4"}),
        (torch.bfloat16, NF4 | {"bnb_4bit_quant_storage": "bfloat16"}),
        (torch.bfloat16, NF4 | {"bnb_4bit_use_double_quant": False}),
    ],
    ids=str,
)
def test_blocks_that_cross_rows_and_bands_decode_exactly(tmp_path, dtype, settings):
    source = generate("mistral", tmp_path / "source", intermediate_size=592)
    expected = quantize(source, tmp_path / "bnb", dtype, **settings)
    quantkit.convert(tmp_path / "bnb", tmp_path / "out", "fp32", max_memory="200kB")
    found = model.load(tmp_path / "out")
    assert [name for name, values in expected.items() if not found[name].equal(values)] == []
    assert quantkit.diff(tmp_path / "bnb", tmp_path / "out", max_memory="200kB").relative_error == 0


def test_an_adapter_is_merged_into_the_four_bit_base_that_it_names(tmp_path):
    source = generate("mistral", tmp_path / "source", intermediate_size=512)
    decoded = quantize(source, tmp_path / "bnb", torch.float32, **NF4)
    model_of_peft = make_adapter(tmp_path / "bnb", tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    layers = {name: each for name, each in model_of_peft.base_model.model.named_modules() if hasattr(each, "lora_A")}
    expected = decoded | {
        f"{name}.weight": decoded[f"{name}.weight"] + layer.get_delta_weight("default")
        for name, layer in layers.items()
    }
    report = quantkit.convert(tmp_path / "adapter", tmp_path / "out", "fp32", max_memory="200kB")
    assert report.source_format == "bitsandbytes:nf4" and len(layers) == 4
    found = load(tmp_path / "out").state_dict()
    torch.testing.assert_close({name: found[name] for name in expected}, expected)


def test_gate_and_up_interleaved_as_in_gpt_oss_decode_exactly_in_bands(tmp_path):
    source = generate("mistral", tmp_path / "source", intermediate_size=512)
    expected = quantize(source, tmp_path / "bnb", **NF4)
    names = [f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up")]
    weights = open_checkpoint(resolve(tmp_path / "bnb")).weights
    joined = interleave(*(weights[name] for name in names))
    with opened_store("cpu") as (_, store):
        found = torch.cat([store.values(joined.rows(top, top + 256), torch.float32) for top in range(0, 1024, 256)])
    assert found.equal(torch.stack([expected[name] for name in names], 1).flatten(0, 1))
