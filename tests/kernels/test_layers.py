"""The fused steps of a layer against their references: on the GPU where there is one, else in the interpreter."""

import pytest
import torch

from quantkit.kernels.layers import reference
from tests.support.kernel_cases import BF16, F16, F32, random

pytest.importorskip("triton", reason="Triton is not installed")
from quantkit.kernels.layers import triton_launch
from tests.kernels.test_matmul import DEVICE, instructions  # noqa: F401

pytestmark = [
    pytest.mark.parametrize("dtype", [BF16, F16, F32]),
    pytest.mark.usefixtures("instructions"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def values(*shape, dtype, seed=0):
    return (10 * random((torch.Size(shape[:-1]).numel(), shape[-1]), seed)).view(shape).to(DEVICE, dtype)


def assert_as_reference(name, *arguments):
    """Sums and exponentials differ in float32's last bits, which moves a few 16-bit results by a step or two."""
    found, expected = (getattr(module, name)(*arguments) for module in (triton_launch, reference))
    info = torch.finfo(expected.dtype)
    torch.testing.assert_close(found, expected, rtol=max(2 * info.eps, 1e-5), atol=1e-5, equal_nan=True)
    assert expected.dtype == F32 or (found != expected)[~expected.isnan()].float().mean() < 0.01


@pytest.mark.parametrize("shape", [(2, 19, 3, 96), (3, 2880)])
def test_rms_norm(shape, dtype):
    inputs = values(*shape, dtype=dtype)
    inputs[0], inputs.view(-1)[-1] = 0, torch.nan
    assert_as_reference("rms_norm", inputs, values(shape[-1], dtype=dtype, seed=1), 1e-3)


@pytest.mark.parametrize("angle_windows", [1, 2])
def test_rotate(angle_windows, dtype):
    angles = 100 * values(angle_windows, 11, 80, dtype=F32, seed=1)
    for inputs in values(2, 11, 3, 80, dtype=dtype).transpose(1, 2), values(2, 1, 11, 96, dtype=dtype)[..., :80]:
        assert_as_reference("rotate", inputs, angles.cos().to(dtype), angles.sin().to(dtype))


def test_swiglu(dtype):
    gate_up = values(21, 600, dtype=dtype)
    gate_up[0, :3] = torch.tensor([-200, 200, torch.nan])
    assert_as_reference("swiglu", gate_up)


@pytest.mark.parametrize("float32_router", [False, True])
def test_sum_experts(float32_router, dtype):
    slots = torch.randperm(33, generator=torch.Generator().manual_seed(0)).view(11, 3).to(DEVICE)
    weights = values(11, 3, dtype=F32 if float32_router else dtype, seed=1).softmax(1)
    assert_as_reference("sum_experts", values(33, 300, dtype=dtype), slots, weights)
