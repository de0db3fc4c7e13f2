"""Whole conversions on a GPU give the CPU's bytes."""

import pytest
import torch

import quantkit
from tests.support import language, oracles, tiny
from tests.support.calibrating import kl, with_outliers, write_text
from tests.support.kernel_cases import awkward

pytestmark = pytest.mark.gpu


def assert_same_on_both(convert, source, to, **arguments):
    on_cpu, cpu_report = convert(source, to, device="cpu")
    on_gpu, gpu_report = convert(source, to, device="cuda", **arguments)
    assert (gpu_report.device, gpu_report.kernels) == ("cuda:0", "triton")
    assert cpu_report.device == "cpu"
    assert tiny.files_of(on_gpu) == tiny.files_of(on_cpu)
    assert gpu_report.relative_error == pytest.approx(cpu_report.relative_error, rel=1e-3)
    return on_gpu


@pytest.mark.real
@pytest.mark.parametrize("first", tiny.FORMATS)
def test_real_weights_to_each_format_and_onwards(real_weights, convert, first):
    folder = assert_same_on_both(convert, real_weights, first)
    for second in ("fp8-block:ue8m0", "ct-fp8:tensor", "int8", "bf16"):
        assert_same_on_both(convert, folder, second)


@pytest.mark.parametrize("to", tiny.FORMATS)
def test_ragged_zero_tie_and_subnormal_blocks_in_short_bands(tmp_path, convert, to):
    tensors = tiny.llama() | {f"{tiny.DOWN}.weight": awkward().bfloat16()}
    tensors["model.layers.1.mlp.down_proj.weight"] = awkward()[:, :384].repeat(16, 1).bfloat16()
    assert_same_on_both(convert, tiny.save(tmp_path / "dense", tensors, model_type="any"), to, max_memory="4MB")
    ragged = tiny.save(tmp_path / "fp8", tiny.block_fp8(tensors), model_type="any", quantization_config=tiny.BLOCK_FP8)
    assert_same_on_both(convert, ragged, to, max_memory="4MB")


def test_e8m0_scales_are_widened(tmp_path, convert):
    tensors = tiny.block_fp8(tiny.llama(), power_of_two=True)
    tensors = {name: t.to(torch.float8_e8m0fnu) if "scale" in name else t for name, t in tensors.items()}
    assert_same_on_both(convert, tiny.save(tmp_path / "in", tensors, quantization_config=tiny.BLOCK_FP8), "fp8-block")


@pytest.mark.parametrize(("to", "value"), [*((to, float("nan")) for to in tiny.QUANTIZED), ("fp16", 1e5)])
def test_bad_values_are_refused(tmp_path, convert, to, value):
    tensors = tiny.llama()
    tensors[f"{tiny.DOWN}.weight"][200, 300] = value
    with pytest.raises(quantkit.CheckpointError, match=tiny.DOWN):
        convert(tiny.save(tmp_path / "in", tensors), to, device="cuda")


def test_int8_is_smoothed_by_default(trained, convert, tmp_path):
    source, text = with_outliers(trained, tmp_path / "in"), write_text(tmp_path)
    folder, report = convert(source, "int8", calibrate=None, device="cuda")
    assert (report.device, report.kernels, report.calibration.smoothed) == ("cuda:0", "triton", 14)
    assert kl(folder, source, text) < 0.2 * kl(convert(source, "int8", calibrate="none")[0], source, text)
    again, _ = convert(source, "int8", calibrate=None, device="cuda:0,cuda:0", max_memory="2MB")
    assert tiny.files_of(again) == tiny.files_of(folder)


@pytest.mark.slow
def test_a_mixture_of_experts_is_smoothed_by_default(convert, tmp_path):
    source = language.with_tokenizer(oracles.generate("qwen3-moe", tmp_path / "in"))
    on_gpu, on_cpu = (convert(source, "int8", calibrate=None, device=each)[1] for each in ("cuda", "cpu"))
    assert on_gpu.calibration.smoothed >= 8  # attention's, whichever experts the text reaches
    assert on_gpu.relative_error == pytest.approx(on_cpu.relative_error, rel=0.2)


def test_w8a16_is_packed_and_unpacked(llama, convert):
    assert_same_on_both(convert, assert_same_on_both(convert, llama, "int8:w8a16", max_memory="4MB"), "bf16")


def test_auto_takes_the_gpu_if_it_pays_and_a_missing_one_is_an_error(llama, convert, monkeypatch):
    assert convert(llama, "int8")[1].device == "cpu"
    monkeypatch.setattr("quantkit.executor.local.cpu_keeps_up", lambda jobs: False)
    assert convert(llama, "int8")[1].device == "cuda:0"
    with pytest.raises(quantkit.DeviceError, match="numbered 0 to"):
        convert(llama, "int8", device="cuda:99")
