"""Every format to every format, checked with arithmetic that shares no code with quantkit."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig

import quantkit
from tests.support import tiny

PROJECTIONS = [name for name in tiny.llama() if name.endswith("_proj.weight")]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@pytest.fixture(scope="module", params=tiny.FORMATS)
def source(request, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    quantkit.convert(llama, folder, request.param, calibrate="none")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("to", tiny.FORMATS)
def test_values_and_reported_error(source, convert, to):
    folder, report = convert(source, to)
    before, after = tiny.dequantized(source), tiny.dequantized(folder)
    assert report.format == quantkit.inspect(folder).format == to
    assert report.bytes_out == sum(map(len, tiny.files_of(folder).values()))
    if to in DTYPES:
        tiny.assert_same(tiny.load(folder), {name: value.to(DTYPES[to]) for name, value in before.items()})
        assert "quantization_config" not in tiny.config_of(folder)
        assert f"torch.{tiny.config_of(folder)['torch_dtype']}" == str(DTYPES[to])
        return
    assert after.keys() == before.keys()
    assert all(torch.equal(after[name], before[name]) for name in before if name not in PROJECTIONS)
    error = tiny.error_between(after, before, PROJECTIONS)
    assert error < (0.013 if to == "int8" else 0.028)
    assert report.relative_error == pytest.approx(error, rel=1e-3)
    rounded_twice = bool(error and tiny.quantized_modules(source))
    assert any("already rounded" in each and f"{error:.2%}" in each for each in report.warnings) == rounded_twice


@pytest.mark.slow
def test_its_own_format_keeps_the_bytes(source, convert):
    folder, report = convert(source, quantkit.inspect(source).format)
    assert tiny.files_of(folder, "*.safetensors") == tiny.files_of(source, "*.safetensors")
    assert tiny.config_of(folder) == tiny.config_of(source)
    assert report.relative_error == 0


@pytest.mark.parametrize("power_of_two", [False, True])
def test_block_fp8_has_the_bytes_of_the_engines_formula(llama, convert, power_of_two):
    folder, _ = convert(llama, "fp8-block:ue8m0" if power_of_two else "fp8-block")
    tiny.assert_same(tiny.load(folder), tiny.block_fp8(tiny.llama(), power_of_two=power_of_two))
    names = ["lm_head", "model.embed_tokens"]
    expected = tiny.BLOCK_FP8 | {"modules_to_not_convert": names, "ignored_layers": names}
    assert tiny.quantization_of(folder) == expected | ({"scale_fmt": "ue8m0"} if power_of_two else {})


def test_ue8m0_re_encodes_the_weights_through_float32(llama8, convert):
    expected = tiny.block_fp8(tiny.dequantized(llama8), power_of_two=True)
    found = tiny.load(convert(llama8, "fp8-block:ue8m0")[0])
    tiny.assert_same(*({name: each[name] for name in found if "_proj" in name} for each in (found, expected)))


def test_a_false_claim_of_ue8m0_is_fixed(tmp_path, convert):
    tensors = tiny.block_fp8(tiny.llama(), power_of_two=True)
    tensors[f"{tiny.DOWN}.weight_scale_inv"] *= 1.1
    source = tiny.save(tmp_path / "in", tensors, quantization_config=tiny.BLOCK_FP8 | {"scale_fmt": "ue8m0"})
    folder, report = convert(source, "fp8-block:ue8m0")
    assert (torch.frexp(tiny.load(folder)[f"{tiny.DOWN}.weight_scale_inv"]).mantissa == 0.5).all()
    assert [name for name, error in report.tensor_errors.items() if error] == [f"{tiny.DOWN}.weight"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("fp8-block", "ct-fp8:block"),
        ("ct-fp8:block", "fp8-block"),
        ("fp8-block:ue8m0", "fp8-block"),
        ("ct-fp8:tensor", "ct-fp8:channel"),
        ("ct-fp8:tensor", "fp8-block"),
    ],
)
def test_lossless_changes(llama, convert, first, second):
    source, _ = convert(llama, first, options={"block": 64} if "block" in first else {})
    folder, report = convert(source, second)
    tiny.assert_same(tiny.dequantized(folder), tiny.dequantized(source))
    assert all(change.copied for change in report.changes)


@pytest.mark.parametrize("to", [name for name in tiny.QUANTIZED if not name.startswith("fp8-block")])
def test_compressed_tensors_accepts_the_config_and_scales_are_in_the_model_dtype(llama, convert, to):
    folder, _ = convert(llama, to)
    config = QuantizationConfig.model_validate(tiny.quantization_of(folder))
    assert (config.quantization_status, config.ignore) == ("compressed", ["lm_head", "model.embed_tokens"])
    scale = tiny.load(folder)[f"{tiny.DOWN}.weight_scale"]
    assert scale.dtype == torch.bfloat16
    assert scale.shape == {"ct-fp8:block": (2, 4), "ct-fp8:tensor": (1,)}.get(to, (256, 1))


def test_fused_modules_share_a_per_tensor_scale_across_shards(llama, convert):
    tensors, original = tiny.load(convert(llama, "ct-fp8:tensor", max_shard_size="70kB")[0]), tiny.llama()
    for group in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up"), ("mlp.down",)):
        modules = [f"model.layers.1.{name}_proj" for name in group]
        amax = max(original[f"{module}.weight"].float().abs().max() for module in modules)
        assert {tensors[f"{module}.weight_scale"].item() for module in modules} == {(amax / 448).bfloat16().item()}


def test_float32_that_is_deliberate_stays(tmp_path, convert):
    extra = {"model.layers.0.mlp.gate.e_score_correction_bias": torch.rand(4), "model.ids": torch.arange(5)}
    extra |= {"model.layers.0.attn.masked_bias": torch.tensor(-torch.inf), "model.empty": torch.zeros(0, 4).int()}
    for name, tensors in (("half", tiny.llama()), ("single", {k: v.float() for k, v in tiny.llama().items()})):
        folder, _ = convert(tiny.save(tmp_path / name, tensors | extra), "bf16")
        tiny.assert_same(tiny.load(folder), tiny.llama() | extra)


def test_values_whose_squares_overflow_float32_convert(tmp_path, convert):
    tensors = tiny.llama()
    tensors[f"{tiny.DOWN}.weight"] *= 1e30
    assert 0.02 < convert(tiny.save(tmp_path / "in", tensors), "fp8-block")[1].relative_error < 0.03
