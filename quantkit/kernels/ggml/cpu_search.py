"""The scale search on a CPU, in the stages that `search_settings` describes.

Each lane holds a different block, so the code reads as if for one block, and no sum crosses lanes. `x` holds the values
of 16 blocks and `w` the weights of their squared errors, both as [block size, lanes].
"""

import numpy as np

from quantkit.kernels.ggml.cpu_blocks import nearest_integer, nearest_level, reciprocal
from quantkit.kernels.ggml.grids import Grid
from quantkit.kernels.ggml.search_settings import DM_SPREAD, IMPORTANCE_FLOOR, SINGULAR, SMALLEST_HALF, Effort
from quantkit.kernels.minifloats import to_half
from quantkit.kernels.simd import (
    LANES,
    Array,
    Lanes,
    copysign,
    fabs,
    first_lane,
    fma,
    inlined,
    kernel,
    load,
    load_transposed,
    max_across,
    maximum,
    minimum,
    splat,
    store,
    sum_across,
    where,
)

# `state` is [STATE_ROWS, lanes]. Each quantity below starts at its own row, and has 16 rows: one for each sub-block.
_STEP, _OFFSET, _SUM_W, _MEAN, _CURVATURE, _IDEAL, _S, _M, _DM, STATE_ROWS = range(0, 160, 16)
_PLACES = np.arange(0, 2 * LANES, 2, dtype=np.float32)


@inlined
def error_weights(x: Array, w: Array, has_importance: bool, emphasis: float) -> Lanes:
    """Turn the importance in `w` into error weights. Return 0, or NaN for a block that is not finite."""
    squares = max_importance = splat(0.0)
    for i in range(len(x)):
        squares = fma(load(x, i), load(x, i), squares)
        max_importance = maximum(load(w, i), max_importance)
    per_square, inv_importance = reciprocal(squares) * (emphasis * len(x)), reciprocal(max_importance)
    for i in range(len(x)):
        weight = fma(load(x, i) * load(x, i), per_square, 1.0)
        store(w, i, weight * maximum(load(w, i) * inv_importance, IMPORTANCE_FLOOR) if has_importance else weight)
    return squares * 0.0


@inlined
def _extremes(x: Array, start: int, count: int) -> tuple[Lanes, Lanes, Lanes]:
    """Return the lowest value, the highest, and the signed value of largest magnitude. The first wins a tie."""
    lowest = highest = load(x, start)
    peak = splat(0.0)
    for i in range(start, start + count):
        value = load(x, i)
        lowest, highest = minimum(value, lowest), maximum(value, highest)
        peak = where(fabs(value) > fabs(peak), value, peak)
    return lowest, highest, peak


@inlined
def _error_sums(x: Array, w: Array, start: int, grid: Grid, step: Lanes, offset: Lanes) -> tuple[Lanes, ...]:
    """Round a sub-block to levels q, leaving errors e. Return the weighted sums of e², e, q·e, q and q²."""
    ee = es = qe = qs = qq = splat(0.0)
    inverse, neg_step, low, high = reciprocal(step), 0.0 - step, splat(grid.low), splat(grid.high)
    for i in range(start, start + grid.sub_size):
        shifted = load(x, i) + offset
        q = nearest_level(shifted * inverse)[0] if grid.nonlinear else nearest_integer(shifted, inverse, low, high)
        e = fma(neg_step, q, shifted)
        we, wq = load(w, i) * e, load(w, i) * q
        ee, es, qe, qs, qq = fma(we, e, ee), es + we, fma(we, q, qe), qs + wq, fma(wq, q, qq)
    return ee, es, qe, qs, qq


@inlined
def _fit_sub_block(x: Array, w: Array, sub: int, grid: Grid, candidates: Array, refinements: int, state: Array) -> None:
    """Stage 1. Refits `stretch` the step and `shift` the offset from the errors; sums of x would lose more digits."""
    start = sub * grid.sub_size
    sum_w = best_offset = best_qs = best_qq = shift = splat(0.0)
    for i in range(start, start + grid.sub_size):
        sum_w += load(w, i)
    lowest, highest, peak = _extremes(x, start, grid.sub_size)
    min_offset = splat(0.0 if grid.sub_size < grid.size else -np.inf)  # m is unsigned
    lowest = minimum(lowest, 0.0 - min_offset) if grid.affine else splat(0.0)
    extent = highest - lowest if grid.affine else peak
    best, best_step, inv_w = splat(np.inf), extent * candidates[0, 0], 1.0 / sum_w
    for k in range(len(candidates) + refinements):
        step, offset = best_step, best_offset
        if k < len(candidates):
            step = extent * candidates[k, 0]
            offset = step * candidates[k, 1] - lowest
        ee, es, qe, qs, qq = _error_sums(x, w, start, grid, step, offset)
        if grid.affine:
            mean = qs * inv_w
            variance = qq - qs * mean
            stretch = where(variance > qq * SINGULAR, (qe - es * mean) / variance, 0.0)
            shift = maximum(stretch * mean - es * inv_w, min_offset - offset)
        moved_qe = qe + shift * qs
        stretch = moved_qe * reciprocal(qq)
        cost = ee + shift * (es + es + shift * sum_w) - stretch * moved_qe
        better = cost < best
        best, best_qs, best_qq = where(better, cost, best), where(better, qs, best_qs), where(better, qq, best_qq)
        best_step, best_offset = (where(better, step + stretch, best_step), where(better, offset + shift, best_offset))
    mean = best_qs * inv_w if grid.affine else splat(0.0)
    store(state, _STEP + sub, best_step)
    store(state, _OFFSET + sub, best_offset)
    store(state, _SUM_W + sub, sum_w)
    store(state, _MEAN + sub, mean)
    store(state, _CURVATURE + sub, maximum(best_qq - best_qs * mean, best_qq * SINGULAR))


@inlined
def _super_scale(ideal: Array, curvature: Array, grid: Grid, count: int) -> Lanes:
    """Stage 2: return the float16 whose integer multiples minimize Σ curvature·(ideal − multiple)²."""
    sub_blocks, low, high = grid.size // grid.sub_size, splat(grid.scale_low), splat(grid.scale_high)
    smallest = _extremes(ideal, sub_blocks * 0, sub_blocks)[2] / (high if grid.affine else low)
    best, best_scale = splat(np.inf), smallest
    for k in range(count):
        scale = smallest * (1 + DM_SPREAD * (k - count // 8) / count)
        scale = to_half(copysign(maximum(SMALLEST_HALF, fabs(scale)), scale))
        cost, inverse = splat(0.0), 1.0 / scale
        for sub in range(sub_blocks):
            residual = load(ideal, sub) - scale * nearest_integer(load(ideal, sub), inverse, low, high)
            cost = fma(residual * residual, load(curvature, sub), cost)
        best_scale, best = where(cost < best, scale, best_scale), minimum(cost, best)
    return best_scale


@inlined
def _offset_for(state: Array, sub: int, step: Lanes) -> Lanes:
    """Return the offset that keeps a sub-block's mean value in place when its step changes to `step`."""
    return fma(step - load(state, _STEP + sub), load(state, _MEAN + sub), load(state, _OFFSET + sub))


@inlined
def _refine_scales(
    x: Array, w: Array, grid: Grid, effort: Effort, d: Lanes, dmin: Lanes, state: Array
) -> tuple[Lanes, Lanes]:
    """Stages 3 and 4: store the best s and m in `state`, and return the refitted d and dmin."""
    ss = sm = mm = se = me = splat(0.0)
    low, high, inv_d, inv_dmin = splat(grid.scale_low), splat(grid.scale_high), reciprocal(d), reciprocal(dmin)
    for sub in range(grid.size // grid.sub_size):
        start = sub * grid.sub_size
        best, best_s, best_m = splat(np.inf), splat(1.0), splat(0.0)
        first_s = load(state, _STEP + sub) * inv_d - (effort.scale_window - 1) / 2
        for i in range(effort.scale_window):
            s = nearest_integer(first_s + i, splat(1.0), low, high)
            first_m = _offset_for(state, sub, d * s) * inv_dmin - (effort.min_window - 1) / 2
            for k in range(effort.min_window):
                m = nearest_integer(first_m + k, splat(1.0), low, high)
                cost = _error_sums(x, w, start, grid, d * s, dmin * m)[0]
                better = cost < best
                best, best_s, best_m = where(better, cost, best), where(better, s, best_s), where(better, m, best_m)
        s, m = best_s, best_m
        _, es, qe, qs, qq = _error_sums(x, w, start, grid, d * s, dmin * m)
        ss, sm, mm = fma(s * s, qq, ss), fma(s * m, qs, sm), fma(m * m, load(state, _SUM_W + sub), mm)
        se, me = fma(s, qe, se), fma(m, es, me)
        store(state, _S + sub, s)
        store(state, _M + sub, m)
    ratio = sm * reciprocal(mm)
    variance = ss - sm * ratio
    new_d = to_half(d + where(variance > ss * SINGULAR, (se - me * ratio) / variance, 0.0))
    new_dmin = to_half(dmin + ((new_d - d) * sm - me) * reciprocal(mm))
    for sub in range(grid.size // grid.sub_size):
        store(state, _STEP + sub, new_d * load(state, _S + sub))
        store(state, _OFFSET + sub, new_dmin * load(state, _M + sub))
    return new_d, new_dmin


@kernel
def search(
    values: Array,
    importance: Array,
    grid: Grid,
    effort: Effort,
    emphasis: float,
    candidates: Array,
    x: Array,
    w: Array,
    state: Array,
    dm: Array,
    scales_mins: Array,
) -> None:
    """Fill `dm` and `scales_mins`. `values` and `importance` are [blocks, block size]; `importance` may be None."""
    sub_blocks = grid.size // grid.sub_size
    for first in range(0, len(values), LANES):
        load_transposed(values, first, x)
        if importance is not None:
            load_transposed(importance, first, w)
        nan_flag = error_weights(x, w, importance is not None, emphasis)
        for sub in range(sub_blocks):
            _fit_sub_block(x, w, sub, grid, candidates, effort.refinements, state)
        d, dmin = load(state, _STEP), load(state, _OFFSET)
        if sub_blocks > 1:
            d = _super_scale(state[_STEP:], state[_CURVATURE:], grid, effort.dm_candidates)
            if grid.affine:
                for sub in range(sub_blocks):
                    s = nearest_integer(load(state, _STEP + sub), 1.0 / d, splat(0.0), splat(grid.scale_high))
                    store(state, _IDEAL + sub, maximum(_offset_for(state, sub, d * s), 0.0))
                dmin = _super_scale(state[_IDEAL:], state[_SUM_W:], grid, effort.dm_candidates)
            for _ in range(effort.rounds):
                d, dmin = _refine_scales(x, w, grid, effort, d, dmin, state)
        store(state, _DM, d + nan_flag)
        store(state, _DM + 1, dmin if grid.affine else splat(0.0))
        for lane in range(min(LANES, len(values) - first)):
            for which in range(2):
                dm[first + lane, which] = state[_DM + which, lane]
                for sub in range(sub_blocks):
                    scales_mins[first + lane, which, sub] = state[_S + 16 * which + sub, lane] if sub_blocks > 1 else 1


@kernel
def legacy_scales(values: Array, grid: Grid, dm: Array) -> None:
    """Set d and dmin by ggml's legacy rule, which maps the extremes of a block of 32 to the outermost codes."""
    for block in range(len(values)):
        a, b = load(values, 2 * block), load(values, 2 * block + 1)
        highest, deepest = first_lane(max_across(maximum(a, b))), first_lane(max_across(minimum(a, b) * -1.0))
        peak = highest if highest > deepest else -deepest
        if grid.affine:
            lowest = -deepest
            if lowest == 0:  # the first of 0 and -0 counts
                lowest = _first_of_magnitude(a, b, lowest)
            d = np.float32(0) if highest == lowest else (highest - lowest) / np.float32(grid.high)
            dm[block, 1] = -lowest
        else:
            if highest == deepest:
                peak = _first_of_magnitude(a, b, highest) if highest else np.float32(0)
            d = abs(peak) / np.float32(grid.high) if grid.low == -grid.high else peak / np.float32(grid.low)
            dm[block, 1] = 0
        dm[block, 0] = d - first_lane(sum_across(fma(a, 0.0, fma(b, 0.0, 0.0))))  # NaN if the block is not finite


@inlined
def _first_of_magnitude(a: Lanes, b: Lanes, magnitude: float) -> float:
    """Return the first of 32 values that has this magnitude. A match counts twice its place, plus 1 if negative."""
    places = load(_PLACES, 0)
    in_a = where(fabs(fabs(a) - abs(magnitude)) > 0.0, 99.0, places + where(copysign(1.0, a) < 0.0, 1.0, 0.0))
    in_b = where(fabs(fabs(b) - abs(magnitude)) > 0.0, 99.0, places + where(copysign(1.0, b) < 0.0, 33.0, 32.0))
    is_negative = first_lane(max_across(minimum(in_a, in_b) * -1.0)) % 2
    return -abs(magnitude) if is_negative else abs(magnitude)
