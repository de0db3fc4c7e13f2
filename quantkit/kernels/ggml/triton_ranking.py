"""Ranking stage 1's grids on a GPU, in float16 pairs. Only the winner is then fitted, in float32.

A group is scaled to z in [−1, 1], and a grid puts it at levels y = gain·z + middle, which round to q. After a refit of
step and offset, the cost is what a regression of y on q leaves. Three sums of the errors e = y − q give that, and
since the errors are small, float16 is enough for them.
"""

import triton
import triton.language as tl

from quantkit.kernels.ggml import grids
from quantkit.kernels.ggml import triton_pairs as pairs
from quantkit.kernels.ggml.triton_numbers import INFINITY, nearest_integer

_LEVELS = tl.constexpr(grids.LEVELS)
_NOISE = tl.constexpr(2.0**-8)
"""Of the sum of e². A spread of the codes below it may be float16's rounding alone."""


@triton.jit
def _errors(z: tl.tensor, gain: tl.tensor, middle: tl.tensor, GRID: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Pairs of e, less the fraction of `middle`, which a refitted offset would absorb."""
    if GRID.nonlinear:
        y = pairs.multiply(z, pairs.both(gain, NATIVE), NATIVE)
        negated = pairs.both(-_LEVELS[0], NATIVE)
        for i in tl.static_range(15):
            above = pairs.exceeds(y, pairs.both((_LEVELS[i] + _LEVELS[i + 1]) / 2, NATIVE), NATIVE)
            negated = pairs.multiply_add(above, pairs.both(_LEVELS[i] - _LEVELS[i + 1], NATIVE), negated, NATIVE)
    else:
        span: tl.constexpr = GRID.high - GRID.low
        rounder: tl.constexpr = 2.0**10 if NATIVE else 2.0**23  # from it up, there are only integers
        slope, start = pairs.both(gain * (1 / span), NATIVE), pairs.both((middle - GRID.low) * (1 / span), NATIVE)
        share = pairs.multiply_add_to_unit(z, slope, start, NATIVE)
        rounded = pairs.multiply_add(share, pairs.both(span, NATIVE), pairs.both(rounder, NATIVE), NATIVE)
        centre = nearest_integer(middle, GRID.low, GRID.high) + (rounder - GRID.low)
        negated = pairs.subtract(pairs.both(centre, NATIVE), rounded, NATIVE)
    return pairs.multiply_add(z, pairs.both(gain, NATIVE), negated, NATIVE)


@triton.jit
def best_try(
    z: tl.tensor,
    w: tl.tensor,
    tries: tl.tensor,
    GRID: tl.constexpr,
    COUNT: tl.constexpr,
    EVEN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each group's step and level from `tries`. z is ±1 at the extreme value, or ±½ at both ends of an affine group."""
    w *= (1.0 / tl.max(w, 0))[None]
    per_mass = 1.0 / tl.sum(w, 0)
    mean = tl.sum(w * z, 0) * per_mass if GRID.affine else tl.zeros_like(per_mass)
    zz = tl.sum(w * (z - mean[None]) * (z - mean[None]), 0)
    z_pairs, w_pairs = pairs.of_groups(z, NATIVE), pairs.of_groups(w, NATIVE)
    zero = tl.zeros_like(zz)
    best, best_step, best_level = zero + INFINITY, zero + tl.load(tries), zero
    for k in tl.range(COUNT, loop_unroll_factor=2):
        step, level, gain = tl.load(tries + 3 * k), tl.load(tries + 3 * k + 1), tl.load(tries + 3 * k + 2)
        middle = level + 0.5 * gain if GRID.affine else 0.0
        e = _errors(z_pairs, gain, middle, GRID, NATIVE)
        we = e if EVEN else pairs.multiply(w_pairs, e, NATIVE)
        ee = pairs.total(pairs.multiply(we, e, NATIVE), NATIVE)
        ze, noise = pairs.total(pairs.multiply(we, z_pairs, NATIVE), NATIVE), ee * _NOISE
        if GRID.affine:
            es = pairs.total(we, NATIVE)
            ee, ze = ee - es * es * per_mass, ze - es * mean
        qe = gain * ze - ee
        qq = gain * (gain * zz - ze) - qe
        cost = (ee - tl.where(qq > noise, qe * qe / qq, 0.0)) * (step * step)
        better = cost < best
        best = tl.where(better, cost, best)
        best_step, best_level = tl.where(better, step, best_step), tl.where(better, level, best_level)
    return best_step, best_level
