"""llm-compressor's other integer schemes, and its mixtures of schemes, against the compressed-tensors library."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

import quantkit
from quantkit.encodings.integer_inputs import IntegerInputs
from tests.support import language, oracles, packed, tiny

pytestmark = pytest.mark.slow

pytest.importorskip("quantkit_int4")
pytest.importorskip("quantkit_microscaling")
FORMATS = {
    "W8A16": "int8:w8a16",
    "W4A8": "ct-int:w4a8",
    "W4AFP8": "ct-int:w4afp8",
    "W3A16": "ct-int:w3a16",
    "ASYM8": "ct-int:w8a16",
    "ASYM5": "ct-int:w5a16",
    "ASYM4": "ct-int:w4afp8",
    "W4A16+W8A16": "w4a16",
    "FP8_DYNAMIC+W8A16": "int8:w8a16",
    "NVFP4+FP8": "nvfp4:w4a4",
    "NVFP4A16+W4A16": "nvfp4",
}


@pytest.mark.parametrize("name", FORMATS)
def test_we_decode_them_as_the_library_does(exports, name):
    packed.assert_decoded_alike(exports / name)
    assert quantkit.inspect(exports / name).format == FORMATS[name]
    assert quantkit.validate(exports / name, deep=True).ok


@pytest.mark.parametrize("name", ["W4A8", "W4AFP8", "ASYM4"])
def test_four_bits_go_to_w4a16_without_loss(exports, convert, name):
    tiny.assert_same(packed.ours(convert(exports / name, "w4a16")[0]), packed.ours(exports / name))


def test_the_tensors_decide_where_the_targets_have_other_names(exports, tmp_path):
    groups = tiny.quantization_of(exports / "W4A16+W8A16")["config_groups"]
    renamed = {key: group | {"targets": [f"re:.*{key}"]} for key, group in groups.items()}
    folder = packed.edited(exports / "W4A16+W8A16", tmp_path / "in", config_groups=renamed)
    tiny.assert_same(packed.ours(folder), packed.ours(exports / "W4A16+W8A16"))


@pytest.mark.parametrize(
    ("name", "rounded"),
    [("FP8_DYNAMIC+W8A16", {"mlp"}), ("NVFP4+FP8", {"mlp", "self_attn"}), ("W4A16+W8A16", set())],
)
def test_each_module_rounds_its_inputs_by_its_own_group(exports, name, rounded):
    model = oracles.load(exports / name, dequantize=False)
    values, found = 10 * tiny.randn(1, 4, model.config.hidden_size).float(), set()
    oracles.logits(model)  # the first pass decompresses the weights
    with language.running(exports / name) as runner, torch.no_grad():
        for module in ("model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj"):
            weight, theirs = runner.checkpoint.weights[f"{module}.weight"], model.get_submodule(module).float()
            ours, plain = runner.ops.linear(values, weight, torch.float32), values @ theirs.weight.T
            assert language.distance(ours, theirs(values)) < 0.005
            found |= {module.split(".")[3]} if language.distance(ours, plain) > 0.01 else set()
    assert found == rounded


@pytest.mark.parametrize(("bits", "symmetric"), [(8, False), (4, True)])
def test_integer_inputs_are_rounded_as_the_library_rounds_them(bits, symmetric):
    arguments = QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy="token", dynamic=True)
    values = torch.randn(1, 64, 256, generator=torch.Generator().manual_seed(0)) + 0.5
    expected = fake_quantize(values, *compute_dynamic_scales_and_zp(values, arguments, None), arguments)
    assert IntegerInputs(bits, symmetric).round(values[0], None).equal(expected[0])
