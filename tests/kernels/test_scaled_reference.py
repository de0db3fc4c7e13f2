"""The reference implementation against the arithmetic written out block by block, with codes found by search."""

import math

import pytest
import torch

from quantkit.kernels.operand import Operand
from quantkit.kernels.scaled import reference
from tests.support.kernel_cases import F16, FP8, KINDS, TARGETS, awkward, random, same_bytes

FP8_VALUES = torch.arange(127, dtype=torch.uint8).view(FP8).double()


def nearest_fp8(quotient):
    distances = (quotient.abs().double()[..., None] - FP8_VALUES).abs()
    nearest = distances == distances.amin(-1, keepdim=True)
    index = (nearest * (2 - torch.arange(127) % 2)).argmax(-1)  # of two, the even one
    return (index + 128 * quotient.signbit()).to(torch.uint8).view(FP8)


def blocks(shape, block):
    height, width = block.rows or shape[0], block.columns or shape[1]
    for i, top in enumerate(range(0, shape[0], height)):
        for j, left in enumerate(range(0, shape[1], width)):
            yield (i, j), (slice(top, top + height), slice(left, left + width))


def expected_scale(amax, kind):
    fp8 = kind.dtype == FP8
    scale = amax.clamp_min(1e-4 if fp8 and kind.block.columns else 1e-12) / torch.tensor(448.0 if fp8 else 127.0)
    if kind.power_of_two:
        return torch.tensor(2.0 ** math.ceil(math.log2(scale.item())))
    rounded = scale.to(kind.scale_dtype)
    if kind.scale_dtype == F16 and rounded.float() < scale:
        rounded = torch.nextafter(rounded, torch.tensor(math.inf, dtype=F16))
    return rounded.float()


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name in TARGETS if KINDS[name].scale_dtype])
def test_encodes_as_the_formula_says(target):
    kind, values = KINDS[target], awkward()
    out = kind.holding(values)
    for index, where in blocks(values.shape, kind.block):
        scale = expected_scale(values[where].abs().max(), kind)
        assert 0 < out.scales[index].float() == scale
        quotient = values[where] * (1 / scale)
        codes = nearest_fp8(quotient) if kind.dtype == FP8 else quotient.round().clamp(-127, 127).to(torch.int8)
        assert same_bytes(out.values[where], codes)


@pytest.mark.parametrize("source", [name for name in KINDS if KINDS[name].scale_dtype])
def test_decodes_as_one_float32_multiplication(source):
    operand = KINDS[source].holding(awkward())
    decoded = reference.decode(operand)
    for index, where in blocks(operand.shape, operand.block):
        assert same_bytes(decoded[where], operand.values[where].float() * operand.scales[index].float())
    assert not decoded[130].any()


def test_every_fp8_code_decodes_as_torch_casts_it():
    for code in range(256):
        stored = torch.tensor([[code]], dtype=torch.uint8).view(FP8)
        decoded = reference.decode(Operand(stored, torch.ones(1, 1)))
        torch.testing.assert_close(decoded, stored.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS)
def test_reports_the_error_of_what_it_wrote(target):
    values = random((130, 200))
    out = KINDS[target].empty(values.shape)
    error, squares = reference.transcode(Operand(values), out, values.abs().max().item()).sum(0).tolist()
    assert error == pytest.approx((reference.decode(out).double() - values).square().sum().item(), rel=1e-4)
    assert squares == pytest.approx(values.double().square().sum().item(), rel=1e-4)


def test_a_scale_just_above_a_power_of_two_rounds_up():
    exact = torch.tensor([[448.0 / 1024]])
    assert KINDS["ue8m0"].holding(exact).scales.item() == 2.0**-10
    assert KINDS["ue8m0"].holding(torch.nextafter(exact, exact + 1)).scales.item() == 2.0**-9


def test_requantizing_keeps_blocks_whose_scale_is_already_a_power_of_two():
    source = KINDS["ue8m0"].holding(random((256, 256)))
    source.values[:128, :128] = (source.values[:128, :128].float() / 8).to(FP8)  # would fit a smaller scale
    source.scales[1, 1] *= 1.3
    out = KINDS["ue8m0"].empty(source.shape)
    reference.transcode(source, out, None)
    assert same_bytes(out.values[:128], source.values[:128])
    assert torch.equal(out.scales[0], source.scales[0])
    assert math.frexp(out.scales[1, 1].item())[0] == 0.5
