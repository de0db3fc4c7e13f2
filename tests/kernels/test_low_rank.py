"""The low-rank update, against float64."""

import pytest
import torch

from quantkit.kernels.low_rank import cpu_kernel


def on_cpu(weights, left, right, scaling):
    arrays = weights.view(torch.uint16).numpy(), left.numpy(), right.numpy()
    return torch.from_numpy(cpu_kernel.add_low_rank(*arrays, scaling))


def with_triton(weights, left, right, scaling):
    pytest.importorskip("triton", reason="Triton is not installed")
    from quantkit.kernels.low_rank import triton_kernel

    device = "cuda" if torch.cuda.is_available() else "cpu"
    return triton_kernel.add_low_rank(weights.to(device), left.to(device), right.to(device), scaling).cpu()


@pytest.mark.parametrize(("rows", "columns", "rank"), [(1, 5, 1), (37, 100, 19), (130, 128, 64)])
@pytest.mark.parametrize("add", [on_cpu, pytest.param(with_triton, marks=pytest.mark.slow)])
def test_the_sum_is_right_and_does_not_depend_on_the_band(add, rows, columns, rank):
    torch.manual_seed(0)
    weights, left, right = torch.randn(rows, columns).bfloat16(), torch.randn(rows, rank), torch.randn(rank, columns)
    found = add(weights, left, right, 0.3)
    expected = weights.double() + 0.3 * left.double() @ right.double()
    torch.testing.assert_close(found, expected.float(), atol=1e-5, rtol=1e-6)
    if add is on_cpu or torch.cuda.is_available():  # Triton's interpreter multiplies with a BLAS
        assert torch.equal(add(weights[rows // 2 :], left[rows // 2 :].clone(), right, 0.3), found[rows // 2 :])
