"""Rounding, packing and decoding on a CPU. Here the lanes are neighbouring weights of one group."""

import numpy as np

from quantkit.kernels.ggml.cpu_numbers import LEVEL_TABLE, nearest_integer, nearest_level, reciprocal
from quantkit.kernels.ggml.cpu_simd import (
    LANES,
    Array,
    Lanes,
    clamp,
    copysign,
    floor,
    fma,
    inlined,
    kernel,
    load,
    magnitude,
    spread,
    store,
    where,
)
from quantkit.kernels.ggml.grids import Grid


@inlined
def _plain_code(x: Lanes, d: Lanes, dmin: Lanes, grid: Grid) -> Lanes:
    """As ggml rounds where it does not search: by the factors before they become float16, and not to even."""
    quotient = (x + dmin) * where(magnitude(1.0 / d) < np.inf, 1.0 / d, 0.0)
    if grid.low == -grid.high:
        code = copysign(floor(magnitude(quotient) + 0.49999997), quotient)  # 0.5 would carry the float below it up
    else:
        code = floor(quotient + (0.5 - grid.low)) + grid.low
    return clamp(code, grid.low, grid.high)


@kernel
def round_codes(
    values: Array, grid: Grid, factors: Array, stored: Array, multipliers: Array, plain: bool, codes: Array, sums: Array
) -> None:
    """`stored` is `factors` after rounding to float16. `sums` is [2, lanes]: squared errors, squared values."""
    errors = squares = spread(0.0)
    low, high, runs, groups = spread(grid.low), spread(grid.high), grid.group_size // LANES, multipliers.shape[2]
    for block in range(len(values)):
        block_errors = block_squares = spread(0.0)
        for group in range(groups):
            step = spread(stored[block, 0]) * multipliers[block, 0, group]
            offset = spread(stored[block, 1]) * multipliers[block, 1, group]
            start = (block * groups + group) * runs
            for i in range(start, start + runs):
                x = load(values, i)
                if plain:
                    level = code = _plain_code(x, spread(factors[block, 0]), spread(factors[block, 1]), grid)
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
    """Add int8 `items` to `blocks`, in which their bits are clear. `pieces` has a uint8 row for each `Piece`."""
    for block in range(len(blocks)):
        for i in range(len(pieces)):
            bits = (items[block, pieces[i, 0]] + bias) >> (pieces[i, 1] & 7) & pieces[i, 4]
            blocks[block, pieces[i, 2]] |= bits << (pieces[i, 3] & 7)


@kernel
def unpack_field(blocks: Array, pieces: Array, bias: int, items: Array) -> None:
    """The reverse of `pack_field`."""
    for block in range(len(blocks)):
        for i in range(items.shape[1]):
            items[block, i] = -bias
        for i in range(len(pieces)):
            bits = blocks[block, pieces[i, 2]] >> (pieces[i, 3] & 7) & pieces[i, 4]
            items[block, pieces[i, 0]] += bits << (pieces[i, 1] & 7)


@kernel
def expand(codes: Array, grid: Grid, factors: Array, multipliers: Array, out: Array) -> None:
    """The values that codes stand for. Nonlinear `codes` are overwritten with their levels."""
    runs, groups = grid.group_size // LANES, multipliers.shape[2]
    for block in range(len(codes)):
        if grid.nonlinear:
            for i in range(grid.size):
                codes[block, i] = LEVEL_TABLE[codes[block, i] & 15]
        for group in range(groups):
            step = spread(factors[block, 0]) * multipliers[block, 0, group]
            offset = spread(factors[block, 1]) * multipliers[block, 1, group] if grid.affine else spread(0.0)
            start = (block * groups + group) * runs
            for i in range(start, start + runs):
                store(out, i, step * load(codes, i) - offset)
