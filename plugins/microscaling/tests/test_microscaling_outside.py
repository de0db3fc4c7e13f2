"""The three formats against transformers, compressed-tensors and llm-compressor, in both directions."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

import quantkit
from tests.support import calibrating, language, oracles, packed, tiny

pytestmark = pytest.mark.slow

plugin = pytest.importorskip("quantkit_microscaling")
PRESETS = {
    "MXFP8": ("mxfp8", {}),
    "MXFP4A16": ("mxfp4", {}),
    "MXFP4": ("mxfp4", {"activations": "dynamic"}),
    "NVFP4A16": ("nvfp4", {}),
}
FORMATS = ["mxfp8", "mxfp4", "nvfp4"]


@pytest.fixture(scope="module")
def w4a4(trained, tmp_path_factory):
    root = tmp_path_factory.mktemp("w4a4")
    text = calibrating.write_text(root)
    with calibrating.in_float32():
        quantkit.convert(trained, root / "out", "nvfp4:w4a4", calibrate=text, device="cpu", **calibrating.SAMPLE)
    return root / "out", text


def assert_is_preset(folder, preset):
    [found] = QuantizationConfig.model_validate(tiny.quantization_of(folder)).config_groups.values()
    expected = preset_name_to_scheme(preset, ["Linear"])
    for side in ("weights", "input_activations"):
        ours, theirs = (getattr(each, side) for each in (found, expected))
        assert (ours and ours.model_dump(exclude={"observer"})) == (theirs and theirs.model_dump(exclude={"observer"}))


@pytest.mark.parametrize("preset", PRESETS)
def test_transformers_loads_the_weights_that_we_decode(llama, convert, tmp_path, preset):
    folder, _ = convert(llama, PRESETS[preset][0], options=PRESETS[preset][1])
    assert_is_preset(folder, preset)
    packed.assert_loads_exactly(folder, tmp_path / "plain", preset.endswith("A16"))
    assert packed.errors_by_engine(folder) == ({"sglang": {"module-unsupported"}} if preset == "MXFP8" else {})


@pytest.mark.parametrize("preset", [*PRESETS, "NVFP4", "MIXED"])
def test_we_decode_llm_compressors_output_as_the_library_does(exports, preset):
    packed.assert_decoded_alike(exports / preset)
    assert (
        quantkit.inspect(exports / preset).format
        == PRESETS.get(preset, ["nvfp4:w4a4" if preset == "NVFP4" else "nvfp4"])[0]
    )
    assert quantkit.validate(exports / preset, deep=True).ok


@pytest.mark.parametrize("preset", ["MXFP8", "MXFP4A16", "NVFP4A16"])
def test_the_error_is_no_higher_than_llm_compressors(exports, convert, preset):
    ours, _ = convert(exports / "source", PRESETS[preset][0])
    errors = [packed.error_of(each, exports / "source") for each in (ours, exports / preset)]
    assert errors[0] <= errors[1] * (0.9 if preset == "NVFP4A16" else 1)


def test_llm_compressors_activation_scales_are_carried_over(exports, convert):
    folder, report = convert(exports / "NVFP4", "nvfp4")
    tiny.assert_same(tiny.load(folder), tiny.load(exports / "NVFP4"))
    assert ([each.name for each in report.dropped], report.options) == (["recipe.yaml"], {"activations": "static"})
    folder, report = convert(exports / "NVFP4", "nvfp4", options={"activations": "none"})
    assert len(report.dropped) == 1 + 7
    assert_is_preset(folder, "NVFP4A16")


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("name", ["deepseek", "llama4", "llava"])
def test_validate_and_the_warnings_tell_what_transformers_does(tmp_path, convert, name, to):
    folder, report = convert(oracles.generate(name, tmp_path / name, lively=True), to)
    broken = name == "deepseek" and to != "mxfp4"
    assert ("transformers" in packed.errors_by_engine(folder)) == broken
    assert any("not for transformers" in each for each in report.warnings) == broken
    if broken:
        packed.assert_decoded_alike(folder)
        with pytest.raises((AssertionError, RuntimeError)):
            packed.assert_loads_exactly(folder, tmp_path / "plain", True)
    else:
        packed.assert_loads_exactly(folder, tmp_path / "plain", to != "mxfp8")
    if name == "deepseek":
        kept = {each.name.rpartition(".")[2] for each in report.kept} - {"lm_head", "embed_tokens", "gate"}
        assert kept == {"mxfp8": set(), "mxfp4": {"kv_b_proj"}}.get(to, {"kv_b_proj", "q_a_proj", "kv_a_proj_with_mqa"})
        assert ("sglang" in packed.errors_by_engine(folder)) == (to == "mxfp8")


@pytest.mark.parametrize("to", FORMATS)
def test_inputs_are_rounded_as_the_library_rounds_them(to):
    arguments = preset_name_to_scheme(to.upper(), ["Linear"]).input_activations
    values = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 1, 256)
    tensor_scale = torch.tensor([2688 / 20.0]) if to == "nvfp4" else None  # some inputs lie beyond the calibrated range
    scale, zero = compute_dynamic_scales_and_zp(values, arguments, None, tensor_scale)
    expected = fake_quantize(values, scale, zero, arguments, global_scale=tensor_scale)
    found = plugin.encodings.MicroscaledInputs(getattr(plugin.grids, to.upper())).round(values, tensor_scale)
    assert found.equal(expected)


def test_calibration_measures_nvfp4s_activation_scales(trained, w4a4, tmp_path):
    folder, text = w4a4
    assert_is_preset(folder, "NVFP4")
    packed.assert_loads_exactly(folder, tmp_path / "plain", runs_alike=False)
    assert packed.errors_by_engine(folder) == {}
    model, largest = oracles.load(trained, dtype=torch.float32), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: largest.update({name: x[0].abs().max().item()}))
    model(input_ids=calibrating.windows_of(text))
    stored = tiny.load(folder)
    assert len(largest) == 14
    for name, amax in largest.items():
        assert stored[f"{name}.input_global_scale"].item() == pytest.approx(448 * 6 / amax, rel=1e-3)


def test_the_runner_serves_w4a4_as_transformers_does(w4a4):
    expected = oracles.logits(oracles.load(w4a4[0], dequantize=False))
    distances = []
    for weights_only in (False, True):
        with language.running(w4a4[0], weights_only) as runner:
            distances.append(language.distance(language.logits(runner), expected))
            assert runner.ops.describe_activations() == (None if weights_only else "nvfp4, static")
    assert distances[0] < 0.8 * distances[1]  # transformers computes in bf16, which moves some codes


def test_options_that_need_calibration(trained, w4a4, convert):
    for options in ({"activations": "static"}, {"kv_cache": "fp8"}):
        with pytest.raises(quantkit.UsageError, match="--calibrate"):
            convert(trained, "nvfp4", options=options)
    with pytest.raises(quantkit.UsageError, match="takes none or static"):
        convert(trained, "nvfp4", options={"activations": "dynamic"})
    with pytest.raises(quantkit.UsageError, match="--calibrate"):
        convert(trained, "nvfp4:w4a4")
    with pytest.raises(quantkit.UsageError, match="convert to nvfp4"):
        convert(w4a4[0], "nvfp4:w4a4", options={"activations": "none"})


def test_only_the_variant_or_the_option_turns_on_4_bit_activations(trained, w4a4, convert):
    calibration = {"calibrate": w4a4[1], "device": "cpu", **calibrating.SAMPLE}
    with calibrating.in_float32():
        by_option, _ = convert(trained, "nvfp4", options={"activations": "static"}, **calibration)
    for folder in (by_option, convert(w4a4[0], "nvfp4:w4a4")[0]):
        tiny.assert_same(tiny.load(folder), tiny.load(w4a4[0]))
        assert quantkit.inspect(folder).format == "nvfp4:w4a4"
    folder, report = convert(trained, "nvfp4", options={"kv_cache": "fp8"}, **calibration)
    assert report.options == {"activations": "none", "kv_cache": "fp8"}
    assert quantkit.inspect(folder).format == "nvfp4"
    assert_is_preset(folder, "NVFP4A16")
    assert quantkit.inspect(folder).kv_cache_scales == 4
    oracles.load(folder, dequantize=False)


def test_fused_modules_share_their_global_scale(llama, convert, tmp_path):
    folder, _ = convert(llama, "nvfp4", max_shard_size="70kB")
    tensors, original = tiny.load(folder), tiny.llama()
    modules = [f"model.layers.1.self_attn.{each}_proj" for each in "qkv"]
    amax = max(original[f"{module}.weight"].abs().max().item() for module in modules)
    assert [tensors[f"{module}.weight_global_scale"].item() for module in modules] == [pytest.approx(2688 / amax)] * 3
    name = f"{modules[1]}.weight_global_scale"
    report = quantkit.validate(
        packed.edited(folder, tmp_path / "in", {name: tensors[name] * 2}), engine="vllm", deep=True
    )
    assert [each.code for each in report.findings if each.severity == "error"] == ["global-scales-differ"]
    assert "one global scale" in convert(tmp_path / "in", "nvfp4")[1].warnings[0]
    assert convert(convert(tmp_path / "in", "bf16")[0], "nvfp4")[1].warnings == []


def test_mxfp4_experts_that_sglang_would_leave_at_zero(tmp_path, convert):
    folder, report = convert(oracles.generate("qwen3-moe", tmp_path / "in"), "mxfp4")
    assert packed.errors_by_engine(folder) == {"sglang": {"experts-unsupported"}}
    assert "stay zero" in report.warnings[0]


@pytest.mark.parametrize("to", FORMATS)
def test_transformers_runs_an_fp16_model_only_as_bf16(llama, convert, to):
    folder, report = convert(convert(llama, "fp16")[0], to)
    assert "transformers" in packed.errors_by_engine(folder)
    assert any("not for transformers" in each and "dtype set to bfloat16" in each for each in report.warnings)
    with pytest.raises(RuntimeError, match="dtype"):
        oracles.logits(oracles.load(folder, dequantize=False, dtype=torch.float16))
    assert oracles.logits(oracles.load(folder, dequantize=False)).isfinite().all()


def test_ue8m0_blocks_become_mxfp8_with_the_same_values(llama, convert):
    source, _ = convert(llama, "fp8-block:ue8m0")
    assert convert(source, "mxfp8")[1].relative_error == 0


@pytest.mark.parametrize("to", ["bf16", "mxfp4"])
def test_a_scale_byte_that_means_nan_is_refused(llama, convert, tmp_path, to):
    folder, _ = convert(llama, "mxfp4")
    scales = tiny.load(folder)[name := f"{tiny.DOWN}.weight_scale"].clone()
    scales[-1, -1] = 255
    with pytest.raises(quantkit.CheckpointError, match=r"down_proj.* NaN"):
        convert(packed.edited(folder, tmp_path / "in", {name: scales}), to)


def test_the_engines_rules_cover_these_formats(llama, w4a4, convert, tmp_path):
    folder, _ = convert(llama, "nvfp4", skip=["layers.0.mlp.down_proj"])
    unlisted = packed.edited(folder, tmp_path / "unlisted", ignore=["lm_head"])
    assert packed.errors_by_engine(unlisted) == {each: {"skip-missing"} for each in ("vllm", "sglang", "transformers")}
    assert packed.errors_by_engine(convert(unlisted, "nvfp4")[0]) == {}
    lacking = packed.edited(w4a4[0], tmp_path / "lacking", {f"{tiny.DOWN}.input_global_scale": None})
    assert packed.errors_by_engine(lacking)["vllm"] == {"missing-scale"}
    assert_is_preset(convert(lacking, "nvfp4")[0], "NVFP4A16")
