"""AWQ and GPTQ checkpoints, as AutoAWQ and AutoGPTQ pack and unpack them."""

import json
import shutil

import pytest
import torch

import quantkit
from quantkit.testing import ReadConformance, model
from tests.support import packed, tiny

pytest.importorskip("quantkit_int4")
SAME_GRID = {"awq": 128, "gptq": 128, "gptq-asym": 32, "gptq-channel": 128, "gptq-ragged": 64}
"""The exports that repack without loss, and the group size that w4a16 chooses for each."""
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


def test_gptqmodel_lowers_whole_words_of_zero_points(exports, tmp_path):
    plain = {name: each + 0x11111111 for name, each in tiny.load(exports / "gptq-asym").items() if "qzeros" in name}
    plain[ZEROS] &= ~0x00F0000F  # two zero points of 0 in each word
    expected = packed.ours(packed.edited(exports / "gptq-asym", tmp_path / "v2", plain, checkpoint_format="gptq_v2"))
    lowered = {name: each - 0x11111111 for name, each in plain.items()}
    source = packed.edited(exports / "gptq-asym", tmp_path / "in", lowered, meta={"quantizer": ["gptqmodel:4.0.0"]})
    tiny.assert_same(packed.ours(source), expected)


def test_a_sidecar_with_the_other_zero_points_is_refused(exports, tmp_path):
    source = packed.edited(exports / "gptq-asym", tmp_path / "in")
    (source / "quantize_config.json").write_text(json.dumps(tiny.quantization_of(source) | {"format": "gptq_v2"}))
    with pytest.raises(quantkit.CheckpointError, match=r"quantize_config\.json says gptq_v2"):
        quantkit.inspect(source)


@pytest.mark.parametrize("key", ["dynamic", "extra_config"])
def test_modules_with_settings_of_their_own(exports, tmp_path, key):
    mixed, expected = {}, torch.load(exports / "gptq.pt")
    for module, name in ((tiny.DOWN, "gptq-8"), ("model.layers.0.self_attn.o_proj", "gptq-asym")):
        mixed |= {each: tensor for each, tensor in tiny.load(exports / name).items() if each.startswith(module)}
        expected[f"{module}.weight"] = torch.load(exports / f"{name}.pt")[f"{module}.weight"]
    overrides = {
        "+:.*down.*": {"bits": 8, "sym": False},
        "+:.*o_proj": {"group_size": 32, "sym": False},
        "-:.*head": {},
    }
    found = packed.ours(packed.edited(exports / "gptq", tmp_path / "in", mixed, **{key: overrides}), "fp16")
    tiny.assert_same({name: found[name] for name in expected}, expected)


@pytest.mark.parametrize("name", ["awq", "gptq"])
def test_auto_rounds_config_names_the_same_layouts(exports, convert, tmp_path, name):
    settings = {"quant_method": "auto-round", "packing_format": f"auto_round:auto_{name}", "zero_point": None}
    tiny.assert_same(
        packed.ours(packed.edited(exports / name, tmp_path / "in", **settings)), packed.ours(exports / name)
    )
    (tmp_path / "in/quantization_config.json").write_text(json.dumps(settings))
    assert not (convert(tmp_path / "in", "w4a16")[0] / "quantization_config.json").exists()


def test_awq_without_zero_points_stays_symmetric(exports, convert, tmp_path):
    stored = tiny.load(exports / "awq")
    middle = {name: torch.full_like(each, 0x88888888 - (1 << 32)) for name, each in stored.items() if "qzeros" in name}
    _, report = convert(packed.edited(exports / "awq", tmp_path / "in", middle, zero_point=False), "w4a16")
    assert (report.options["zero_points"], report.relative_error) == (False, 0)


def test_autogptqs_biases_of_zeros_are_left_out(exports, convert, tmp_path):
    scales = {name: each for name, each in tiny.load(exports / "gptq").items() if name.endswith(".scales")}
    biases = {name.replace("scales", "bias"): torch.zeros_like(each[0]) for name, each in scales.items()}
    source = packed.edited(exports / "gptq", tmp_path / "in", biases)
    assert {each.name for each in convert(source, "gguf")[1].dropped} == biases.keys()
    (source / "config.json").write_text(json.dumps(tiny.config_of(source) | {"attention_bias": True}))
    kept = {name.split(".")[-2] for name in packed.ours(source) if name.endswith(".bias")}
    assert kept == {"q_proj", "k_proj", "v_proj", "o_proj"}
    biases[f"{tiny.DOWN}.bias"][3] = 1
    with pytest.raises(quantkit.CheckpointError, match=f"{tiny.DOWN}.bias is stored"):
        convert(packed.edited(exports / "gptq", tmp_path / "real", biases), "bf16")


def test_conv1d_models_are_refused(exports, tmp_path):
    source = packed.edited(exports / "gptq", tmp_path / "in")
    (source / "config.json").write_text(json.dumps(tiny.config_of(source) | {"model_type": "gpt2"}))
    with pytest.raises(quantkit.CheckpointError, match="Conv1D"):
        quantkit.inspect(source)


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
        ("gptq", {}, {"rotation_config": {"block_size": 32}}, "fp16", "rotation_config"),
        ("awq", {}, {"version": "GEMV"}, "fp16", "gemv"),
        ("awq", {}, {"zero_point": False}, "w4a16", "zero points are not the middle"),
        ("awq", {}, {"group_size": 64}, "fp16", "group size"),
        ("awq", {ZEROS: None}, {}, "fp16", "qzeros is missing"),
        ("awq", {"model.layers.0.mlp.act.scales": torch.ones(512)}, {}, "fp16", "act.scales"),
        ("awq", {f"{tiny.DOWN}.weight": torch.ones(256, 512)}, {}, "fp16", "has no place"),
    ],
)
def test_what_would_be_misread_is_refused(exports, convert, tmp_path, name, tensors, settings, to, fault):
    with pytest.raises(quantkit.CheckpointError, match=fault):
        convert(packed.edited(exports / name, tmp_path / "in", tensors, **settings), to)
