"""The scale search on a GPU, in the stages that `search_settings` describes. `cpu_search` has the same stages.

Tiles are [weights of a sub-block, blocks, sub-blocks of a block], with one sub-block per thread. Its weights stay in
that thread's registers for the whole search, and only the sums over a block pass between threads.
"""

import triton
import triton.language as tl

from quantkit.kernels.ggml import search_settings
from quantkit.kernels.ggml.triton_blocks import INFINITY, nearest_integer, nearest_level, reciprocal, to_half
from quantkit.kernels.ggml.triton_ranking import best_candidate
from quantkit.kernels.triton_numbers import widen

_DM_SPREAD = tl.constexpr(search_settings.DM_SPREAD)
_IMPORTANCE_FLOOR = tl.constexpr(search_settings.IMPORTANCE_FLOOR)
_SINGULAR = tl.constexpr(search_settings.SINGULAR)
_SMALLEST_HALF = tl.constexpr(search_settings.SMALLEST_HALF)
_FILLS_FIRST_AXIS = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.jit
def _load_sub_blocks(starts: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """Load blocks so that each sub-block lands in one thread. This layout affects only speed.

    Triton spreads threads along a contiguous axis, so swapping pairs of weights hides that there is one. Triton then
    assigns threads from the last axis, or in version 3.6 from the first.
    """
    weight = tl.arange(0, GRID.sub_size) ^ 1
    sub = tl.arange(0, GRID.size // GRID.sub_size) * GRID.sub_size
    if _FILLS_FIRST_AXIS:
        tile = tl.permute(tl.load(starts[None, :, None] + sub[:, None, None] + weight[None, None, :]), 2, 1, 0)
    else:
        tile = tl.load(starts[None, :, None] + sub[None, None, :] + weight[:, None, None])
    return tile


@triton.jit
def _error_sums(
    x: tl.tensor, w: tl.tensor, step: tl.tensor, offset: tl.tensor, GRID: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Round each sub-block to levels q, leaving errors e. Return the weighted sums of e², e, q·e, q and q²."""
    if GRID.affine:
        x += offset[None]
    quotient = x * reciprocal(step)[None]
    if GRID.nonlinear:
        q, _ = nearest_level(quotient)
    else:
        q = nearest_integer(quotient, GRID.low, GRID.high)
    e = x - step[None] * q
    we, wq = w * e, w * q
    return tl.sum(we * e, 0), tl.sum(we, 0), tl.sum(we * q, 0), tl.sum(wq, 0), tl.sum(wq * q, 0)


@triton.jit
def _fit_sub_blocks(
    x: tl.tensor,
    w: tl.tensor,
    sum_w: tl.tensor,
    candidates: tl.tensor,
    GRID: tl.constexpr,
    EFFORT: tl.constexpr,
    UNIFORM: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Stage 1: return each sub-block's step, offset and mean level, and the curvature of its error in the step."""
    min_offset: tl.constexpr = 0.0 if GRID.sub_size < GRID.size else -INFINITY  # m is unsigned
    lowest, highest, zero = tl.min(x, 0), tl.max(x, 0), tl.zeros_like(sum_w)
    if GRID.affine:
        lowest = tl.minimum(lowest, -min_offset)
        extent = highest - lowest
        z = (x - lowest[None]) * reciprocal(extent)[None] - 0.5
    else:
        extent = tl.where(-lowest > highest, lowest, highest)
        z = x * reciprocal(extent)[None]
    unit_step, level = best_candidate(z, w, candidates, GRID, EFFORT.candidates, UNIFORM, NATIVE)
    best, best_step, best_qs, best_qq = zero + INFINITY, extent * unit_step, zero, zero
    best_offset = best_step * level - lowest if GRID.affine else zero
    inv_w = 1.0 / sum_w
    for _ in range(1 + EFFORT.refinements):
        step, offset = best_step, best_offset
        ee, es, qe, qs, qq = _error_sums(x, w, step, offset, GRID)
        if GRID.affine:
            mean = qs * inv_w
            variance = qq - qs * mean
            stretch = tl.where(variance > qq * _SINGULAR, (qe - es * mean) / variance, 0.0)
            shift = tl.maximum(stretch * mean - es * inv_w, min_offset - offset)
            ee += shift * (es + es + shift * sum_w)
            qe += shift * qs
        stretch = qe * reciprocal(qq)
        cost = ee - stretch * qe
        better = cost < best
        best, best_qq = tl.where(better, cost, best), tl.where(better, qq, best_qq)
        best_step = tl.where(better, step + stretch, best_step)
        if GRID.affine:
            best_offset, best_qs = tl.where(better, offset + shift, best_offset), tl.where(better, qs, best_qs)
    best_mean = best_qs * inv_w
    return best_step, best_offset, best_mean, tl.maximum(best_qq - best_qs * best_mean, best_qq * _SINGULAR)


@triton.jit
def _super_scale(ideal: tl.tensor, curvature: tl.tensor, GRID: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Stage 2: return the float16 whose integer multiples minimize Σ curvature·(ideal − multiple)²."""
    lowest, highest = tl.min(ideal, 1), tl.max(ideal, 1)
    smallest = tl.where(-lowest > highest, lowest, highest) / (GRID.scale_high if GRID.affine else GRID.scale_low)
    sub_blocks: tl.constexpr = ideal.shape[1]
    # Each thread of a block takes some of the candidates, and scores them on all sub-blocks.
    best = tl.zeros_like(ideal) + INFINITY
    best_scale = tl.zeros_like(ideal) + smallest[:, None]
    ideal, curvature = tl.trans(ideal)[:, :, None], tl.trans(curvature)[:, :, None]
    for first in range(0, COUNT, sub_blocks):
        k = tl.minimum(first + tl.arange(0, sub_blocks), COUNT - 1)[None, :]
        scale = smallest[:, None] * (1 + (k - COUNT // 8) * (_DM_SPREAD / COUNT))
        scale = to_half(tl.where(scale < 0, -1.0, 1.0) * tl.maximum(tl.abs(scale), _SMALLEST_HALF))
        multiple = nearest_integer(ideal * (1.0 / scale)[None], GRID.scale_low, GRID.scale_high)
        residual = ideal - scale[None] * multiple
        cost = tl.sum(residual * residual * curvature, 0)
        best_scale, best = tl.where(cost < best, scale, best_scale), tl.where(cost < best, cost, best)
    return tl.min(tl.where(best == tl.min(best, 1)[:, None], best_scale, INFINITY), 1)


@triton.jit
def _try_neighbours(
    x: tl.tensor,
    w: tl.tensor,
    d: tl.tensor,
    dmin: tl.tensor,
    step: tl.tensor,
    offset: tl.tensor,
    mean: tl.tensor,
    GRID: tl.constexpr,
    EFFORT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stage 3: choose s and m. For each s, m starts from the offset that keeps the sub-block's mean in place."""
    best_m = tl.zeros_like(step)
    best, best_s = best_m + INFINITY, best_m + 1.0
    first_s, inv_dmin = step * reciprocal(d) - (EFFORT.scale_window - 1) / 2, reciprocal(dmin)
    for i in range(EFFORT.scale_window):
        s = nearest_integer(first_s + i, GRID.scale_low, GRID.scale_high)
        first_m = (offset + (d * s - step) * mean) * inv_dmin - (EFFORT.min_window - 1) / 2
        for k in range(EFFORT.min_window):
            m = nearest_integer(first_m + k, GRID.scale_low, GRID.scale_high)
            cost, _, _, _, _ = _error_sums(x, w, d * s, dmin * m, GRID)
            better = cost < best
            best = tl.where(better, cost, best)
            best_s, best_m = tl.where(better, s, best_s), tl.where(better, m, best_m)
    return best_s, best_m


@triton.jit
def _refit_dm(
    x: tl.tensor,
    w: tl.tensor,
    sum_w: tl.tensor,
    d: tl.tensor,
    dmin: tl.tensor,
    s: tl.tensor,
    m: tl.tensor,
    GRID: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stage 4: refit d and dmin to the codes by least squares."""
    _, es, qe, qs, qq = _error_sums(x, w, d[:, None] * s, dmin[:, None] * m, GRID)
    ss, se = tl.sum(s * s * qq, 1), tl.sum(s * qe, 1)
    if GRID.affine:
        sm, me, inv_mm = tl.sum(s * m * qs, 1), tl.sum(m * es, 1), reciprocal(tl.sum(m * m * sum_w, 1))
        variance = ss - sm * (sm * inv_mm)
        new_d = to_half(d + tl.where(variance > ss * _SINGULAR, (se - me * (sm * inv_mm)) / variance, 0.0))
        dmin = to_half(dmin + ((new_d - d) * sm - me) * inv_mm)
    else:
        new_d = to_half(d + se * reciprocal(ss))
    return new_d, dmin


@triton.jit(do_not_specialize=["blocks", "row_blocks"])
def search(
    values: tl.tensor,
    importance: tl.tensor,
    candidates: tl.tensor,
    dm: tl.tensor,
    scales_mins: tl.tensor,
    blocks: tl.tensor,
    row_blocks: tl.tensor,
    GRID: tl.constexpr,
    EFFORT: tl.constexpr,
    EMPHASIS: tl.constexpr,
    NATIVE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Search the scales of TILE blocks. Indices past the end repeat the last block, and store its result again."""
    sub_blocks: tl.constexpr = GRID.size // GRID.sub_size
    block = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), blocks - 1)
    x = widen(_load_sub_blocks(values + block * GRID.size, GRID), False)
    squares = tl.sum(tl.sum(x * x, 0), 1)
    w = tl.full(x.shape, 1.0, tl.float32)
    if EMPHASIS > 0:
        w += x * x * (reciprocal(squares) * (EMPHASIS * GRID.size))[None, :, None]
    if importance is not None:
        loaded = _load_sub_blocks(importance + block % row_blocks * GRID.size, GRID)
        w *= tl.maximum(loaded * reciprocal(tl.max(tl.max(loaded, 0), 1))[None, :, None], _IMPORTANCE_FLOOR)
    sum_w = tl.sum(w, 0)

    uniform: tl.constexpr = importance is None and EMPHASIS == 0
    step, offset, mean, curvature = _fit_sub_blocks(x, w, sum_w, candidates, GRID, EFFORT, uniform, NATIVE)
    s = tl.full((TILE, sub_blocks), 1.0, tl.float32)
    m = s
    if sub_blocks == 1:
        d, dmin = tl.sum(step, 1), tl.sum(offset, 1)
    else:
        d = _super_scale(step, curvature, GRID, EFFORT.dm_candidates)
        dmin = tl.zeros_like(d)
        if GRID.affine:
            s = nearest_integer(step / d[:, None], 0, GRID.scale_high)
            ideal = tl.maximum(offset + (d[:, None] * s - step) * mean, 0.0)
            dmin = _super_scale(ideal, sum_w, GRID, EFFORT.dm_candidates)
        for _ in range(EFFORT.rounds):
            s, m = _try_neighbours(x, w, d[:, None], dmin[:, None], step, offset, mean, GRID, EFFORT)
            d, dmin = _refit_dm(x, w, sum_w, d, dmin, s, m, GRID)
            step, offset = d[:, None] * s, dmin[:, None] * m
    tl.store(dm + 2 * block, d + squares * 0.0)  # NaN if a weight is not finite
    tl.store(dm + 2 * block + 1, dmin)
    pointer = scales_mins + (block * 2 * sub_blocks)[:, None] + tl.arange(0, sub_blocks)[None, :]
    tl.store(pointer, s.to(tl.int8))
    tl.store(pointer + sub_blocks, m.to(tl.int8))


@triton.jit
def _first_where(x: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Return each row's first value where `chosen` is true, keeping the sign of a zero."""
    column = tl.arange(0, x.shape[1])[None, :]
    return tl.min(tl.where(column == tl.min(tl.where(chosen, column, x.shape[1]), 1)[:, None], x, INFINITY), 1)


@triton.jit(do_not_specialize=["blocks"])
def legacy_scales(
    values: tl.tensor, dm: tl.tensor, scales_mins: tl.tensor, blocks: tl.tensor, GRID: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Set d and dmin by ggml's legacy rule, which maps a block's extreme values to the outermost codes."""
    block = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), blocks - 1)
    x = widen(tl.load(values + block[:, None] * GRID.size + tl.arange(0, GRID.size)[None, :]), False)
    dmin = tl.zeros((TILE,), tl.float32)
    if GRID.affine:
        lowest = _first_where(x, x == tl.min(x, 1)[:, None])
        d, dmin = tl.div_rn(tl.abs(tl.max(x, 1) - lowest), GRID.high * 1.0), lowest * -1.0
    elif GRID.low == -GRID.high:
        d = tl.div_rn(tl.max(tl.abs(x), 1), GRID.high * 1.0)
    else:
        peak = _first_where(x, tl.abs(x) == tl.max(tl.abs(x), 1)[:, None])
        d = tl.where(peak == 0, 0.0, peak) * (1.0 / GRID.low)
    tl.store(dm + 2 * block, d - tl.sum(x - x, 1))  # NaN if a weight is not finite
    tl.store(dm + 2 * block + 1, dmin)
    tl.store(scales_mins + 2 * block[:, None] + tl.arange(0, 2)[None, :], 1)
