"""Rounding, packing and decoding on a CPU. In the kernels, the lanes are neighbouring weights of one sub-block."""

from itertools import pairwise

import numpy as np

from quantkit.kernels.ggml.grids import LEVELS, Grid
from quantkit.kernels.ggml.search_settings import ROUNDER, SMALLEST_DIVISOR
from quantkit.kernels.minifloats import FLOAT16, to_half, to_minifloat
from quantkit.kernels.simd import (
    LANES,
    Array,
    Lanes,
    clamp,
    copysign,
    fabs,
    first_lane,
    floor,
    fma,
    inlined,
    insert_bits,
    kernel,
    load,
    max_across,
    maximum,
    splat,
    store,
    where,
)

_HALF_INFINITY = float(0x7C00)
LEVEL_TABLE = np.array(LEVELS, np.float32)
_MIDPOINTS = np.array([(below + above) / 2 for below, above in pairwise(LEVELS)], np.float32)


@inlined
def reciprocal(a: Lanes) -> Lanes:
    """Return 1 / a, or 0 for a tiny `a`: such a step is 0 in float16, and such a sum leaves nothing to fit."""
    return where(fabs(a) > SMALLEST_DIVISOR, 1.0 / a, 0.0)


@inlined
def nearest_integer(a: Lanes, b: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """Round a·b to the nearest integer between `low` and `high`. NaN gives `low`."""
    return clamp(fma(a, b, ROUNDER), low + ROUNDER, high + ROUNDER) - ROUNDER


@inlined
def nearest_level(a: Lanes) -> tuple[Lanes, Lanes]:
    """Return the nearest entry of the nonlinear codebook, and its code."""
    level, code = splat(LEVEL_TABLE[0]), splat(0.0)
    for i in range(15):
        above = a > _MIDPOINTS[i]
        level, code = where(above, LEVEL_TABLE[i + 1], level), where(above, i + 1, code)
    return level, code


@inlined
def _legacy_code(x: Lanes, d: Lanes, dmin: Lanes, grid: Grid) -> Lanes:
    """Round as ggml's legacy rule does: with d and dmin still in float32, and with ties not going to even."""
    quotient = (x + dmin) * _legacy_inverse(d)
    return clamp(floor(quotient + (0.5 - grid.low)) + grid.low, grid.low, grid.high)


@inlined
def _legacy_inverse(d: Lanes) -> Lanes:
    return where(fabs(1.0 / d) < np.inf, 1.0 / d, 0.0)


@kernel
def encode_q8_0(values: Array, blocks: Array, halves: Array, work: Array, sums: Array) -> None:
    """Scale, round and pack in one pass, by ggml's rule. `blocks` and `halves` are the output as int8 and as int16.

    `work` is [3, lanes], for the scales of 16 blocks at a time. `sums` gets [2, lanes]: squared errors and values.
    """
    errors = squares = splat(0.0)
    for first in range(0, len(values), LANES):
        count = min(LANES, len(values) - first)
        for lane in range(count):
            a, b = load(values, 2 * (first + lane)), load(values, 2 * (first + lane) + 1)
            magnitudes = where(fma(a, 0.0, fma(b, 0.0, 1.0)) > 0.0, maximum(fabs(a), fabs(b)), np.inf)  # for NaN too
            work[0, lane] = first_lane(max_across(magnitudes))
        d = load(work, 0) / 127.0
        store(work, 0, _legacy_inverse(d))
        store(work, 1, to_half(d))
        store(work, 2, where(to_half(d) < np.inf, to_minifloat(d, FLOAT16)[1], _HALF_INFINITY))
        run_errors = run_squares = splat(0.0)
        for lane in range(count):
            halves[first + lane, 0] = work[2, lane]
            for i in range(2):
                x = load(values, 2 * (first + lane) + i)
                quotient = x * work[0, lane]
                code = copysign(floor(fabs(quotient) + 0.49999997), quotient)  # 0.5 would round up the float below 0.5
                code = clamp(code, -127.0, 127.0)
                store(blocks[first + lane, 2:], i, code)
                error = code * work[1, lane] - x
                run_errors, run_squares = fma(error, error, run_errors), fma(x, x, run_squares)
        errors, squares = errors + run_errors, squares + run_squares
    store(sums, 0, errors)
    store(sums, 1, squares)


@kernel
def round_codes(
    values: Array,
    grid: Grid,
    dm: Array,
    scales_mins: Array,
    legacy_rule: bool,
    codes: Array,
    sums: Array,
) -> None:
    """Round to `codes`. `sums` gets [2, lanes]: squared errors and values."""
    errors = squares = splat(0.0)
    low, high, vectors, sub_blocks = splat(grid.low), splat(grid.high), grid.sub_size // LANES, scales_mins.shape[2]
    for block in range(len(values)):
        block_errors = block_squares = splat(0.0)
        d, dmin = to_half(splat(dm[block, 0])), to_half(splat(dm[block, 1]))
        for sub in range(sub_blocks):
            step, offset = d * scales_mins[block, 0, sub], dmin * scales_mins[block, 1, sub]
            start = (block * sub_blocks + sub) * vectors
            for i in range(start, start + vectors):
                x = load(values, i)
                if legacy_rule:
                    level = code = _legacy_code(x, splat(dm[block, 0]), splat(dm[block, 1]), grid)
                elif grid.nonlinear:
                    level, code = nearest_level(x * reciprocal(step))
                else:
                    level = code = nearest_integer(x + offset, reciprocal(step), low, high)
                store(codes, i, code)
                error = step * level - offset - x
                block_errors, block_squares = fma(error, error, block_errors), fma(x, x, block_squares)
        errors, squares = errors + block_errors, squares + block_squares
    store(sums, 0, errors)
    store(sums, 1, squares)


@kernel
def pack_field(items: Array, runs: Array, bias: int, blocks: Array) -> None:
    """Pack int8 `items` into `blocks`, where their bits must be clear.

    Each row of `runs` is a `Piece` and a count: 1, or 16 if the next items go to the next bytes in the same way.
    """
    for block in range(len(blocks)):
        for run in range(len(runs)):
            source, target = items[block, runs[run, 0] :], blocks[block, runs[run, 2] :]
            down, up, mask = runs[run, 1] & 7, runs[run, 3] & 7, runs[run, 4]
            if runs[run, 5] == LANES:
                insert_bits(source, bias, down, mask, up, target)
            else:
                target[0] |= ((source[0] + bias) >> down & mask) << up


@kernel
def unpack_field(blocks: Array, runs: Array, bias: int, items: Array) -> None:
    """Unpack int8 `items` from `blocks`: the inverse of `pack_field`."""
    for block in range(len(blocks)):
        for i in range(items.shape[1]):
            items[block, i] = 0
        for run in range(len(runs)):
            source, target = blocks[block, runs[run, 2] :], items[block, runs[run, 0] :]
            down, up, mask = runs[run, 3] & 7, runs[run, 1] & 7, runs[run, 4]
            if runs[run, 5] == LANES:
                insert_bits(source, 0, down, mask, up, target)
            else:
                target[0] |= (source[0] >> down & mask) << up
        for i in range(items.shape[1]):
            items[block, i] -= bias


@kernel
def dequantize(codes: Array, grid: Grid, dm: Array, scales_mins: Array, out: Array) -> None:
    """Write the float32 values of `codes` to `out`. Nonlinear `codes` are overwritten with their levels."""
    vectors, sub_blocks = grid.sub_size // LANES, scales_mins.shape[2]
    for block in range(len(codes)):
        if grid.nonlinear:
            for i in range(grid.size):
                codes[block, i] = LEVEL_TABLE[codes[block, i] & 15]
        for sub in range(sub_blocks):
            step = splat(dm[block, 0]) * scales_mins[block, 0, sub]
            offset = splat(dm[block, 1]) * scales_mins[block, 1, sub] if grid.affine else splat(0.0)
            start = (block * sub_blocks + sub) * vectors
            for i in range(start, start + vectors):
                store(out, i, step * load(codes, i) - offset)
