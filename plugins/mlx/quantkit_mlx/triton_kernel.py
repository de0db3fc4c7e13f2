"""The affine search on a GPU. It computes what the CPU's kernel does, with its sums in another order."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.api import run_kernel
from quantkit_mlx.encodings import EMPHASIS, STRETCHES, Affine

_ELEMENTS = 2048  # for each program
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to an integer, ties to even
_TINY = tl.constexpr(1e-30)


def choose(kind: Affine, rows: Tensor, importance: Tensor | None, scales: Tensor, biases: Tensor) -> None:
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
    low, high = tl.min(x, 1), tl.max(x, 1)
    relative = x / tl.maximum(tl.maximum(high, -low), _TINY)[:, None]
    gain = emphasis * SIZE / (tl.sum(relative * relative, 1) + _TINY)
    w = tl.maximum(w / tl.maximum(tl.max(w, 1), _TINY)[:, None], 1e-6) * (relative * relative * gain[:, None] + 1.0)
    middle, span = low * 0.5 + high * 0.5, high - low
    x = (x - middle[:, None]) / tl.maximum(span, _TINY)[:, None]
    sum_w = tl.sum(w, 1)
    mean_x = tl.sum(w * x, 1) / sum_w
    least, best_step, best_mean = tl.full((TILE,), float("inf"), tl.float32), tl.zeros_like(low), tl.zeros_like(low)
    for candidate in range(CANDIDATES):
        steps = top + tl.load(stretches + candidate)
        q = (tl.minimum(tl.maximum(x * steps + 0.5 * top, 0.0), top) + _ROUNDER) - _ROUNDER - 0.5 * top
        e = x * steps - q
        sum_e = tl.sum(w * e, 1)
        mean_q = mean_x * steps - sum_e / sum_w
        covariance = tl.sum(w * e * q, 1) - sum_e * mean_q
        slope = covariance / tl.maximum(tl.sum(w * q * q, 1) - sum_w * mean_q * mean_q, 1e-6)
        cost = (tl.sum(w * e * e, 1) - sum_e * sum_e / sum_w - slope * covariance) / (steps * steps)
        best_step = tl.where(cost < least, (1.0 + slope) / steps, best_step)
        best_mean, least = tl.where(cost < least, mean_q + 0.5 * top, best_mean), tl.minimum(cost, least)
    scale = (best_step * span).to(scales.dtype.element_ty)
    tl.store(scales + group, scale)
    tl.store(biases + group, (mean_x * span + middle - scale.to(tl.float32) * best_mean).to(biases.dtype.element_ty))
