"""Quantized inputs and 8-bit matmuls against float32: on the GPU where there is one, else in the interpreter."""

import pytest
import torch

from quantkit.kernels import matmul
from quantkit.kernels.matmul import reference as matmul_reference
from quantkit.kernels.matmul.groups import Groups
from quantkit.kernels.operand import Operand
from quantkit.kernels.scaled import reference
from tests.support.kernel_cases import BF16, F16, F32, FP8, INT8, KINDS, awkward, on, random, same_bytes

pytest.importorskip("triton", reason="Triton is not installed")
from quantkit.kernels.matmul import triton_launch as matmul_launch
from quantkit.kernels.scaled import triton_launch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# numpy warns under the interpreter, on NaN
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

RULES = {  # codes, group size, power of two, static scale
    "fp8 token": (FP8, None, False, None),
    "fp8 group": (FP8, 128, False, None),
    "fp8 group 96": (FP8, 96, False, None),
    "fp8 group ue8m0": (FP8, 64, True, None),
    "fp8 static": (FP8, None, False, 2.0**-11),
    "fp8 windows": (FP8, None, False, [0.001 * (1 + window) for window in range(7)]),
    "int8 token": (INT8, None, False, None),
    "int8 static": (INT8, None, False, 0.003),
}
WEIGHTS = ["block128", "block64", "block32", "e8m0", "group32", "channel", "tensor", "int8", "int8-f16"]


@pytest.fixture(params=["native", "portable"] if DEVICE == "cuda" else ["portable"])
def instructions(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(triton_launch, "has_fp8_instructions", lambda device: False)


def quantized_by_both(values, rule):
    codes, group_size, power_of_two, scale = RULES[rule]
    scale = None if scale is None else torch.tensor(scale)
    expected = matmul.quantize_inputs(values, codes, group_size, power_of_two, scale)
    found = on(DEVICE, expected._replace(values=torch.zeros_like(expected.values), scales=expected.scales * 0))
    matmul_launch.quantize_inputs(values.to(DEVICE), found, None if scale is None else scale.to(DEVICE))
    return found, expected


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("rule", RULES)
def test_inputs_get_the_same_bytes_as_on_the_cpu(rule, dtype, instructions):
    found, expected = quantized_by_both(awkward()[60:137].to(dtype), rule)
    assert same_bytes(found.scales, expected.scales)
    assert same_bytes(found.values, expected.values)


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [576, 4096, 14336, 53248])
@pytest.mark.parametrize("rule", ["fp8 token", "fp8 group", "int8 token"])
def test_inputs_of_real_widths(rule, columns):
    found, expected = quantized_by_both(random((67, columns)).to(BF16), rule)
    assert same_bytes(found.scales, expected.scales)
    assert same_bytes(found.values, expected.values)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("rule", RULES)
def test_a_value_that_is_not_finite_is_never_rounded_away(rule, value):
    values = random((7, 256))
    values[1, 200] = value
    for operand in quantized_by_both(values, rule):
        assert operand.scales.isfinite().all(1).tolist() == [True, False, *[True] * 5]


def operands(kind, tokens, rows, columns):
    weights = KINDS[kind].holding(random((rows, columns), 1))
    inputs = matmul.quantize_inputs(random((tokens, columns), 2), weights.values.dtype, weights.block.columns, False)
    return on(DEVICE, inputs), on(DEVICE, weights)


def assert_close_to_float32(found, inputs, weights):
    """Compare each element relative to the size of its terms, so that small rows count as much as large ones."""
    a, b = (reference.decode(on("cpu", each)) for each in (inputs, weights))
    size = a.norm(dim=1)[:, None] * b.norm(dim=1) / a.shape[1] ** 0.5
    accumulation = 3e-3 if DEVICE == "cuda" and inputs.values.dtype == FP8 else 1e-5
    expected = a @ b.T
    rounding = expected.abs() * torch.finfo(found.dtype).eps + 1e-7 * (found.dtype == F16)
    assert ((found.cpu().float() - expected).abs() <= accumulation * size + rounding).all()


@pytest.mark.parametrize(("shape", "dtype"), [((130, 200, 400), F32), ((1, 70, 256), BF16), ((5, 33, 100), F16)])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_triton_matmul_on_ragged_shapes(kind, shape, dtype, instructions):
    inputs, weights = operands(kind, *shape)
    assert_close_to_float32(matmul_launch.triton_matmul(inputs, weights, dtype), inputs, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1300, 1536, 4096), (4, 128, 512), (257, 576, 1536), (1, 1024, 14336)])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_each_matmul_that_the_runner_picks(kind, shape):
    inputs, weights = operands(kind, *shape)
    result = matmul.scaled_matmul(inputs, weights, BF16)
    assert_close_to_float32(result.values, inputs, weights)
    if torch.cuda.get_device_capability() == (9, 0) and shape[0] == 1300:
        by_torch = kind in ("block128", "e8m0", "channel", "tensor")
        assert result.kernel == ("torch fp8" if by_torch else "triton int8" if "int8" in kind else "triton fp8")


def test_pairs_with_no_kernel_are_left_to_decoding():
    inputs, _ = operands("channel", 4, 96, 96)
    assert matmul_launch.matmul(inputs, on(DEVICE, KINDS["block96"].holding(random((96, 96)))), BF16) is None
    assert matmul_launch.matmul(inputs, operands("int8", 4, 96, 96)[1], BF16) is None
    assert matmul.scaled_matmul(on("cpu", inputs), Operand(torch.ones(4, 96)), F32) is None


def grouped_operands(kind, counts, rows, columns, gathered):
    """Return inputs, stacked weights, and groups in which expert e has counts[e] slots."""
    experts = [KINDS[kind].holding(random((rows, columns), seed)) for seed in range(len(counts))]
    codes = experts[0].values.dtype
    inputs = random((29 if gathered else sum(counts), columns), 99)
    if experts[0].scales is None:
        inputs, scales = Operand(inputs.to(codes)), None
    else:
        inputs = matmul.quantize_inputs(inputs, codes, experts[0].block.columns, False)
        scales = torch.stack([each.scales for each in experts])
    weights = experts[0]._replace(values=torch.stack([each.values for each in experts]), scales=scales)
    sources = torch.arange(sum(counts)) * 7 % 29 if gathered else None
    return inputs, weights, Groups(torch.tensor([0, *counts]).cumsum(0).int(), sources)


def assert_grouped_as_reference(inputs, weights, groups, out):
    expected = torch.full(out.shape, torch.nan)
    matmul_reference.grouped_matmul(inputs, weights, groups, expected)
    moved = Groups(*(each if each is None else each.to(DEVICE) for each in groups))
    kernel = matmul_launch.grouped_matmul(on(DEVICE, inputs), on(DEVICE, weights), moved, out.fill_(torch.nan))
    found, written = out.cpu().float(), ~expected[:, 0].isnan()
    assert found[~written].isnan().all()
    accumulation = 2e-3 if DEVICE == "cuda" and inputs.values.dtype == FP8 else 1e-5
    errors = (found - expected)[written].norm(dim=1) / expected[written].norm(dim=1)
    assert errors.max() < accumulation + torch.finfo(out.dtype).eps
    return kernel


@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize("kind", [*WEIGHTS, "fp16", "fp32", pytest.param("bf16", marks=pytest.mark.gpu)])
def test_grouped_matmul_with_empty_and_ragged_experts(kind, gathered, instructions):
    counts, columns = ([0, 131, 0, 0, 64, 1, 0], 160) if gathered else ([3, 0, 1], 256)
    wide = torch.zeros(sum(counts), 2 * 136, device=DEVICE, dtype=BF16 if gathered else F32)
    out, rest = (wide[:, :136], wide[:, 136:]) if gathered else (wide[:, 1::2], wide[:, ::2])
    kernel = assert_grouped_as_reference(*grouped_operands(kind, counts, 136, columns, gathered), out)
    assert kernel == "triton grouped " + (kind[:4] if kind[:4] in ("int8", "fp16", "fp32", "bf16") else "fp8")
    assert not rest.any()


def test_grouped_matmul_on_some_of_the_experts():
    inputs, weights, groups = grouped_operands("fp32", [200, 5, 130, 9], 40, 64, True)
    some = weights._replace(values=weights.values[1:3]), groups._replace(offsets=groups.offsets[1:4])
    assert_grouped_as_reference(inputs, *some, torch.empty(344, 40, device=DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["block128", "channel", "int8", "bf16"])
def test_grouped_matmul_with_many_experts(kind):
    counts = [expert * 37 % 301 * (expert % 5 > 0) for expert in range(160)]
    out = torch.empty(sum(counts), 256, device=DEVICE, dtype=BF16)
    assert_grouped_as_reference(*grouped_operands(kind, counts, 256, 2048, True), out)
