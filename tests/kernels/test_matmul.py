"""Quantized inputs and 8-bit matmuls against float32: on the GPU where there is one, else in the interpreter."""

import pytest
import torch

from quantkit.kernels import matmul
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
