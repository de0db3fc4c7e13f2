"""`int8:w8a16` against compressed-tensors and transformers, and to and from `int8`."""

import pytest
import torch
from compressed_tensors.compressors import pack_to_int32

import quantkit
from tests.support import oracles, packed, tiny


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "deepseek", "llava"])
def test_transformers_loads_the_same_weights_and_rounds_no_activations(name, tmp_path, convert, without_plugins):
    folder, report = convert(oracles.generate(name, tmp_path / "in", lively=True), "int8:w8a16")
    assert 0 < report.relative_error < 0.012
    assert (quantkit.inspect(folder).format, packed.errors_by_engine(folder)) == ("int8:w8a16", {})
    packed.assert_decoded_alike(folder)
    packed.assert_loads_exactly(folder, tmp_path / "plain", runs_alike=True)


def test_it_holds_the_codes_of_plain_int8_and_takes_them_without_loss(llama, convert):
    plain, (folder, _) = convert(llama, "int8", calibrate="none")[0], convert(llama, "int8:w8a16")
    words = tiny.load(folder)[f"{tiny.DOWN}.weight_packed"]
    assert words.equal(pack_to_int32(tiny.load(plain)[f"{tiny.DOWN}.weight"], 8))
    repacked, report = convert(plain, "int8:w8a16")
    assert all(change.copied for change in report.changes)
    tiny.assert_same(tiny.load(repacked), tiny.load(folder))


@pytest.mark.slow
def test_scales_for_groups_of_columns_are_read(llama, tmp_path, convert):
    folder, _ = convert(llama, "int8:w8a16")
    groups, tensors = tiny.quantization_of(folder)["config_groups"], tiny.load(folder)
    groups["group_0"]["weights"] |= {"strategy": "group", "group_size": 128}
    scales = {
        name: scale * torch.arange(1, 1 + tensors[name.replace("scale", "shape")][1] // 128)
        for name, scale in tensors.items()
        if name.endswith("weight_scale")
    }
    packed.assert_decoded_alike(packed.edited(folder, tmp_path / "in", scales, config_groups=groups))
