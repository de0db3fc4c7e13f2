"""The Triton kernels. Each reads any dense or scaled source, so decoding and requantizing are fused in.

A program owns one region of the matrix, a block or a row, and walks it in tiles of [ROWS, GROUPS, LANES].
The lanes of a group are neighbouring columns under one source scale. Offsets of regions are 64-bit. Each
program leaves its squared error and its squared values in `sums`.

Reductions are always over a whole tile: Triton 3.6 miscompiles some along one axis of a reshaped tile.
"""

import triton
import triton.language as tl

from quantkit.kernels.triton_numbers import choose_scale, is_power_of_two, narrow, round_to_codes, widen, widen_scale


@triton.jit
def _region(columns: tl.tensor, WALK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The top row and left column of this program's region."""
    program = tl.program_id(0)
    across = tl.cdiv(columns, WALK.width)
    return (program // across).to(tl.int64) * WALK.height, program % across * WALK.width


@triton.jit
def _load_tile(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    step: tl.tensor,
    WALK: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile as float32, zero outside the matrix; its first row's offset, the offsets from there, its mask."""
    top, left = _region(columns, WALK)
    if WALK.height == 1:
        left += step * WALK.groups * WALK.lanes
    else:
        top += step * WALK.rows
    down = tl.arange(0, WALK.rows)[:, None, None]
    group = left + tl.arange(0, WALK.groups)[None, :, None] * WALK.lanes
    column = group + tl.arange(0, WALK.lanes)[None, None, :]
    base, offset, inside = top * columns, down * columns + column, column < columns
    if WALK.height > 1:
        inside &= down < (rows - top).to(tl.int32)
    x = widen(tl.load(values + base + offset, inside, other=0), NATIVE)

    if scales is not None:  # loaded only along the axes where they vary
        if WALK.source_rows == 0:
            index = 0
        elif WALK.source_rows % WALK.rows == 0:
            index = tl.minimum(top, rows - 1) // WALK.source_rows
        else:
            index = tl.minimum(top + down, rows - 1) // WALK.source_rows
        if WALK.source_columns != 0:
            across = tl.cdiv(columns, WALK.source_columns)
            index = index * across + tl.minimum(group, columns - 1) // WALK.source_columns
        x *= widen_scale(tl.load(scales + index))
    return x, base, offset, inside


@triton.jit
def _amax(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, columns: tl.tensor, WALK: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    largest = tl.zeros((WALK.rows, WALK.groups, WALK.lanes), tl.float32)
    for step in range(WALK.steps):
        x, _, _, _ = _load_tile(values, scales, rows, columns, step, WALK, NATIVE)
        largest = tl.maximum(largest, tl.abs(x))
    return tl.max(largest)


@triton.jit(do_not_specialize=["rows"])
def amax(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    WALK: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    tl.store(out + tl.program_id(0), _amax(values, scales, rows, columns, WALK, NATIVE))


@triton.jit(do_not_specialize=["rows"])
def encode(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out_codes: tl.tensor,
    out_scales: tl.tensor,
    sums: tl.tensor,
    tensor_amax: tl.tensor,
    MAX_CODE: tl.constexpr,
    MIN_AMAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    KEEP_SCALES: tl.constexpr,
    WALK: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Encode a region under a scale of its own, or under that of `tensor_amax` if it is given.

    A region of one tile stays in registers. A larger one is read twice, the second time from cache.
    """
    program = tl.program_id(0)
    if KEEP_SCALES:
        old = widen_scale(tl.load(scales + program))
    if WALK.steps == 1:
        x, base, offset, inside = _load_tile(values, scales, rows, columns, 0, WALK, NATIVE)
    if tensor_amax is not None:
        largest = tl.full((), 1.0, tl.float32) * tensor_amax
    elif WALK.steps == 1:
        largest = tl.max(tl.abs(x))
    else:
        largest = _amax(values, scales, rows, columns, WALK, NATIVE)
    if KEEP_SCALES:
        largest = tl.where(is_power_of_two(old), tl.abs(old) * MAX_CODE, largest)
    stored, scale, reciprocal = choose_scale(largest, out_scales.dtype.element_ty, MAX_CODE, MIN_AMAX, POWER_OF_TWO)
    tl.store(out_scales + program, stored, tensor_amax is None or program == 0)

    errors = tl.zeros((WALK.rows, WALK.groups, WALK.lanes), tl.float32)
    squares = errors
    for step in range(WALK.steps):
        if WALK.steps > 1:
            x, base, offset, inside = _load_tile(values, scales, rows, columns, step, WALK, NATIVE)
        quotient = x * reciprocal
        squares = tl.fma(quotient, quotient, squares)
        if tensor_amax is not None:  # under a region's own scale, no quotient rounds past the largest code
            quotient = tl.clamp(quotient, -MAX_CODE, MAX_CODE)
        codes, error = round_to_codes(quotient, out_codes.dtype.element_ty, NATIVE)
        tl.store(out_codes + base + offset, codes, inside)
        errors = tl.fma(error, error, errors)
    tl.store(sums + 2 * program, tl.sum(errors) * scale * scale)
    tl.store(sums + 2 * program + 1, tl.sum(squares) * scale * scale)


@triton.jit(do_not_specialize=["rows"])
def decode(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    WALK: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Write a region as plain floats: a float32 product, then one rounding."""
    errors = tl.zeros((WALK.rows, WALK.groups, WALK.lanes), tl.float32)
    squares = errors
    for step in range(WALK.steps):
        x, base, offset, inside = _load_tile(values, scales, rows, columns, step, WALK, NATIVE)
        stored = narrow(x, out.dtype.element_ty)
        tl.store(out + base + offset, stored, inside)
        error = widen(stored, NATIVE) - x
        errors = tl.fma(error, error, errors)
        squares = tl.fma(x, x, squares)
    tl.store(sums + 2 * tl.program_id(0), tl.sum(errors))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(squares))
