"""Spellings of FP8 configs that published checkpoints have, and folders whose weights are rotated."""

import pytest
import torch

import quantkit
from tests.support import packed, tiny
from tests.support.validating import changed

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


@pytest.mark.parametrize(("size", "stated"), [(128, {}), (128, {"weight_block_size": None}), (64, {})])
def test_block_scales_without_a_block_size(tmp_path, size, stated):
    tensors = tiny.block_fp8(tiny.llama(), size=size)
    clean = tiny.save(tmp_path / "clean", tensors, quantization_config=FP8 | {"weight_block_size": [size, size]})
    source = tiny.save(tmp_path / "in", tensors, quantization_config=FP8 | stated)
    tiny.assert_same(packed.ours(source), tiny.dequantized(clean))
    assert any("weight_block_size" in each.message for each in quantkit.validate(source, engine="vllm").findings)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_one_scale_for_each_tensor_under_the_names_of_transformers(tmp_path, shape):
    tensors = tiny.tensor_fp8(tiny.llama(), "weight_scale_inv", shape)
    inputs = {
        name.replace("weight_scale_inv", "activation_scale"): torch.tensor(0.1) for name in tensors if "_inv" in name
    }
    config = FP8 | {"activation_scheme": "Static", "weight_block_size": None}
    source = tiny.save(tmp_path / "in", tensors | inputs, quantization_config=config)
    assert packed.ours(source)[f"{tiny.DOWN}.weight"].equal(tiny.dequantized(source)[f"{tiny.DOWN}.weight"])


def test_fbgemm_and_modelopts_blocks(llama, llama8, convert, tmp_path):
    by_row, _ = convert(llama, "ct-fp8")
    fbgemm = tiny.save(tmp_path / "a", tiny.load(by_row), quantization_config={"quant_method": "fbgemm_fp8"})
    tiny.assert_same(packed.ours(fbgemm), tiny.dequantized(by_row))
    tensors = {
        name.removesuffix("_inv"): each[:, None, :, None] if "_inv" in name else each
        for name, each in tiny.load(llama8).items()
    }
    blocks = tiny.save(
        tmp_path / "b", tensors, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}
    )
    tiny.assert_same(packed.ours(blocks), tiny.dequantized(llama8))


def test_a_sparsity_config_that_says_dense(llama, convert, tmp_path):
    clean, _ = convert(llama, "ct-fp8")
    sparsity = {"format": "dense", "sparsity_structure": "unstructured", "global_sparsity": 0.1, "targets": ["Linear"]}
    source = packed.edited(clean, tmp_path / "in", sparsity_config=sparsity, transform_config={"config_groups": {}})
    tiny.assert_same(tiny.load(repaired := convert(source, "ct-fp8")[0]), tiny.load(clean))
    assert (packed.errors_by_engine(source), packed.errors_by_engine(repaired)) == ({"vllm": {"config-rejected"}}, {})
    with pytest.raises(quantkit.CheckpointError, match="sparsity_config whose format is not dense"):
        convert(packed.edited(clean, tmp_path / "bitmask", sparsity_config={"format": "sparse-24-bitmask"}), "bf16")


@pytest.mark.parametrize("to", ["bf16", "gguf"])
@pytest.mark.parametrize("place", ["hadamard_packing.json", "hadamard_packing", "hadamard_config"])
def test_rotated_weights_are_refused(llama, tmp_path, place, to):
    source = changed(llama, tmp_path / "in", **{} if "." in place else {place: {"block_size": 128}})
    if "." in place:
        (source / place).write_text('{"kind": "hadamard-weight-fold"}')
    with pytest.raises(quantkit.CheckpointError, match=f"{place}, so its weights are rotated"):
        quantkit.convert(source, tmp_path / "out", to)
