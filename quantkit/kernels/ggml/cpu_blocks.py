"""Rounding, packing and decoding on a CPU. In the kernels, the lanes are neighbouring weights of one sub-block."""

from itertools import pairwise

import numpy as np

from quantkit.kernels.ggml.cpu_simd import (
    LANES,
    Array,
    Lanes,
    binade,
    clamp,
    copysign,
    fabs,
    floor,
    fma,
    inlined,
    kernel,
    load,
    maximum,
    splat,
    store,
    where,
)
from quantkit.kernels.ggml.grids import LEVELS, Grid
from quantkit.kernels.ggml.search_settings import ROUNDER, SMALLEST_DIVISOR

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
def to_half(a: Lanes) -> Lanes:
    """Round to float16 by arithmetic, since numba cannot link LLVM's conversion on CPUs that lack the instruction."""
    rounder = maximum(binade(a), 2.0**-14) * (1.5 * 2**13)
    rounded = (a + rounder) - rounder
    return where(fabs(rounded) > 65504.0, copysign(np.inf, a), rounded)


@inlined
def _legacy_code(x: Lanes, d: Lanes, dmin: Lanes, grid: Grid) -> Lanes:
    """Round as ggml's legacy rule does: with d and dmin still in float32, and with ties not going to even."""
    quotient = (x + dmin) * where(fabs(1.0 / d) < np.inf, 1.0 / d, 0.0)
    if grid.low == -grid.high:
        code = copysign(floor(fabs(quotient) + 0.49999997), quotient)  # 0.5 would round up the float below 0.5
    else:
        code = floor(quotient + (0.5 - grid.low)) + grid.low
    return clamp(code, grid.low, grid.high)


@kernel
def round_codes(
    values: Array,
    grid: Grid,
    dm: Array,
    stored: Array,
    scales_mins: Array,
    legacy_rule: bool,
    codes: Array,
    sums: Array,
) -> None:
    """Round to `codes`. `stored` is `dm` rounded to float16. `sums` gets [2, lanes]: squared errors and values."""
    errors = squares = splat(0.0)
    low, high, vectors, sub_blocks = splat(grid.low), splat(grid.high), grid.sub_size // LANES, scales_mins.shape[2]
    for block in range(len(values)):
        block_errors = block_squares = splat(0.0)
        for sub in range(sub_blocks):
            step = splat(stored[block, 0]) * scales_mins[block, 0, sub]
            offset = splat(stored[block, 1]) * scales_mins[block, 1, sub]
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
def pack_field(items: Array, pieces: Array, bias: int, blocks: Array) -> None:
    """Pack int8 `items` into `blocks`, where their bits must be clear. `pieces` has a uint8 row for each `Piece`."""
    for block in range(len(blocks)):
        for i in range(len(pieces)):
            bits = (items[block, pieces[i, 0]] + bias) >> (pieces[i, 1] & 7) & pieces[i, 4]
            blocks[block, pieces[i, 2]] |= bits << (pieces[i, 3] & 7)


@kernel
def unpack_field(blocks: Array, pieces: Array, bias: int, items: Array) -> None:
    """Unpack int8 `items` from `blocks`: the inverse of `pack_field`."""
    for block in range(len(blocks)):
        for i in range(items.shape[1]):
            items[block, i] = -bias
        for i in range(len(pieces)):
            bits = blocks[block, pieces[i, 2]] >> (pieces[i, 3] & 7) & pieces[i, 4]
            items[block, pieces[i, 0]] += bits << (pieces[i, 1] & 7)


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
