"""Rank the candidate grids of the search's stage 1 on a GPU, in float16. Only the winner is then fitted in float32.

A sub-block is scaled to z in [−1, 1], and a grid maps it to levels y = gain·z + middle, which round to q. After a refit
of step and offset, the cost is the residual of a regression of y on q. Three sums of the errors e = y − q give that
residual, and since the errors are small, float16 is precise enough for them.

The functions that end in 2 work on float16 pairs (PTX's f16x2, held in an int32), at twice the rate of float32. Without
NATIVE a "pair" is a single float32, so that the same search runs in the interpreter and on any GPU.
"""

import triton
import triton.language as tl

from quantkit.kernels.ggml.triton_blocks import INFINITY, LEVELS, nearest_integer

_NOISE = tl.constexpr(2.0**-8)
"""A variance of the codes below this fraction of the sum of e² may be float16 rounding noise."""


@triton.jit
def _pack_pair(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $1, $2;", "=r,r,r", [first, second], tl.int32, True, 1)


@triton.jit
def _to_pairs(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Pack neighbours along a tile's first axis into pairs."""
    if NATIVE:
        halves = tl.permute(tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1], x.shape[2])), 0, 2, 3, 1)
        first, second = tl.split(halves)
        x = _pack_pair(first, second)
    return x


@triton.jit
def _splat2(a: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    a = tl.cast(a, tl.float32)
    return _pack_pair(a, a) if NATIVE else a


@triton.jit
def _add2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("add.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def _mul2(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1) if NATIVE else a * b


@triton.jit
def _sub2(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise("sub.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1) if NATIVE else a - b


@triton.jit
def _fma2(a: tl.tensor, b: tl.tensor, c: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        result = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        result = a * b + c
    return result


@triton.jit
def _fma2_saturated(a: tl.tensor, b: tl.tensor, c: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Return a·b + c clamped to [0, 1]. The clamp is free."""
    if NATIVE:
        result = tl.inline_asm_elementwise("fma.rn.sat.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        result = tl.minimum(tl.maximum(a * b + c, 0.0), 1.0)
    return result


@triton.jit
def _greater2(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Return 1.0 where a > b, else 0.0."""
    if NATIVE:
        result = tl.inline_asm_elementwise("set.gt.f16x2.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        result = (a > b).to(tl.float32)
    return result


@triton.jit
def _sum2(a: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Return the float32 sum over the first axis."""
    if NATIVE:
        pair = tl.reduce(a, 0, _add2)
        first, second = pair.to(tl.int16), (pair >> 16).to(tl.int16)
        result = first.to(tl.float16, bitcast=True).to(tl.float32) + second.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        result = tl.sum(a, 0)
    return result


@triton.jit
def _errors(z: tl.tensor, gain: tl.tensor, middle: tl.tensor, GRID: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Return pairs of e, less the fractional part of `middle`, which a refitted offset would absorb."""
    if GRID.nonlinear:
        y = _mul2(z, _splat2(gain, NATIVE), NATIVE)
        negated = _splat2(-LEVELS[0], NATIVE)
        for i in tl.static_range(15):
            above = _greater2(y, _splat2((LEVELS[i] + LEVELS[i + 1]) / 2, NATIVE), NATIVE)
            negated = _fma2(above, _splat2(LEVELS[i] - LEVELS[i + 1], NATIVE), negated, NATIVE)
    else:
        span: tl.constexpr = GRID.high - GRID.low
        rounder: tl.constexpr = 2.0**10 if NATIVE else 2.0**23  # floats this large are all integers
        slope, start = _splat2(gain * (1 / span), NATIVE), _splat2((middle - GRID.low) * (1 / span), NATIVE)
        fraction = _fma2_saturated(z, slope, start, NATIVE)
        rounded = _fma2(fraction, _splat2(span, NATIVE), _splat2(rounder, NATIVE), NATIVE)
        centre = nearest_integer(middle, GRID.low, GRID.high) + (rounder - GRID.low)
        negated = _sub2(_splat2(centre, NATIVE), rounded, NATIVE)
    return _fma2(z, _splat2(gain, NATIVE), negated, NATIVE)


@triton.jit
def best_candidate(
    z: tl.tensor,
    w: tl.tensor,
    candidates: tl.tensor,
    GRID: tl.constexpr,
    COUNT: tl.constexpr,
    UNIFORM: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each sub-block's best step and level. z is ±1 at the extreme value, or ±½ at both ends if affine."""
    w *= (1.0 / tl.max(w, 0))[None]
    inv_w = 1.0 / tl.sum(w, 0)
    mean = tl.sum(w * z, 0) * inv_w if GRID.affine else tl.zeros_like(inv_w)
    zz = tl.sum(w * (z - mean[None]) * (z - mean[None]), 0)
    z_pairs, w_pairs = _to_pairs(z, NATIVE), _to_pairs(w, NATIVE)
    zero = tl.zeros_like(zz)
    best, best_step, best_level = zero + INFINITY, zero + tl.load(candidates), zero
    for k in tl.range(COUNT, loop_unroll_factor=2):
        step, level, gain = (
            tl.load(candidates + 3 * k),
            tl.load(candidates + 3 * k + 1),
            tl.load(candidates + 3 * k + 2),
        )
        middle = level + 0.5 * gain if GRID.affine else 0.0
        e = _errors(z_pairs, gain, middle, GRID, NATIVE)
        we = e if UNIFORM else _mul2(w_pairs, e, NATIVE)
        ee = _sum2(_mul2(we, e, NATIVE), NATIVE)
        ze, noise = _sum2(_mul2(we, z_pairs, NATIVE), NATIVE), ee * _NOISE
        if GRID.affine:
            es = _sum2(we, NATIVE)
            ee, ze = ee - es * es * inv_w, ze - es * mean
        qe = gain * ze - ee
        qq = gain * (gain * zz - ze) - qe
        cost = (ee - tl.where(qq > noise, qe * qe / qq, 0.0)) * (step * step)
        better = cost < best
        best = tl.where(better, cost, best)
        best_step, best_level = tl.where(better, step, best_step), tl.where(better, level, best_level)
    return best_step, best_level
