"""A zero scale over codes that are not zero is refused, except where a quantizer's underflow leaves one."""

import pytest
import torch

import quantkit
from tests.support import tiny
from tests.support.validating import changed, found

WEIGHT, SCALE = f"{tiny.DOWN}.weight", f"{tiny.DOWN}.weight_scale"
PLUGINS = {"w4a16": "quantkit_int4", "nvfp4": "quantkit_microscaling", "mxfp4": "quantkit_microscaling"}


@pytest.fixture
def quantized(llama, convert):
    def make(to, source=llama):
        pytest.importorskip(PLUGINS.get(to.partition(":")[0], "quantkit"))
        return convert(source, to)[0]

    return make


def with_value(source, folder, name, index, value):
    tensor = tiny.load(source)[name]
    values = tensor.float()
    values[index] = value
    return changed(source, folder, {name: values.to(tensor.dtype)})


def assert_refused(convert, source, *targets, code="zero-scale"):
    for to in targets:
        with pytest.raises(quantkit.CheckpointError, match=WEIGHT) as caught:
            convert(source, to, max_memory="2MB")
        assert [each.code for each in caught.value.findings] == [code]
    assert found(source, deep=True)[code] == [WEIGHT]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "leaf", "index", "zero"),
    [
        ("fp8-block", "_inv", (1, 3), 0.0),
        ("ct-fp8:channel", "", 200, -0.0),
        ("ct-fp8:tensor", "", 0, 0.0),
        ("w4a16", "", (255, 2), 0.0),
        ("nvfp4", "", (9, 30), 0.0),
    ],
)
def test_it_is_refused_whether_the_weight_is_copied_or_decoded(quantized, tmp_path, convert, format, leaf, index, zero):
    source = with_value(quantized(format), tmp_path / "in", SCALE + leaf, index, zero)
    assert_refused(convert, source, format, "bf16", "fp8-block", "gguf:q8_0")


def test_the_message_names_the_row_and_a_block_of_zeros_is_accepted(llama8, tmp_path, convert):
    source = with_value(llama8, tmp_path / "in", f"{SCALE}_inv", (1, 3), 0.0)
    with pytest.raises(quantkit.CheckpointError, match=r"in row 128,.* --allow zero-scale"):
        convert(source, "fp8-block")
    folder, _ = convert(source, "fp32", allow=["zero-scale"])
    tiny.assert_same(tiny.load(folder), tiny.dequantized(source))
    blank = with_value(source, tmp_path / "blank", WEIGHT, (slice(128, None), slice(384, None)), -0.0)
    tiny.assert_same(tiny.load(convert(blank, "fp32")[0]), tiny.dequantized(blank))
    assert found(convert(blank, "fp8-block")[0], deep=True) == {}


def test_scales_that_are_widened(llama8, tmp_path, convert):
    scales = tiny.load(llama8)[f"{SCALE}_inv"].bfloat16().index_fill(1, torch.tensor([2]), 0)
    assert_refused(convert, changed(llama8, tmp_path / "in", {f"{SCALE}_inv": scales}), "fp8-block")


@pytest.mark.slow
@pytest.mark.parametrize(("value", "code"), [(0.0, "zero-scale"), (torch.inf, "not-finite")])
def test_a_global_scale_that_divides(quantized, tmp_path, convert, value, code):
    source = with_value(quantized("nvfp4"), tmp_path / "in", f"{tiny.DOWN}.weight_global_scale", 0, value)
    assert_refused(convert, source, "nvfp4", "bf16", code=code)


def test_codes_that_a_division_by_the_underflowed_scale_saturated(llama8, tmp_path, convert):
    source = with_value(llama8, tmp_path / "zero", f"{SCALE}_inv", (0, 0), 0.0)
    source = with_value(source, tmp_path / "in", WEIGHT, (slice(128), slice(128)), tiny.randn(128, 128).sign() * 448.0)
    tiny.assert_same(tiny.load(convert(source, "fp32")[0]), tiny.dequantized(source))


def gptq(llama, folder, edit):
    pytest.importorskip("quantkit_int4")
    codes = torch.randint(-(2**31), 2**31, (64, 256), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    scales = torch.full((4, 256), 0.01, dtype=torch.float16)
    edit(scales, codes)
    parts = {"qweight": codes, "scales": scales, "qzeros": torch.full((4, 32), 0x77777777, dtype=torch.int32)}
    tensors = {WEIGHT: None} | {f"{tiny.DOWN}.{key}": part for key, part in parts.items()}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    return changed(llama, folder, tensors, quantization_config=config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "damaged"),
    [
        (lambda scales, codes: scales[1, 7:9].zero_(), True),
        (lambda scales, codes: scales.zero_(), True),
        (lambda scales, codes: (scales[1, 7].zero_(), codes[16:32, 7].fill_(-0x77777778)), False),  # the zero point
        (lambda scales, codes: scales[:, 7].zero_(), False),  # a row of tiny weights
        (lambda scales, codes: (scales[1, 7].zero_(), scales[2, 7].fill_(2e-7)), False),
        (lambda scales, codes: scales[1].neg_(), False),  # as auto-round writes them
    ],
)
def test_float16_scales_can_underflow(llama, tmp_path, convert, edit, damaged):
    source = gptq(llama, tmp_path / "in", edit)
    if damaged:
        assert_refused(convert, source, "fp16", "w4a16")
    else:
        assert tiny.load(convert(source, "fp32")[0])[WEIGHT].any()
        assert "zero-scale" not in found(source, deep=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("to", ["fp8-block:ue8m0", "ct-fp8", "w4a16", "nvfp4", "mxfp4", "gguf:q8_0", "gguf:q4_k_m"])
def test_our_own_outputs_of_tiny_weights_are_accepted(quantized, tmp_path, convert, to, dtype):
    tensors = tiny.llama()
    tensors[WEIGHT] *= torch.tensor([1, 0, 1e-5, 1e-36], dtype=torch.bfloat16).repeat_interleave(128)
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    output = quantized(to, tiny.save(tmp_path / "in", tensors, torch_dtype=str(dtype).removeprefix("torch.")))
    assert "zero-scale" not in found(output, deep=True)
    assert tiny.load(convert(output, "fp32")[0])[WEIGHT][:, :128].any()
