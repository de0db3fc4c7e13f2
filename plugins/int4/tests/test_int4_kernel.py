"""The search against plain rounding, and Triton against the reference: on a GPU, or in its interpreter."""

import pytest
import torch

pytest.importorskip("quantkit_int4")

from quantkit_int4 import cpu_kernels, search
from quantkit_int4.grouped import unpack_columns, unpack_rows

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def hard_groups(size):
    values = torch.randn(45, 384, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 3, 45)[:, None]
    values[0], values[1], values[2], values[3] = 0, values[40].abs(), -values[41].abs(), 0.25
    values[4] = (torch.arange(384) % 31 - 15) / 2  # ties under the default scale
    return values.view(45, -1, size)


def chosen_by(choose, groups, dtype, symmetric, importance):
    steps, zeros = search.candidates(groups, dtype, symmetric)
    words = groups.new_full((len(groups), groups[0].numel() // 8), -1, dtype=torch.int32)
    chosen = choose(groups, steps, zeros, importance, words)
    step, zero = (each.gather(0, chosen[None])[0].cpu()[..., None] for each in (steps, zeros))
    return unpack_columns(words.cpu()).view(groups.shape), step, zero


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_codes_are_the_nearest_under_a_scale_that_the_dtype_holds(symmetric, dtype):
    groups = hard_groups(64)
    codes, step, zero = chosen_by(search.reference, groups, dtype, symmetric, None)
    assert step.to(dtype).float().equal(step) and (step > 0).all()
    nearest = (groups[..., None] - ((torch.arange(16) - zero) * step)[:, :, None]).abs().amin(3)
    assert (((codes - zero) * step - groups).abs() <= nearest + 1e-5 * step).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("size", "weighted"), [(32, False), (64, True), (128, False)])
def test_triton_searches_as_the_reference_does(symmetric, size, weighted):
    pytest.importorskip("triton")
    from quantkit_int4.triton_kernel import choose

    groups = hard_groups(size)
    importance = torch.rand(384, generator=torch.Generator().manual_seed(1)) ** 4 if weighted else None
    expected = chosen_by(search.reference, groups, torch.bfloat16, symmetric, importance)
    found = chosen_by(choose, groups.to(DEVICE), torch.bfloat16, symmetric, importance.to(DEVICE) if weighted else None)
    same = (found[1] == expected[1])[..., 0]
    assert same.float().mean() > 0.98  # sums in another order break near ties differently
    assert found[0][same].equal(expected[0][same]) and found[2][same].equal(expected[2][same])


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("size", "weighted", "dtype"), [(32, False, "F16"), (64, True, "F32"), (384, False, "BF16")])
def test_the_compiled_kernels_search_as_the_reference_does(symmetric, size, weighted, dtype):
    groups = hard_groups(size)[:40]
    importance = torch.rand(384, generator=torch.Generator().manual_seed(1)) ** 4 if weighted else None
    kind = {"F16": torch.float16, "F32": torch.float32, "BF16": torch.bfloat16}[dtype]
    codes, step, zero = chosen_by(search.reference, groups, kind, symmetric, importance)
    words, scales = torch.full((40, 48), -1, dtype=torch.int32), torch.ones(groups.shape[:2], dtype=kind)
    zeros = torch.full((5, 384 // size), -1, dtype=torch.int32)
    arrays = (
        words.numpy(),
        (scales.view(torch.uint16) if dtype == "BF16" else scales).numpy(),
        None if symmetric else zeros.numpy(),
    )
    sums = cpu_kernels.encode(groups.flatten(1).numpy(), *arrays, dtype, importance.numpy() if weighted else None)
    same = scales.float() == step[..., 0]
    assert same.float().mean() > 0.98
    assert unpack_columns(words).view(groups.shape)[same].equal(codes[same])
    decoded = torch.from_numpy(cpu_kernels.decode(*arrays)).view(groups.shape)
    assert decoded[same].equal(((codes - zero) * step)[same])
    assert symmetric or unpack_rows(zeros)[same].equal(zero[..., 0][same].byte())
    assert sums == pytest.approx([float((decoded - groups).square().sum()), float(groups.square().sum())], rel=1e-4)
