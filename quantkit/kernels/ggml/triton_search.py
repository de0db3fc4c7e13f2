"""Choosing scales on a GPU, by the stages that `effort` describes. `cpu_search` has the same stages.

Tiles are [weights of a group, blocks, groups of a block], with one group to a thread. Its weights stay in that
thread's registers for the whole search, and only the sums over a block pass between threads.
"""

import triton
import triton.language as tl

from quantkit.kernels.ggml import search_settings
from quantkit.kernels.ggml.triton_numbers import INFINITY, nearest_integer, nearest_level, reciprocal, to_half
from quantkit.kernels.ggml.triton_ranking import best_try
from quantkit.kernels.triton_numbers import widen

_FACTOR_SPREAD = tl.constexpr(search_settings.FACTOR_SPREAD)
_IMPORTANCE_FLOOR = tl.constexpr(search_settings.IMPORTANCE_FLOOR)
_SINGULAR = tl.constexpr(search_settings.SINGULAR)
_SMALLEST_HALF = tl.constexpr(search_settings.SMALLEST_HALF)
_FILLS_FIRST_AXIS = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.jit
def _load_groups(starts: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """Load blocks so that each group lands in one thread. Only speed depends on it.

    Triton spreads threads along a contiguous axis, so swapping pairs of weights hides that there is one. It then
    starts from the last axis, or in version 3.6 from the first.
    """
    weight = tl.arange(0, GRID.group_size) ^ 1
    group = tl.arange(0, GRID.size // GRID.group_size) * GRID.group_size
    if _FILLS_FIRST_AXIS:
        tile = tl.permute(tl.load(starts[None, :, None] + group[:, None, None] + weight[None, None, :]), 2, 1, 0)
    else:
        tile = tl.load(starts[None, :, None] + group[None, None, :] + weight[:, None, None])
    return tile


@triton.jit
def _measure(
    x: tl.tensor, w: tl.tensor, step: tl.tensor, offset: tl.tensor, GRID: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Round each group to levels q, leaving errors e. Returns the weighted sums of e², e, q·e, q and q²."""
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
def _fit_groups(
    x: tl.tensor,
    w: tl.tensor,
    mass: tl.tensor,
    tries: tl.tensor,
    GRID: tl.constexpr,
    EFFORT: tl.constexpr,
    EVEN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Stage 1. Returns each group's step, offset and mean level, and how steeply a change of step raises its cost."""
    least_offset: tl.constexpr = 0.0 if GRID.group_size < GRID.size else -INFINITY  # m has no sign
    lowest, highest, zero = tl.min(x, 0), tl.max(x, 0), tl.zeros_like(mass)
    if GRID.affine:
        lowest = tl.minimum(lowest, -least_offset)
        extent = highest - lowest
        z = (x - lowest[None]) * reciprocal(extent)[None] - 0.5
    else:
        extent = tl.where(-lowest > highest, lowest, highest)
        z = x * reciprocal(extent)[None]
    share, level = best_try(z, w, tries, GRID, EFFORT.tries, EVEN, NATIVE)
    best, best_step, best_qs, best_qq = zero + INFINITY, extent * share, zero, zero
    best_offset = best_step * level - lowest if GRID.affine else zero
    per_mass = 1.0 / mass
    for _ in range(1 + EFFORT.polishes):
        step, offset = best_step, best_offset
        ee, es, qe, qs, qq = _measure(x, w, step, offset, GRID)
        if GRID.affine:
            mean = qs * per_mass
            variance = qq - qs * mean
            growth = tl.where(variance > qq * _SINGULAR, (qe - es * mean) / variance, 0.0)
            rise = tl.maximum(growth * mean - es * per_mass, least_offset - offset)
            ee += rise * (es + es + rise * mass)
            qe += rise * qs
        growth = qe * reciprocal(qq)
        cost = ee - growth * qe
        better = cost < best
        best, best_qq = tl.where(better, cost, best), tl.where(better, qq, best_qq)
        best_step = tl.where(better, step + growth, best_step)
        if GRID.affine:
            best_offset, best_qs = tl.where(better, offset + rise, best_offset), tl.where(better, qs, best_qs)
    best_mean = best_qs * per_mass
    return best_step, best_offset, best_mean, tl.maximum(best_qq - best_qs * best_mean, best_qq * _SINGULAR)


@triton.jit
def _common_factor(wanted: tl.tensor, stiffness: tl.tensor, GRID: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Stage 2: the float16 whose multiples come closest to `wanted`. A miss costs its square times `stiffness`."""
    lowest, highest = tl.min(wanted, 1), tl.max(wanted, 1)
    tightest = tl.where(-lowest > highest, lowest, highest) / (GRID.scale_high if GRID.affine else GRID.scale_low)
    groups: tl.constexpr = wanted.shape[1]
    # Each thread of a block takes some of the candidates, and all of the groups.
    best = tl.zeros_like(wanted) + INFINITY
    best_factor = tl.zeros_like(wanted) + tightest[:, None]
    wanted, stiffness = tl.trans(wanted)[:, :, None], tl.trans(stiffness)[:, :, None]
    for first in range(0, COUNT, groups):
        k = tl.minimum(first + tl.arange(0, groups), COUNT - 1)[None, :]
        factor = tightest[:, None] * (1 + (k - COUNT // 8) * (_FACTOR_SPREAD / COUNT))
        factor = to_half(tl.where(factor < 0, -1.0, 1.0) * tl.maximum(tl.abs(factor), _SMALLEST_HALF))
        multiple = nearest_integer(wanted * (1.0 / factor)[None], GRID.scale_low, GRID.scale_high)
        miss = wanted - factor[None] * multiple
        cost = tl.sum(miss * miss * stiffness, 0)
        best_factor, best = tl.where(cost < best, factor, best_factor), tl.where(cost < best, cost, best)
    return tl.min(tl.where(best == tl.min(best, 1)[:, None], best_factor, INFINITY), 1)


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
    """Stage 3: s and m. With each s, m starts from the offset that keeps the middle of the group in place."""
    best_m = tl.zeros_like(step)
    best, best_s = best_m + INFINITY, best_m + 1.0
    first_s, per_dmin = step * reciprocal(d) - (EFFORT.scale_window - 1) / 2, reciprocal(dmin)
    for i in range(EFFORT.scale_window):
        s = nearest_integer(first_s + i, GRID.scale_low, GRID.scale_high)
        first_m = (offset + (d * s - step) * mean) * per_dmin - (EFFORT.offset_window - 1) / 2
        for k in range(EFFORT.offset_window):
            m = nearest_integer(first_m + k, GRID.scale_low, GRID.scale_high)
            cost, _, _, _, _ = _measure(x, w, d * s, dmin * m, GRID)
            better = cost < best
            best = tl.where(better, cost, best)
            best_s, best_m = tl.where(better, s, best_s), tl.where(better, m, best_m)
    return best_s, best_m


@triton.jit
def _refit_factors(
    x: tl.tensor,
    w: tl.tensor,
    mass: tl.tensor,
    d: tl.tensor,
    dmin: tl.tensor,
    s: tl.tensor,
    m: tl.tensor,
    GRID: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stage 4."""
    _, es, qe, qs, qq = _measure(x, w, d[:, None] * s, dmin[:, None] * m, GRID)
    ss, se = tl.sum(s * s * qq, 1), tl.sum(s * qe, 1)
    if GRID.affine:
        sm, me, per_mm = tl.sum(s * m * qs, 1), tl.sum(m * es, 1), reciprocal(tl.sum(m * m * mass, 1))
        variance = ss - sm * (sm * per_mm)
        new_d = to_half(d + tl.where(variance > ss * _SINGULAR, (se - me * (sm * per_mm)) / variance, 0.0))
        dmin = to_half(dmin + ((new_d - d) * sm - me) * per_mm)
    else:
        new_d = to_half(d + se * reciprocal(ss))
    return new_d, dmin


@triton.jit(do_not_specialize=["blocks", "row_blocks"])
def search(
    values: tl.tensor,
    importance: tl.tensor,
    tries: tl.tensor,
    factors: tl.tensor,
    multipliers: tl.tensor,
    blocks: tl.tensor,
    row_blocks: tl.tensor,
    GRID: tl.constexpr,
    EFFORT: tl.constexpr,
    EMPHASIS: tl.constexpr,
    NATIVE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Search TILE blocks. Those past the end repeat the last one, and store the same result again."""
    groups: tl.constexpr = GRID.size // GRID.group_size
    block = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), blocks - 1)
    x = widen(_load_groups(values + block * GRID.size, GRID), False)
    squares = tl.sum(tl.sum(x * x, 0), 1)
    w = tl.full(x.shape, 1.0, tl.float32)
    if EMPHASIS > 0:
        w += x * x * (reciprocal(squares) * (EMPHASIS * GRID.size))[None, :, None]
    if importance is not None:
        given = _load_groups(importance + block % row_blocks * GRID.size, GRID)
        w *= tl.maximum(given * reciprocal(tl.max(tl.max(given, 0), 1))[None, :, None], _IMPORTANCE_FLOOR)
    mass = tl.sum(w, 0)

    even: tl.constexpr = importance is None and EMPHASIS == 0
    step, offset, mean, stiffness = _fit_groups(x, w, mass, tries, GRID, EFFORT, even, NATIVE)
    s = tl.full((TILE, groups), 1.0, tl.float32)
    m = s
    if groups == 1:
        d, dmin = tl.sum(step, 1), tl.sum(offset, 1)
    else:
        d = _common_factor(step, stiffness, GRID, EFFORT.factor_tries)
        dmin = tl.zeros_like(d)
        if GRID.affine:
            s = nearest_integer(step / d[:, None], 0, GRID.scale_high)
            wanted = tl.maximum(offset + (d[:, None] * s - step) * mean, 0.0)
            dmin = _common_factor(wanted, mass, GRID, EFFORT.factor_tries)
        for _ in range(EFFORT.rounds):
            s, m = _try_neighbours(x, w, d[:, None], dmin[:, None], step, offset, mean, GRID, EFFORT)
            d, dmin = _refit_factors(x, w, mass, d, dmin, s, m, GRID)
            step, offset = d[:, None] * s, dmin[:, None] * m
    tl.store(factors + 2 * block, d + squares * 0.0)  # NaN if a weight is not finite
    tl.store(factors + 2 * block + 1, dmin)
    place = multipliers + (block * 2 * groups)[:, None] + tl.arange(0, groups)[None, :]
    tl.store(place, s.to(tl.int8))
    tl.store(place + groups, m.to(tl.int8))


@triton.jit
def _first(x: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """The first chosen value of each row, with its sign even if it is 0."""
    column = tl.arange(0, x.shape[1])[None, :]
    return tl.min(tl.where(column == tl.min(tl.where(chosen, column, x.shape[1]), 1)[:, None], x, INFINITY), 1)


@triton.jit(do_not_specialize=["blocks"])
def plain_factors(
    values: tl.tensor,
    factors: tl.tensor,
    multipliers: tl.tensor,
    blocks: tl.tensor,
    GRID: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The rule of the types that ggml does not search: the extreme values land on the outermost codes."""
    block = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), blocks - 1)
    x = widen(tl.load(values + block[:, None] * GRID.size + tl.arange(0, GRID.size)[None, :]), False)
    dmin = tl.zeros((TILE,), tl.float32)
    if GRID.affine:
        lowest = _first(x, x == tl.min(x, 1)[:, None])
        d, dmin = tl.div_rn(tl.abs(tl.max(x, 1) - lowest), GRID.high * 1.0), lowest * -1.0
    elif GRID.low == -GRID.high:
        d = tl.div_rn(tl.max(tl.abs(x), 1), GRID.high * 1.0)
    else:
        peak = _first(x, tl.abs(x) == tl.max(tl.abs(x), 1)[:, None])
        d = tl.where(peak == 0, 0.0, peak) * (1.0 / GRID.low)
    tl.store(factors + 2 * block, d - tl.sum(x - x, 1))  # NaN if a weight is not finite
    tl.store(factors + 2 * block + 1, dmin)
    tl.store(multipliers + 2 * block[:, None] + tl.arange(0, 2)[None, :], 1)
