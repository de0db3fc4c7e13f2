"""The affine search on a GPU. It computes what the CPU's kernel does, with its sums in another order."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.api import run_kernel
from quantkit_mlx.search import EMPHASIS, STRETCHES, Grid

_ELEMENTS = 2048  # for each program
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to an integer, ties to even
_TINY = tl.constexpr(1e-30)


def choose(kind: Grid, rows: Tensor, importance: Tensor | None, scales: Tensor, biases: Tensor) -> None:
    columns = rows.new_ones(kind.group) if importance is None else importance.contiguous()
    tensors, tile = (rows, columns, _stretches(rows.device), scales, biases), _ELEMENTS // kind.group
    numbers = scales.numel(), len(columns) // kind.group, 2.0**kind.bits - 1, EMPHASIS
    run_kernel(_choose_affine, triton.cdiv(scales.numel(), tile), *tensors, *numbers, len(STRETCHES), kind.group, tile)


@cache
def _stretches(device: torch.device) -> Tensor:
    return torch.tensor(STRETCHES, device=device)


@triton.jit(do_not_specialize=["count", "groups_in_row"])
def _choose_affine(
    values: tl.tensor,
    importance: tl.tensor,
    stretches: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    count: tl.tensor,
    groups_in_row: tl.tensor,
    top: tl.tensor,
    emphasis: tl.tensor,
    CANDIDATES: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    group, lane = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), count - 1), tl.arange(0, SIZE)
    x = tl.load(values + group[:, None] * SIZE + lane[None, :])
    w = tl.load(importance + (group % groups_in_row)[:, None] * SIZE + lane[None, :])
    low, high = tl.minimum(tl.min(x, 1), 0.0), tl.maximum(tl.max(x, 1), 0.0)
    inverse = 1.0 / tl.maximum(high - low, _TINY)
    x, middle = x * inverse[:, None], (low + high) * 0.5 * inverse
    gain = emphasis * SIZE / (tl.sum(x * x, 1) + _TINY)
    w = tl.maximum(w / tl.maximum(tl.max(w, 1), _TINY)[:, None], 1e-6) * (x * x * gain[:, None] + 1.0)
    least, best_step, best_zero = tl.full((TILE,), float("inf"), tl.float32), tl.zeros_like(low), tl.zeros_like(low)
    for candidate in range(CANDIDATES):
        steps = top + tl.load(stretches + candidate)
        zero = (tl.minimum(tl.maximum(0.5 * top - middle * steps, 0.0), top) + _ROUNDER) - _ROUNDER
        q = (tl.minimum(tl.maximum(x * steps, -zero[:, None]), top - zero[:, None]) + _ROUNDER) - _ROUNDER
        e = x * steps - q
        sum_eq = tl.sum(w * e * q, 1)
        slope = sum_eq / tl.maximum(tl.sum(w * q * q, 1), _TINY)
        cost = (tl.sum(w * e * e, 1) - slope * sum_eq) / (steps * steps)
        best_step = tl.where(cost < least, (1.0 + slope) / steps, best_step)
        best_zero, least = tl.where(cost < least, zero, best_zero), tl.minimum(cost, least)
    scale = (best_step * (high - low)).to(scales.dtype.element_ty)
    tl.store(scales + group, scale)
    tl.store(biases + group, (0.0 - scale.to(tl.float32) * best_zero).to(biases.dtype.element_ty))
