"""The Triton kernels. Each reads any dense or scaled source, so decoding and requantizing are fused in.

A program owns one region of the matrix, a block or a row, and walks it in tiles of [runs, lanes]. A run is
up to 16 neighbouring elements under one source scale, which one thread loads at once and reduces without
talking to others. Offsets of regions are 64-bit. Each program leaves its squared error and its squared
values in `sums`.

Tiles are never reshaped: Triton 3.6 miscompiles some reductions along one axis of a reshaped tile.
"""

import triton
import triton.language as tl

from quantkit.kernels.triton_numbers import (
    choose_scale,
    is_power_of_two,
    largest_of_runs,
    narrow,
    round_to_codes,
    subtract,
    widen,
    widen_scale,
)


@triton.jit
def _load_tile(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, step: tl.tensor, WALK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The stored tile, zero outside the matrix; each run's scale; the region's offset, the tile's, its mask."""
    across: tl.constexpr = (WALK.columns + WALK.width - 1) // WALK.width
    runs_per_row: tl.constexpr = WALK.width // WALK.lanes
    top = (tl.program_id(0) // across).to(tl.int64) * WALK.height
    left = tl.program_id(0) % across * WALK.width
    run = tl.arange(0, WALK.runs)
    if WALK.height == 1:
        down = tl.zeros((WALK.runs,), tl.int32)
        first = left + (step * WALK.runs + run) * WALK.lanes
    else:
        down = step * (WALK.runs // runs_per_row) + run // runs_per_row
        first = left + run % runs_per_row * WALK.lanes
    column = first[:, None] + tl.arange(0, WALK.lanes)[None, :]
    inside = tl.full((WALK.runs, WALK.lanes), True, tl.int1)
    if WALK.columns % WALK.width != 0:
        inside &= column < WALK.columns
        first = tl.minimum(first, WALK.columns - 1)
    base, offset = top * WALK.columns, down[:, None] * WALK.columns + column
    if WALK.ragged_rows:
        inside &= (down < (rows - top).to(tl.int32))[:, None]
        down = tl.minimum(down, (rows - top - 1).to(tl.int32))
    stored = tl.load(values + base + offset, inside, other=0)

    scale = tl.full((WALK.runs,), 1.0, tl.float32)
    if scales is not None:  # indexed only along the axes where they vary within the region
        index = 0
        if WALK.source_rows != 0:
            index = (top if WALK.source_rows % WALK.height == 0 else top + down) // WALK.source_rows
        if WALK.source_columns != 0:
            grid_column = (left if WALK.source_columns % WALK.width == 0 else first) // WALK.source_columns
            index = index * ((WALK.columns + WALK.source_columns - 1) // WALK.source_columns) + grid_column
        scale *= widen_scale(tl.load(scales + index))
    return stored, scale, base, offset, inside


@triton.jit
def _amax(values: tl.tensor, scales: tl.tensor, rows: tl.tensor, WALK: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    largest = tl.zeros((WALK.runs,), tl.float32)
    for step in tl.range(WALK.steps, loop_unroll_factor=WALK.unroll):
        stored, scale, _, _, _ = _load_tile(values, scales, rows, step, WALK)
        # Rounding is monotonic, so the largest code times the scale is the largest decoded value.
        largest = tl.maximum(largest, largest_of_runs(stored, NATIVE) * tl.abs(scale))
    return tl.max(largest, 0)


@triton.jit(do_not_specialize=["rows"])
def amax(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, out: tl.tensor, WALK: tl.constexpr, NATIVE: tl.constexpr
) -> None:
    tl.store(out + tl.program_id(0), _amax(values, scales, rows, WALK, NATIVE))


@triton.jit(do_not_specialize=["rows"])
def encode(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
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

    For its own scale the region is read twice, the second time from cache. With a single tile the compiler
    merges the two loads, provided that no store comes between them.
    """
    program = tl.program_id(0)
    if tensor_amax is None:
        largest = _amax(values, scales, rows, WALK, NATIVE)
    else:
        largest = tl.full((), 1.0, tl.float32) * tensor_amax
    if KEEP_SCALES:
        old = widen_scale(tl.load(scales + program))
        largest = tl.where(is_power_of_two(old), tl.abs(old) * MAX_CODE, largest)
    new, out_scale, reciprocal = choose_scale(largest, out_scales.dtype.element_ty, MAX_CODE, MIN_AMAX, POWER_OF_TWO)

    errors = tl.zeros((WALK.runs,), tl.float32)
    squares = errors
    for step in tl.range(WALK.steps, loop_unroll_factor=WALK.unroll):
        stored, scale, base, offset, inside = _load_tile(values, scales, rows, step, WALK)
        if POWER_OF_TWO:  # multiplying by a power of two is exact, so it may come first
            quotient = widen(stored, NATIVE) * (scale * reciprocal)[:, None]
        else:
            quotient = widen(stored, NATIVE) * scale[:, None] * reciprocal
        squares += tl.sum(quotient * quotient, 1)
        if tensor_amax is not None:  # under a region's own scale, no quotient rounds past the largest code
            quotient = tl.clamp(quotient, -MAX_CODE, MAX_CODE)
        codes, error = round_to_codes(quotient, out_codes.dtype.element_ty, NATIVE)
        tl.store(out_codes + base + offset, codes, inside)
        errors += tl.sum(error * error, 1)
    tl.store(out_scales + program, new, tensor_amax is None or program == 0)
    tl.store(sums + 2 * program, tl.sum(errors, 0) * out_scale * out_scale)
    tl.store(sums + 2 * program + 1, tl.sum(squares, 0) * out_scale * out_scale)


@triton.jit(do_not_specialize=["rows"])
def decode(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    WALK: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Write a region as plain floats: a float32 product, then one rounding."""
    errors = tl.zeros((WALK.runs,), tl.float32)
    squares = errors
    for step in tl.range(WALK.steps, loop_unroll_factor=WALK.unroll):
        stored, scale, base, offset, inside = _load_tile(values, scales, rows, step, WALK)
        x = widen(stored, NATIVE) * scale[:, None]
        result = narrow(x, out.dtype.element_ty, NATIVE)
        tl.store(out + base + offset, result, inside)
        error = subtract(widen(result, NATIVE), x, NATIVE)
        errors += tl.sum(error * error, 1)
        squares += tl.sum(x * x, 1)
    tl.store(sums + 2 * tl.program_id(0), tl.sum(errors, 0))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(squares, 0))
