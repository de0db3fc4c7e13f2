"""Stacks of experts give one tensor for each expert and projection, and those go back into the same stacks."""

import pytest
import torch

import quantkit
from quantkit.testing.model import write_text
from tests.support import every_family, oracles, tiny
from tests.support.engines import models
from tests.support.language import distance, logits, running

pytestmark = pytest.mark.slow


def separate(kind, tensors):
    """Split the stacks as each family's forward pass does."""
    found = {}
    for name, stack in tensors.items():
        parent, _, leaf = name.replace("experts.", "").removesuffix(".weight").rpartition(".")
        if stack.ndim < 3 and not leaf.endswith("proj_bias"):
            found[name] = stack
            continue
        stack = stack.mT if stack.ndim == 3 and kind != "granitemoe" else stack
        for number, each in enumerate(stack):
            gate, up = (each[::2], each[1::2]) if kind == "gpt-oss" else each.chunk(2)
            views = {"down": each} if leaf.startswith(("down", "output")) else {"gate": gate, "up": up}
            parameter = "weight" if stack.ndim == 3 else "bias"
            found |= {f"{parent}.experts.{number}.{x}_proj.{parameter}": view.clone() for x, view in views.items()}
    return {name: each.contiguous() for name, each in found.items()}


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


def test_a_square_stack_is_written_as_transformers_will_read_it(tmp_path, convert):
    """transformers transposes Qwen3-VL-MoE's stacks only if their shapes do not fit, and here hidden = inner."""
    settings = every_family.tiny_settings("qwen3_vl_moe")
    settings["text_config"]["moe_intermediate_size"] = every_family.WIDTH
    model = oracles.auto_class(config := every_family.config_of("qwen3_vl_moe", settings)).from_config(config)
    model.save_pretrained(tmp_path / "in")
    found = oracles.load(convert(convert(tmp_path / "in", "ct-fp8")[0], "bf16")[0]).state_dict()
    for name, expected in model.state_dict().items():
        assert (found[name] - expected).norm() <= 0.05 * expected.norm(), name


@pytest.mark.parametrize("calibrated", [False, True])
def test_interleaved_experts_are_smoothed_and_calibrated(calibrated, tmp_path, convert):
    source = models.write(tmp_path / "in", models.CONFIGS["gpt-oss"](256))
    text = {"calibrate": write_text(tmp_path), "calibration_windows": 4, "calibration_context": 256}
    folder, report = convert(source, "int8", **text if calibrated else {"calibrate": None})
    assert not any("experts" in each.name for each in report.calibration.plain)
    if not calibrated:
        norm = "model.layers.0.post_attention_layernorm.weight"
        assert not tiny.load(folder)[norm].equal(tiny.load(source)[norm])
    found, expected = (oracles.logits(oracles.load(each)) for each in (convert(folder, "bf16")[0], source))
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("kind", ["gpt-oss", "granitemoe"])
def test_separate_experts_that_are_skipped_are_stacked(kind, tmp_path, convert):
    stacked = oracles.generate(kind, tmp_path / "stacked")
    split = tiny.save(tmp_path / "split", separate(kind, tiny.load(stacked)), tiny.config_of(stacked))
    folder, report = convert(split, "ct-fp8", skip=["experts"])
    assert report.warnings == []
    tiny.assert_same(tiny.load(folder), tiny.load(convert(stacked, "ct-fp8", skip=["experts"])[0]))
