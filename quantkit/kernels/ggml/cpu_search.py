"""Choosing scales on a CPU, by the stages that `effort` describes.

Each lane holds a different block, so the code reads as if for one block, and no sum crosses lanes. `x` and `w`
hold the weights of 16 blocks and what their errors count for, as [block size, lanes].
"""

import numpy as np

from quantkit.kernels.ggml.cpu_numbers import nearest_integer, nearest_level, reciprocal, to_half
from quantkit.kernels.ggml.cpu_simd import (
    LANES,
    Array,
    Lanes,
    copysign,
    fma,
    inlined,
    kernel,
    larger,
    load,
    magnitude,
    smaller,
    spread,
    store,
    where,
)
from quantkit.kernels.ggml.grids import Grid
from quantkit.kernels.ggml.search_settings import FACTOR_SPREAD, IMPORTANCE_FLOOR, SINGULAR, SMALLEST_HALF, Effort

# What is kept for each group: the first rows of its runs of 16 in `kept`, which is [KEPT_ROWS, lanes].
_STEP, _OFFSET, _MASS, _MEAN, _STIFFNESS, _WANTED, _S, _M, _FACTORS, KEPT_ROWS = range(0, 160, 16)


@inlined
def _transpose(rows: Array, first: int, out: Array) -> None:
    """Rows repeat past the last, as importance does for each row of a matrix."""
    for lane in range(LANES):
        row = (first + lane) % rows.shape[0]
        for i in range(rows.shape[1]):
            out[i, lane] = rows[row, i]


@inlined
def _weigh(x: Array, w: Array, has_importance: bool, emphasis: float) -> Lanes:
    """Turn the importance in `w` into weights. Returns 0, or NaN for a block that is not finite."""
    squares = top = spread(0.0)
    for i in range(len(x)):
        squares = fma(load(x, i), load(x, i), squares)
        top = larger(load(w, i), top)
    per_square, per_importance = reciprocal(squares) * (emphasis * len(x)), reciprocal(top)
    for i in range(len(x)):
        weight = fma(load(x, i) * load(x, i), per_square, 1.0)
        store(w, i, weight * larger(load(w, i) * per_importance, IMPORTANCE_FLOOR) if has_importance else weight)
    return squares * 0.0


@inlined
def _extremes(x: Array, start: int, count: int) -> tuple[Lanes, Lanes, Lanes]:
    """The lowest, the highest and the one of largest magnitude. The first wins a tie."""
    lowest = highest = load(x, start)
    peak = spread(0.0)
    for i in range(start, start + count):
        value = load(x, i)
        lowest, highest = smaller(value, lowest), larger(value, highest)
        peak = where(magnitude(value) > magnitude(peak), value, peak)
    return lowest, highest, peak


@inlined
def _measure(x: Array, w: Array, start: int, grid: Grid, step: Lanes, offset: Lanes) -> tuple[Lanes, ...]:
    """Round a group to levels q, leaving errors e. Returns the weighted sums of e², e, q·e, q and q²."""
    ee = es = qe = qs = qq = spread(0.0)
    inverse, fall, low, high = reciprocal(step), 0.0 - step, spread(grid.low), spread(grid.high)
    for i in range(start, start + grid.group_size):
        shifted = load(x, i) + offset
        q = nearest_level(shifted * inverse)[0] if grid.nonlinear else nearest_integer(shifted, inverse, low, high)
        e = fma(fall, q, shifted)
        we, wq = load(w, i) * e, load(w, i) * q
        ee, es, qe, qs, qq = fma(we, e, ee), es + we, fma(we, q, qe), qs + wq, fma(wq, q, qq)
    return ee, es, qe, qs, qq


@inlined
def _fit_group(x: Array, w: Array, group: int, grid: Grid, tries: Array, polishes: int, kept: Array) -> None:
    """Stage 1. Refits are corrections found from the errors, which loses far fewer digits than sums of x would."""
    start = group * grid.group_size
    mass = best_offset = best_qs = best_qq = rise = spread(0.0)
    for i in range(start, start + grid.group_size):
        mass += load(w, i)
    lowest, highest, peak = _extremes(x, start, grid.group_size)
    least_offset = spread(0.0 if grid.group_size < grid.size else -np.inf)  # m has no sign
    lowest = smaller(lowest, 0.0 - least_offset) if grid.affine else spread(0.0)
    extent = highest - lowest if grid.affine else peak
    best, best_step, per_mass = spread(np.inf), extent * tries[0, 0], 1.0 / mass
    for k in range(len(tries) + polishes):
        step, offset = best_step, best_offset
        if k < len(tries):
            step = extent * tries[k, 0]
            offset = step * tries[k, 1] - lowest
        ee, es, qe, qs, qq = _measure(x, w, start, grid, step, offset)
        if grid.affine:
            mean = qs * per_mass
            variance = qq - qs * mean
            growth = where(variance > qq * SINGULAR, (qe - es * mean) / variance, 0.0)
            rise = larger(growth * mean - es * per_mass, least_offset - offset)
        pull = qe + rise * qs
        growth = pull * reciprocal(qq)
        cost = ee + rise * (es + es + rise * mass) - growth * pull
        better = cost < best
        best, best_qs, best_qq = where(better, cost, best), where(better, qs, best_qs), where(better, qq, best_qq)
        best_step, best_offset = where(better, step + growth, best_step), where(better, offset + rise, best_offset)
    mean = best_qs * per_mass if grid.affine else spread(0.0)
    store(kept, _STEP + group, best_step)
    store(kept, _OFFSET + group, best_offset)
    store(kept, _MASS + group, mass)
    store(kept, _MEAN + group, mean)
    store(kept, _STIFFNESS + group, larger(best_qq - best_qs * mean, best_qq * SINGULAR))


@inlined
def _common_factor(wanted: Array, stiffness: Array, grid: Grid, count: int) -> Lanes:
    """Stage 2: the float16 whose multiples come closest to `wanted`. A miss costs its square times `stiffness`."""
    groups, low, high = grid.size // grid.group_size, spread(grid.scale_low), spread(grid.scale_high)
    tightest = _extremes(wanted, groups * 0, groups)[2] / (high if grid.affine else low)
    best, best_factor = spread(np.inf), tightest
    for k in range(count):
        factor = tightest * (1 + FACTOR_SPREAD * (k - count // 8) / count)
        factor = to_half(copysign(larger(SMALLEST_HALF, magnitude(factor)), factor))
        cost, inverse = spread(0.0), 1.0 / factor
        for group in range(groups):
            miss = load(wanted, group) - factor * nearest_integer(load(wanted, group), inverse, low, high)
            cost = fma(miss * miss, load(stiffness, group), cost)
        best_factor, best = where(cost < best, factor, best_factor), smaller(cost, best)
    return best_factor


@inlined
def _offset_for(kept: Array, group: int, step: Lanes) -> Lanes:
    """The offset that keeps the middle of the group in place under another step."""
    return fma(step - load(kept, _STEP + group), load(kept, _MEAN + group), load(kept, _OFFSET + group))


@inlined
def _settle(x: Array, w: Array, grid: Grid, effort: Effort, d: Lanes, dmin: Lanes, kept: Array) -> tuple[Lanes, Lanes]:
    """Stages 3 and 4. Keeps the multipliers, and returns the refitted factors."""
    ss = sm = mm = se = me = spread(0.0)
    low, high, per_d, per_dmin = spread(grid.scale_low), spread(grid.scale_high), reciprocal(d), reciprocal(dmin)
    for group in range(grid.size // grid.group_size):
        start = group * grid.group_size
        best, best_s, best_m = spread(np.inf), spread(1.0), spread(0.0)
        first_s = load(kept, _STEP + group) * per_d - (effort.scale_window - 1) / 2
        for i in range(effort.scale_window):
            s = nearest_integer(first_s + i, spread(1.0), low, high)
            first_m = _offset_for(kept, group, d * s) * per_dmin - (effort.offset_window - 1) / 2
            for k in range(effort.offset_window):
                m = nearest_integer(first_m + k, spread(1.0), low, high)
                cost = _measure(x, w, start, grid, d * s, dmin * m)[0]
                better = cost < best
                best, best_s, best_m = where(better, cost, best), where(better, s, best_s), where(better, m, best_m)
        s, m = best_s, best_m
        _, es, qe, qs, qq = _measure(x, w, start, grid, d * s, dmin * m)
        ss, sm, mm = fma(s * s, qq, ss), fma(s * m, qs, sm), fma(m * m, load(kept, _MASS + group), mm)
        se, me = fma(s, qe, se), fma(m, es, me)
        store(kept, _S + group, s)
        store(kept, _M + group, m)
    share = sm * reciprocal(mm)
    variance = ss - sm * share
    new_d = to_half(d + where(variance > ss * SINGULAR, (se - me * share) / variance, 0.0))
    new_dmin = to_half(dmin + ((new_d - d) * sm - me) * reciprocal(mm))
    for group in range(grid.size // grid.group_size):
        store(kept, _STEP + group, new_d * load(kept, _S + group))
        store(kept, _OFFSET + group, new_dmin * load(kept, _M + group))
    return new_d, new_dmin


@kernel
def search(
    values: Array,
    importance: Array,
    grid: Grid,
    effort: Effort,
    emphasis: float,
    tries: Array,
    x: Array,
    w: Array,
    kept: Array,
    factors: Array,
    multipliers: Array,
) -> None:
    """`values` and `importance` are [blocks, block size]; the second has no rows if nothing was measured."""
    groups = grid.size // grid.group_size
    for first in range(0, len(values), LANES):
        _transpose(values, first, x)
        if len(importance):
            _transpose(importance, first, w)
        fault = _weigh(x, w, len(importance) > 0, emphasis)
        for group in range(groups):
            _fit_group(x, w, group, grid, tries, effort.polishes, kept)
        d, dmin = load(kept, _STEP), load(kept, _OFFSET)
        if groups > 1:
            d = _common_factor(kept[_STEP:], kept[_STIFFNESS:], grid, effort.factor_tries)
            if grid.affine:
                for group in range(groups):
                    s = nearest_integer(load(kept, _STEP + group), 1.0 / d, spread(0.0), spread(grid.scale_high))
                    store(kept, _WANTED + group, larger(_offset_for(kept, group, d * s), 0.0))
                dmin = _common_factor(kept[_WANTED:], kept[_MASS:], grid, effort.factor_tries)
            for _ in range(effort.rounds):
                d, dmin = _settle(x, w, grid, effort, d, dmin, kept)
        store(kept, _FACTORS, d + fault)
        store(kept, _FACTORS + 1, dmin if grid.affine else spread(0.0))
        for lane in range(min(LANES, len(values) - first)):
            for which in range(2):
                factors[first + lane, which] = kept[_FACTORS + which, lane]
                for group in range(groups):
                    multipliers[first + lane, which, group] = kept[_S + 16 * which + group, lane] if groups > 1 else 1


@kernel
def plain_factors(values: Array, grid: Grid, x: Array, kept: Array, factors: Array) -> None:
    """The rule of the types that ggml does not search: the extreme values land on the outermost codes."""
    for first in range(0, len(values), LANES):
        _transpose(values, first, x)
        lowest, highest, peak = _extremes(x, first * 0, grid.size)
        fault = spread(0.0)
        for i in range(grid.size):
            fault = fma(load(x, i), 0.0, fault)
        if grid.affine:
            d = (highest - lowest) / grid.high
        else:
            d = magnitude(peak) / grid.high if grid.low == -grid.high else peak / grid.low
        store(kept, 0, d - fault)
        store(kept, 1, lowest * -1.0 if grid.affine else spread(0.0))
        for lane in range(min(LANES, len(values) - first)):
            factors[first + lane, 0], factors[first + lane, 1] = kept[0, lane], kept[1, lane]
