"""AWQ and GPTQ checkpoints, as AutoAWQ and AutoGPTQ pack and unpack them."""

import json
import shutil

import packed
import pytest
import tiny
import torch

import quantkit
from quantkit.testing import ReadConformance, model

pytest.importorskip("quantkit_int4")
SAME_GRID = {"awq": 128, "gptq": 128, "gptq-asym": 32, "gptq-channel": 128, "gptq-ragged": 64}
"""With the group that w4a16 takes for each."""
OTHER_GRID = ["gptq-act-order", "gptq-8", "gptq-2"]
ZEROS = f"{tiny.DOWN}.qzeros"


class _Exported(ReadConformance):
    name = None

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _exports(cls, exports):
        cls.exports = exports

    def export(self, source, folder):
        shutil.copytree(self.exports / self.name, folder)
        return torch.load(self.exports / f"{self.name}.pt")


class TestAwq(_Exported):
    format, name, max_error = "awq", "awq", 0.125


class TestGptq(_Exported):
    format, name, max_error = "gptq", "gptq-act-order", 0.15


@pytest.mark.parametrize("name", [*SAME_GRID, *OTHER_GRID])
def test_the_values_are_those_of_the_packers_own_reader(exports, name):
    found, expected = packed.ours(exports / name, "fp16"), torch.load(exports / f"{name}.pt")
    assert len(expected) == 7
    assert [each for each in expected if not found[each].equal(expected[each])] == []


@pytest.mark.parametrize("name", SAME_GRID)
def test_the_same_grid_is_repacked_without_loss(exports, convert, name):
    folder, report = convert(exports / name, "w4a16", max_memory="1MB")
    assert (report.relative_error, report.warnings) == (0, [])
    assert report.options == {"group": SAME_GRID[name], "zero_points": name in ("awq", "gptq-asym", "gptq-ragged")}
    assert all(change.copied for change in report.changes)
    tiny.assert_same(packed.theirs(folder), torch.load(exports / f"{name}.pt"))
    assert convert(exports / name, "w4a16", dry_run=True)[1].warnings == []
    with pytest.raises(quantkit.UsageError, match="would change nothing"):
        convert(exports / name, "w4a16", calibrate=model.write_text(folder))


@pytest.mark.parametrize(("name", "options"), [*((each, {}) for each in OTHER_GRID), ("awq", {"zero_points": False})])
def test_another_grid_is_rounded_again_with_a_warning(exports, convert, name, options):
    folder, report = convert(exports / name, "w4a16", options=options)
    assert 0.01 < report.relative_error < 0.15
    assert any("already rounded" in each for each in report.warnings)
    packed.assert_decoded_alike(folder)


def test_gptq_v2_stores_the_zeros_themselves(exports, tmp_path):
    raised = {name: each + 0x11111111 for name, each in tiny.load(exports / "gptq-asym").items() if "qzeros" in name}
    source = packed.edited(exports / "gptq-asym", tmp_path / "in", raised, checkpoint_format="gptq_v2")
    tiny.assert_same(packed.ours(source), packed.ours(exports / "gptq-asym"))


def test_old_checkpoints_with_a_sidecar_and_no_g_idx(exports, tmp_path):
    sidecars = {
        "awq": ("quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}),
        "gptq": ("quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False, "sym": True}),
    }
    for name, (file, settings) in sidecars.items():
        absent = {key: None for key in tiny.load(exports / name) if key.endswith("g_idx")}
        source = packed.edited(exports / name, tmp_path / name, absent)
        (source / file).write_text(json.dumps(settings))
        assert quantkit.validate(source).findings == []
        (source / "config.json").write_text(json.dumps(tiny.config_of(source) | {"quantization_config": None}))
        tiny.assert_same(packed.ours(source), packed.ours(exports / name))
        quantkit.convert(source, tmp_path / f"{name}-out", "w4a16")
        assert not (tmp_path / f"{name}-out" / file).exists()


def test_scales_in_another_dtype_than_the_models_get_a_warning(exports, convert, tmp_path):
    source = shutil.copytree(exports / "awq", tmp_path / "in")
    (source / "config.json").write_text(json.dumps(tiny.config_of(source) | {"dtype": "bfloat16"}))
    _, report = convert(source, "w4a16")
    assert report.relative_error == 0
    assert "F16 scales" in report.warnings[0]


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "to", "fault"),
    [
        ("gptq", {}, {"checkpoint_format": "gptq_v2"}, "fp16", "zero points are not the middle"),
        ("gptq-asym", {}, {"sym": True}, "w4a16", "zero points are not the middle"),
        ("gptq-act-order", {}, {"desc_act": False}, "w4a16", "not on the grid"),
        ("gptq", {f"{tiny.DOWN}.g_idx": torch.arange(512).int()}, {}, "fp16", "no scale"),
        ("gptq", {}, {"bits": 3}, "fp16", "3 bits"),
        ("gptq", {}, {"bits": 8}, "fp16", "bits and the group size"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "fp16", "marlin"),
        ("awq", {}, {"version": "GEMV"}, "fp16", "gemv"),
        ("awq", {}, {"group_size": 64}, "fp16", "group size"),
        ("awq", {ZEROS: None}, {}, "fp16", "qzeros is missing"),
        ("awq", {"model.layers.0.mlp.act.scales": torch.ones(512)}, {}, "fp16", "act.scales"),
        ("awq", {f"{tiny.DOWN}.weight": torch.ones(256, 512)}, {}, "fp16", "has no place"),
    ],
)
def test_what_would_be_misread_is_refused(exports, convert, tmp_path, name, tensors, settings, to, fault):
    with pytest.raises(quantkit.CheckpointError, match=fault):
        convert(packed.edited(exports / name, tmp_path / "in", tensors, **settings), to)
