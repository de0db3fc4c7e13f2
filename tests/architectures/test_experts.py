"""Stacks of experts give one tensor for each expert and projection, and those go back into the same stacks."""

import pytest
import torch
from safetensors.torch import save_file

import quantkit
from quantkit.testing.model import write_text
from tests.support import every_family, oracles, tiny
from tests.support.engines import models
from tests.support.language import distance, logits, running, with_tokenizer
from tests.support.validating import failing

pytestmark = pytest.mark.slow


def separate(kind, tensors):
    """Split the stacks as each family's forward pass does."""
    split = {}
    for name, stack in tensors.items():
        parent, _, leaf = name.replace("experts.", "").removesuffix(".weight").rpartition(".")
        if stack.ndim < 3 and not leaf.endswith("proj_bias"):
            split[name] = stack
            continue
        stack = stack.mT if stack.ndim == 3 and kind != "granitemoe" else stack
        for number, each in enumerate(stack):
            gate, up = (each[::2], each[1::2]) if kind == "gpt-oss" else each.chunk(2)
            views = {"down": each} if leaf.startswith(("down", "output")) else {"gate": gate, "up": up}
            parameter = "weight" if stack.ndim == 3 else "bias"
            split |= {f"{parent}.experts.{number}.{x}_proj.{parameter}": view.clone() for x, view in views.items()}
    return {name: each.contiguous() for name, each in split.items()}


@pytest.mark.parametrize("kind", ["gpt-oss", "granitemoe", "llama4"])
def test_separate_experts_are_the_same_model_as_their_stacks(kind, tmp_path, convert):
    stacked = oracles.generate(kind, tmp_path / "stacked", lively=True)
    split = tiny.save(tmp_path / "split", separate(kind, tiny.load(stacked)), tiny.config_of(stacked))
    report = quantkit.diff(stacked, split)
    assert (report.relative_error, report.a.only_here, report.b.only_here) == (0, [], [])
    tiny.assert_same(tiny.load(convert(split, "bf16")[0]), tiny.load(stacked))
    with running(stacked) as first, running(split) as second:
        assert distance(logits(first), logits(second)) < 1e-4


@pytest.mark.parametrize(("kind", "to"), [("gpt-oss", "fp8-block"), ("gpt-oss", "int8"), ("granitemoe", "ct-fp8")])
def test_quantized_experts_are_read_run_and_stacked_again(kind, to, tmp_path, convert):
    stacked = oracles.generate(kind, tmp_path / "stacked", lively=True)
    split = tiny.save(tmp_path / "split", separate(kind, tiny.load(stacked)), tiny.config_of(stacked))
    folder, report = convert(stacked, to, calibrate="none")
    assert report.quantized_share > 0.9
    tiny.assert_same(tiny.load(convert(split, to, calibrate="none")[0]), tiny.load(folder))
    tiny.assert_same(tiny.load(convert(folder, to, calibrate=None)[0]), tiny.load(folder))  # a repair copies the codes
    difference = quantkit.diff(split, folder)
    assert 0 < difference.tensors[0].relative_error < 0.04
    assert difference.a.only_here == difference.b.only_here == []
    back = oracles.load(convert(folder, "fp32")[0], dtype=torch.float32)
    with running(folder, weights_only=True) as runner:
        assert distance(logits(runner), oracles.logits(back)) < 1e-4


def test_a_format_without_biases_for_experts_is_refused_for_gpt_oss(tmp_path, convert):
    with pytest.raises(quantkit.CheckpointError, match=r"load only as stacks.*Convert to one of mxfp4, int8"):
        convert(oracles.generate("gpt-oss", tmp_path / "in"), "ct-fp8")


def qwen3_vl_moe(folder, inner, transposed):
    """Return a model that is saved in `folder`. It is published with its stacks transposed."""
    settings = every_family.tiny_settings("qwen3_vl_moe")
    settings["text_config"] |= {"moe_intermediate_size": inner, "initializer_range": 0.1}
    torch.manual_seed(0)
    model = oracles.auto_class(config := every_family.config_of("qwen3_vl_moe", settings)).from_config(config)
    model.eval().save_pretrained(folder)
    if transposed:
        tensors = tiny.load(folder)
        stacks = {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
        save_file(tensors | stacks, folder / "model.safetensors", {"format": "pt"})
    return model


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("inner", [every_family.WIDTH // 2, every_family.WIDTH])
def test_the_other_stack_shows_the_orientation_of_a_square_one(inner, transposed, tmp_path, convert):
    """transformers transposes Qwen3-VL-MoE's stacks only if their shapes do not fit, so it misreads a square one."""
    model = qwen3_vl_moe(source := tmp_path / "in", inner, transposed)
    with running(source) as runner:
        assert distance(logits(runner), oracles.logits(model)) < 1e-4
    assert failing(source, "experts-unsupported") == ("transformers" if transposed else "vllm sglang")
    loaded = oracles.load(convert(convert(source, "ct-fp8")[0], "bf16")[0]).state_dict()
    for name, expected in model.state_dict().items():
        assert (loaded[name] - expected).norm() <= 0.05 * expected.norm(), name


def test_a_square_stack_is_calibrated(tmp_path, convert):
    model = qwen3_vl_moe(tmp_path / "in", every_family.WIDTH // 2, transposed=True)
    text = {"calibrate": write_text(tmp_path), "calibration_windows": 4, "calibration_context": 128}
    folder, report = convert(with_tokenizer(tmp_path / "in"), "int8:w8a16", **text)
    assert not any("experts" in each.name for each in report.calibration.plain)
    with running(folder) as runner:
        assert distance(logits(runner), oracles.logits(model)) < 0.1


@pytest.mark.parametrize("calibrated", [False, True])
def test_interleaved_experts_are_smoothed_and_calibrated(calibrated, tmp_path, convert):
    source = models.write(tmp_path / "in", models.CONFIGS["gpt-oss"](256))
    text = {"calibrate": write_text(tmp_path), "calibration_windows": 4, "calibration_context": 256}
    folder, report = convert(source, "int8", **text if calibrated else {"calibrate": None})
    assert not any("experts" in each.name for each in report.calibration.plain)
    if not calibrated:
        norm = "model.layers.0.post_attention_layernorm.weight"
        assert not tiny.load(folder)[norm].equal(tiny.load(source)[norm])
    ours, expected = (oracles.logits(oracles.load(each)) for each in (convert(folder, "bf16")[0], source))
    assert (ours - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("kind", ["gpt-oss", "granitemoe"])
def test_separate_experts_that_are_skipped_are_stacked(kind, tmp_path, convert):
    stacked = oracles.generate(kind, tmp_path / "stacked")
    split = tiny.save(tmp_path / "split", separate(kind, tiny.load(stacked)), tiny.config_of(stacked))
    folder, report = convert(split, "ct-fp8", skip=["experts"])
    assert report.warnings == []
    tiny.assert_same(tiny.load(folder), tiny.load(convert(stacked, "ct-fp8", skip=["experts"])[0]))
