"""`search.reference` in Triton. A program takes consecutive groups as two tiles: their even and their odd columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.api import run_kernel

_ELEMENTS = 2048  # for each program
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to an integer, ties to even


def choose(groups: Tensor, steps: Tensor, zeros: Tensor, importance: Tensor | None, words: Tensor) -> Tensor:
    chosen = torch.empty_like(steps[0], dtype=torch.long)
    _, in_row, size = groups.shape
    arguments = groups, steps, zeros, importance, words.view(torch.uint8), chosen, chosen.numel(), in_row
    constants = len(steps), size // 2, _ELEMENTS // size
    # An FMA would skip a rounding that the reference makes.
    run_kernel(_choose, triton.cdiv(chosen.numel(), _ELEMENTS // size), *arguments, *constants, enable_fp_fusion=False)
    return chosen


@triton.jit
def _round(quotients: tl.tensor, zero: tl.tensor) -> tl.tensor:
    return (tl.minimum(tl.maximum(quotients, -zero), 15 - zero) + _ROUNDER) - _ROUNDER


@triton.jit(do_not_specialize=["count", "groups_in_row"])
def _choose(
    values: tl.tensor,
    steps: tl.tensor,
    zeros: tl.tensor,
    importance: tl.tensor,
    codes: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    groups_in_row: tl.tensor,
    CANDIDATES: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    mask, lane = group < count, tl.arange(0, PAIRS)[None, :]
    pair = group[:, None] * PAIRS + lane
    even = tl.load(values + 2 * pair, mask[:, None], other=0.0)
    odd = tl.load(values + 2 * pair + 1, mask[:, None], other=0.0)

    one = tl.full((GROUPS,), 1.0, tl.float32)
    default = tl.load(steps + group, mask, other=1.0)
    first, second = even * tl.div_rn(one, default)[:, None], odd * tl.div_rn(one, default)[:, None]
    first_weights, second_weights = first * first, second * second
    if importance is not None:
        column = 2 * ((group % groups_in_row)[:, None] * PAIRS + lane)
        first_weights *= tl.load(importance + column)
        second_weights *= tl.load(importance + column + 1)

    best, best_cost, index = tl.zeros((GROUPS,), tl.int64), one * float("inf"), group
    for candidate in tl.static_range(CANDIDATES):
        ratio = tl.div_rn(tl.load(steps + index, mask, other=1.0), default)
        inverse, zero = tl.div_rn(one, ratio)[:, None], tl.load(zeros + index, mask, other=0.0)[:, None]
        low = _round(first * inverse, zero) * ratio[:, None] - first
        high = _round(second * inverse, zero) * ratio[:, None] - second
        cost = tl.sum(low * low * first_weights + high * high * second_weights, 1)
        best = tl.where(cost < best_cost, candidate, best)
        best_cost = tl.minimum(cost, best_cost)
        index += count

    inverse = tl.div_rn(one, tl.load(steps + best * count + group, mask, other=1.0))[:, None]
    zero = tl.load(zeros + best * count + group, mask, other=0.0)[:, None]
    both = (_round(even * inverse, zero) + zero) + 16 * (_round(odd * inverse, zero) + zero)
    tl.store(codes + pair, both.to(tl.int32).to(tl.uint8), mask[:, None])
    tl.store(chosen + group, best, mask)
