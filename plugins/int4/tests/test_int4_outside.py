"""w4a16 against transformers, compressed-tensors and llm-compressor, in both directions."""

import pytest
import torch

import quantkit
from tests.support import oracles, packed, tiny

pytestmark = pytest.mark.slow

pytest.importorskip("quantkit_int4")
PRESETS = {"W4A16": {}, "W4A16_ASYM": {"zero_points": True}}


def weights_of(folder):
    return tiny.quantization_of(folder)["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize("options", [{}, {"group": "32"}, {"group": 64, "zero_points": "true"}])
def test_transformers_loads_the_weights_that_we_decode(llama, convert, tmp_path, options):
    folder, _ = convert(llama, "w4a16", options=options, max_memory="1MB")
    assert weights_of(folder)["group_size"] == int(options.get("group", 128))
    assert tiny.load(folder)[f"{tiny.DOWN}.weight_shape"].tolist() == [256, 512]
    packed.assert_loads_exactly(folder, tmp_path / "plain", runs_alike=True)
    assert packed.errors_by_engine(folder) == {}


@pytest.mark.parametrize("preset", PRESETS)
def test_llm_compressors_output(exports, convert, preset):
    theirs = exports / preset
    packed.assert_decoded_alike(theirs)
    assert quantkit.validate(theirs, deep=True).findings == []
    tiny.assert_same(tiny.load(convert(theirs, "w4a16")[0]), tiny.load(theirs))
    ours, _ = convert(exports / "source", "w4a16", options=PRESETS[preset])
    assert packed.error_of(ours, exports / "source") < packed.error_of(theirs, exports / "source")


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("name", ["deepseek", "llama4"])
def test_validate_and_the_warnings_tell_what_transformers_does(tmp_path, convert, name, preset):
    folder, report = convert(oracles.generate(name, tmp_path / name, lively=True), "w4a16", options=PRESETS[preset])
    broken = (name, preset) == ("deepseek", "W4A16_ASYM")
    assert packed.errors_by_engine(folder) == ({"transformers": {"experts-unsupported"}} if broken else {})
    assert any("not for transformers" in each for each in report.warnings) == broken
    if broken:
        packed.assert_decoded_alike(folder)
        with pytest.raises(RuntimeError):
            oracles.load(folder)
    else:
        packed.assert_loads_exactly(folder, tmp_path / "plain", runs_alike=True)


@pytest.mark.real
def test_smollm2_gets_groups_that_divide_its_hidden_size(smollm2, convert, tmp_path):
    folder, report = convert(smollm2, "w4a16")
    assert report.options["group"] == 64
    assert all("self_attn" in each and "SGLang has no kernel" in each for each in report.warnings)
    assert {name.split(".")[3] for name in tiny.load(folder) if name.endswith("weight_packed")} == {"mlp"}
    packed.assert_loads_exactly(folder, tmp_path / "plain", runs_alike=True)


def test_groups_must_divide_a_ranks_share(tmp_path, convert):
    config = tiny.CONFIG | {"num_key_value_heads": 4}
    tensors = {
        name: each.repeat(2, 1) if name.endswith(("k_proj.weight", "v_proj.weight")) else each
        for name, each in tiny.llama().items()
    }
    source = tiny.save(tmp_path / "in", tensors, config)
    assert not quantkit.validate(convert(source, "w4a16")[0], engine="vllm", tp=4).ok
    assert quantkit.validate(convert(source, "w4a16", options={"group": 64})[0], engine="vllm", tp=4).ok


def test_shapes_stored_as_int32_are_read(llama, convert, tmp_path):
    folder, _ = convert(llama, "w4a16")
    narrow = {name: each.int() for name, each in tiny.load(folder).items() if name.endswith("_shape")}
    tiny.assert_same(tiny.load(convert(packed.edited(folder, tmp_path / "in", narrow), "w4a16")[0]), tiny.load(folder))


def test_groups_in_activation_order_are_read_and_reported(llama, convert, tmp_path):
    folder, _ = convert(llama, "w4a16")
    order = (torch.randperm(512, generator=torch.Generator().manual_seed(0)) // 128).int()
    source = packed.edited(folder, tmp_path / "in", {f"{tiny.DOWN}.weight_g_idx": order})
    scales = tiny.load(folder)[f"{tiny.DOWN}.weight_scale"].float()
    codes = (packed.ours(folder)[f"{tiny.DOWN}.weight"] / scales.repeat_interleave(128, 1)).round()
    assert packed.ours(source)[f"{tiny.DOWN}.weight"].equal(codes * scales[:, order])
    assert packed.errors_by_engine(source)["vllm"] == {"module-unsupported"}
    assert packed.errors_by_engine(convert(source, "w4a16")[0]) == {}


def test_a_config_that_disagrees_with_the_tensors_is_refused(llama, convert, tmp_path):
    folder, _ = convert(llama, "w4a16")
    for key, value, fault in (("group_size", 64, "group size"), ("symmetric", False, "weight_zero_point is missing")):
        groups = {"group_0": {"targets": ["Linear"], "weights": weights_of(folder) | {key: value}}}
        with pytest.raises(quantkit.CheckpointError, match=fault):
            quantkit.inspect(packed.edited(folder, tmp_path / key, config_groups=groups))
    asymmetric, _ = convert(llama, "w4a16", options={"zero_points": True})
    with pytest.raises(quantkit.CheckpointError, match="says that it is symmetric"):
        quantkit.inspect(packed.edited(asymmetric, tmp_path / "zeros", **tiny.quantization_of(folder)))
    with pytest.raises(quantkit.UsageError, match="128, 64 or 32"):
        convert(llama, "w4a16", options={"group": 16})
