"""NaN or infinity is refused wherever it lies, whether its bytes are copied, widened or encoded."""

import ctypes
import itertools

import gguf
import numpy as np
import pytest
import torch

import quantkit
from quantkit.core.dtypes import DTYPES, torch_dtype
from quantkit.encodings.ggml import BLOCKS, Ggml
from quantkit.executor.finite import all_finite, blocks_are_finite
from quantkit.io.containers.ggml_types import GGML_TYPES
from tests.support import gguf_models, oracles, tiny
from tests.support.ggml_oracle import library

FAULTS = [torch.nan, -torch.inf]
WEIGHT = f"{tiny.DOWN}.weight"


@pytest.fixture
def refused(tmp_path):
    def check(source, name, to, **arguments):
        with pytest.raises(quantkit.CheckpointError) as caught:
            quantkit.convert(source, tmp_path / "out", to, calibrate="none", **arguments)
        [finding] = caught.value.findings
        assert (finding.code, finding.subject) == ("not-finite", name)
        assert not (tmp_path / "out").exists()

    return check


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_bit_patterns_are_judged_as_torch_judges_them(dtype):
    """Try every top byte, with lower bytes that lie at the edges of each type's exponent."""
    size = DTYPES[dtype].itemsize
    below = (0, 1, 0x7F, 0x80, 0x81, 0xEF, 0xF0, 0xF1, 0xFF)
    for top, second, rest in itertools.product(range(2 if dtype == "BOOL" else 256), below, (0, 0xFF)):
        data = torch.tensor([0] * size + ([rest] * 6 + [second, top])[-size:], dtype=torch.uint8)
        values = data.view(torch_dtype(dtype)).to(torch.complex128)
        assert all_finite(data.numpy(), dtype) == values.isfinite().all(), data
        assert all_finite(data.numpy(), dtype, allow_infinity=True) != values.isnan().any(), data


@pytest.mark.slow
@pytest.mark.parametrize("value", FAULTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("leaf", ["A_log", "sinks", "e_score_correction_bias", "layer_scalar", "w1", "minimal.weight"])
def test_a_tensor_of_any_name(tmp_path, refused, leaf, dtype, value):
    name = f"model.layers.0.extra.{leaf}"
    source = tiny.save(tmp_path / "in", tiny.llama() | {name: torch.tensor([1, value], dtype=dtype)})
    refused(source, name, "bf16")


@pytest.mark.parametrize("to", ["bf16", "fp16", "int8"])
def test_masks_and_bounds_may_be_infinite_but_not_nan(tmp_path, convert, refused, to):
    mask = torch.full((4, 4), -torch.inf).triu(1).bfloat16()
    extra = {"model.causal_mask": mask, "model.clip.input_max": torch.tensor(torch.inf)}
    folder, report = convert(tiny.save(tmp_path / "in", tiny.llama() | extra), to)
    assert all(tiny.load(folder)[name].float().equal(tensor.float()) for name, tensor in extra.items())
    assert report.relative_error < 0.02
    mask[0, 0] = torch.nan
    refused(tiny.save(tmp_path / "nan", tiny.llama() | extra), "model.causal_mask", to)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu, torch.bfloat16])
@pytest.mark.parametrize("to", ["fp8-block", "fp8-block:ue8m0", "ct-fp8:block", "bf16"])
def test_a_narrow_scale(tmp_path, refused, dtype, to):
    tensors = tiny.block_fp8(tiny.llama(), power_of_two=True)
    tensors[f"{WEIGHT}_scale_inv"][1, 2] = torch.nan
    for name in [name for name in tensors if name.endswith("_inv")]:
        tensors[name] = tensors[name].to(torch.float8_e8m0fnu if dtype == torch.uint8 else dtype).view(dtype)
    refused(tiny.save(tmp_path / "in", tensors, quantization_config=tiny.BLOCK_FP8), WEIGHT, to)


@pytest.mark.parametrize("to", ["ct-fp8:tensor", "ct-fp8:channel", "fp8-block"])
def test_one_scale_that_is_repeated(llama, tmp_path, convert, refused, to):
    tensors = tiny.load(folder := convert(llama, "ct-fp8:tensor")[0])
    tensors[f"{WEIGHT}_scale"][0] = torch.inf
    refused(tiny.save(tmp_path / "in", tensors, tiny.config_of(folder)), WEIGHT, to)


@pytest.mark.parametrize("to", ["fp8-block", "ct-fp8:channel"])
def test_a_kv_cache_scale(llama8, tmp_path, refused, to):
    scales = {f"model.layers.{layer}.self_attn.{x}_scale": torch.ones(()) for layer in range(2) for x in "kv"}
    scales[name := "model.layers.1.self_attn.v_scale"] = torch.tensor(torch.nan)
    refused(tiny.save(tmp_path / "in", tiny.load(llama8) | scales, tiny.config_of(llama8)), name, to)


@pytest.mark.parametrize(("model", "leaf"), [("llama4", "down_proj"), ("gpt-oss", "gate_up_proj_bias")])
def test_stacked_experts(tmp_path, refused, model, leaf):
    tensors = tiny.load(folder := oracles.generate(model, tmp_path / "model"))
    name = next(name for name in tensors if name.endswith(f"experts.{leaf}"))
    tensors[name].view(-1)[-5] = torch.inf
    refused(tiny.save(tmp_path / "in", tensors, tiny.config_of(folder)), name, "bf16")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return gguf_models.generate("qwen35", tmp_path_factory.mktemp("hybrid"))


def test_an_infinity_that_a_transform_would_hide(hybrid, tmp_path, refused):
    tensors = tiny.load(hybrid)
    tensors[name := "model.layers.0.linear_attn.A_log"][1] = -torch.inf
    refused(tiny.save(tmp_path / "in", tensors, tiny.config_of(hybrid)), name, "gguf:f32")


@pytest.mark.parametrize(
    ("to", "name"), [("gguf:q8_0", "blk.0.ssm_a"), ("gguf:f16", "model.layers.0.linear_attn.A_log")]
)
def test_a_rearranged_gguf_tensor(hybrid, tmp_path, refused, to, name):
    quantkit.convert(hybrid, file := tmp_path / "in.gguf", "gguf:q8_0")
    [tensor] = [each for each in gguf.GGUFReader(file, "r+").tensors if each.name == "blk.0.ssm_a"]
    tensor.data[1] = torch.nan
    refused(file, name, to)


@pytest.mark.slow
@pytest.mark.skipif(library() is None, reason="needs llama-quantize on PATH, with its libggml-base")
@pytest.mark.parametrize("name", [name for name, kind in GGML_TYPES.items() if kind.block_size > 1])
def test_blocks_are_judged_as_ggml_judges_them(name):
    validate, kind = library().ggml_validate_row_data, GGML_TYPES[name]
    validate.argtypes, validate.restype = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t], ctypes.c_bool
    blocks = np.random.default_rng(0).integers(0, 256, (2000, kind.block_bytes), np.uint8)
    expected = [validate(kind.id, block.ctypes.data, kind.block_bytes) for block in blocks]
    assert [blocks_are_finite(block, Ggml(name).packing(BLOCKS)) for block in blocks] == expected
    assert all(expected) == (name == "NVFP4")


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    quantkit.convert(gguf_models.generate("mixtral", folder / "source"), folder / "in.gguf", "gguf:q4_1")
    return folder / "in.gguf"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensor", "name"),
    [
        ("blk.0.attn_q.weight", "model.layers.0.self_attn.q_proj.weight"),
        ("blk.1.ffn_up_exps.weight", "model.layers.1.block_sparse_moe.experts.0.w3.weight"),
    ],
)
@pytest.mark.parametrize("at", [0, 2])
def test_a_copied_gguf_block(blocks, tmp_path, refused, tensor, name, at):
    (file := tmp_path / "in.gguf").write_bytes(blocks.read_bytes())
    [data] = [each.data.reshape(-1, 20) for each in gguf.GGUFReader(file, "r+").tensors if each.name == tensor]
    data[50, at : at + 2].view(np.float16)[:] = np.inf
    refused(file, tensor, "gguf:q4_1")
    for band_bytes in (1000, 1001, 1003, 1004):  # the block starts at byte 1,000
        refused(file, name, "gguf:q4_1", skip=["attn_v"], max_memory=128 * band_bytes)
