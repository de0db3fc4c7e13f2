"""The reference against the formats' definitions, and Triton against the reference: on a GPU or in the interpreter."""

import pytest
import torch

pytest.importorskip("quantkit_microscaling")

from quantkit_microscaling import cpu_kernels, reference
from quantkit_microscaling.grids import E2M1, E4M3, MXFP4, MXFP8, NVFP4, Groups, global_scale

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
grids = pytest.mark.parametrize("grid", [MXFP8, MXFP4, NVFP4], ids=lambda grid: grid.name)


@pytest.fixture
def triton_kernels():
    pytest.importorskip("triton")
    from quantkit_microscaling import triton_kernels

    return triton_kernels


def hard_values(rows=37, columns=192):
    """Groups of every size, zeros, and rows of all the elements and the ties between them."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(rows, columns, generator=generator) * torch.logspace(-9, 0, rows)[:, None]
    values[0], values[1, :40], values[2] = 0, -0.0, 1e-42
    values[3] = (torch.arange(columns) % 32 - 16) / 4
    values[4] = torch.tensor([448.0, 432, 17, 2**-10, 3 * 2**-10, -(2**-9), 1.0625, 1.1875]).repeat(columns // 8) / 256
    return values


def encoded(kernels, values, grid, importance=None):
    rows, columns = values.shape
    codes, scales = (
        values.new_full((rows, width), 0xA5, dtype=torch.uint8)
        for width in (columns * grid.element.bits // 8, columns // grid.group)
    )
    tensor_scale = values.new_tensor([global_scale(float(values.abs().max()))]) if grid.two_level else None
    kernels.encode(values, out := Groups(grid, codes, scales, tensor_scale), importance)
    return out


def moved(groups, device):
    return Groups(*(each.to(device) if isinstance(each, torch.Tensor) else each for each in groups))


def test_the_elements_have_their_published_values():
    assert reference.values_by_code(E2M1).tolist()[:8] == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    expected = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(reference.values_by_code(E4M3), expected, rtol=0, atol=0, equal_nan=True)


@grids
def test_each_code_is_the_nearest_and_ties_go_to_even(grid):
    values = hard_values()
    out = encoded(reference, values, grid)
    steps = reference.steps_of(out.scales, out).repeat_interleave(grid.group, 1)
    levels = reference.values_by_code(grid.element)[: 1 << grid.element.bits - 1].nan_to_num(torch.inf).double()
    distances = ((values * steps.reciprocal()).abs().double()[..., None] - levels).abs()
    nearest = (distances * (1 + 1e-12 * (torch.arange(len(levels)) % 2).double())).argmin(2)
    assert reference.decode(out).equal(levels[nearest].float().copysign(values) * steps)


@grids
def test_the_search_never_loses_to_the_default_scale(grid):
    values = hard_values()
    searched, default = (
        (reference.decode(encoded(reference, values, each)) - values).double().square().view(-1, grid.group).sum(1)
        for each in (grid, grid._replace(offsets=(0,)))
    )
    assert (searched <= default * (1 + 1e-5)).all()


@grids
@pytest.mark.parametrize("size", [1, 1e30])
def test_triton_gives_the_reference_bytes_without_a_search(triton_kernels, grid, size):
    values, grid = hard_values() * size, grid._replace(offsets=(0,))
    found, expected = moved(encoded(triton_kernels, values.to(DEVICE), grid), "cpu"), encoded(reference, values, grid)
    assert found.scales.equal(expected.scales)
    assert found.codes.equal(expected.codes)


@grids
@pytest.mark.parametrize("weighted", [False, True])
def test_triton_searches_as_the_reference_does(triton_kernels, grid, weighted):
    values = torch.cat([hard_values(), torch.randn(64, 192, generator=torch.Generator().manual_seed(1))])
    importance = torch.rand(192, generator=torch.Generator().manual_seed(2)) ** 4 if weighted else None
    on_device = values.to(DEVICE), grid, None if importance is None else importance.to(DEVICE)
    found, expected = moved(encoded(triton_kernels, *on_device), "cpu"), encoded(reference, values, grid, importance)
    same = found.scales == expected.scales
    assert same.float().mean() > 0.99  # sums in another order break near ties differently
    assert found.codes.view(*same.shape, -1)[same].equal(expected.codes.view(*same.shape, -1)[same])


@grids
@pytest.mark.parametrize("divides", [True, False])
def test_triton_decodes_every_code_under_every_scale(triton_kernels, grid, divides):
    width = 256 * 8 // grid.element.bits // grid.group
    codes, scales = torch.arange(256).repeat(256, 1).byte(), torch.arange(256)[:, None].repeat(1, width).byte()
    groups = Groups(grid, codes, scales, torch.tensor([1234.567]) if grid.two_level else None, divides)
    found = triton_kernels.decode(moved(groups, DEVICE)).cpu()
    torch.testing.assert_close(found, reference.decode(groups), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(triton_kernels):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of GPU memory")
    values = torch.randn(8, 4096, device="cuda").repeat((1 << 16) + 1, 1)
    out = encoded(triton_kernels, values, NVFP4)
    assert out.codes[-8:].equal(out.codes[:8])
    del values
    decoded = triton_kernels.decode(out)
    assert decoded[-8:].equal(decoded[:8]) and decoded[:8].any()


@grids
@pytest.mark.parametrize("weighted", [False, True])
def test_the_compiled_kernels_compute_what_the_reference_does(grid, weighted):
    values = hard_values()
    importance = torch.rand(values.shape[1], generator=torch.Generator().manual_seed(1)) ** 4 if weighted else None
    expected, found = (encoded(reference, values, grid, importance) for _ in range(2))
    arrays = [
        None if each is None else each.numpy()
        for each in (found.codes.fill_(1), found.scales.fill_(1), found.tensor_scale, importance)
    ]
    sums = cpu_kernels.encode(values.numpy(), grid, *arrays)
    decoded = reference.decode(found)
    assert (decoded == reference.decode(expected)).float().mean() > 0.99  # sums in another order break near ties
    assert len(grid.offsets) > 1 or (found.codes.equal(expected.codes) and found.scales.equal(expected.scales))
    assert sums == pytest.approx([float((decoded - values).square().sum()), float(values.square().sum())], rel=1e-4)
    for divides in (True, False):
        ours = torch.from_numpy(cpu_kernels.decode(grid, *arrays[:3], divides))
        assert ours.equal(reference.decode(found._replace(divides=divides)))
