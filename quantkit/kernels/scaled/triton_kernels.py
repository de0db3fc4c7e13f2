"""The Triton kernels. Each reads any dense or scaled source, so decoding and requantizing are fused in.

A program owns one region of the matrix, a scale block or a row, and loops over it in tiles of [runs, lanes]. A run is
up to 16 neighbouring elements under one source scale, which one thread loads at once and reduces by itself. Offsets of
regions are 64-bit. Each program writes its sums of squared errors and squared values to `sums`.

Tiles are never reshaped: Triton 3.6 miscompiles some reductions along one axis of a reshaped tile.
"""

import triton
import triton.language as tl

from quantkit.kernels.triton_numbers import (
    absmax_of_runs,
    choose_scale,
    is_power_of_two,
    narrow,
    round_to_codes,
    subtract,
    widen,
    widen_scale,
)


@triton.jit
def _load_tile(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, step: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile (zero outside the matrix), each run's scale, the region's offset, and the offsets and mask."""
    regions_across: tl.constexpr = (TILING.columns + TILING.width - 1) // TILING.width
    runs_per_row: tl.constexpr = TILING.width // TILING.lanes
    top = (tl.program_id(0) // regions_across).to(tl.int64) * TILING.height
    left = tl.program_id(0) % regions_across * TILING.width
    run = tl.arange(0, TILING.runs)
    if TILING.height == 1:
        row = tl.zeros((TILING.runs,), tl.int32)
        first = left + (step * TILING.runs + run) * TILING.lanes
    else:
        row = step * (TILING.runs // runs_per_row) + run // runs_per_row
        first = left + run % runs_per_row * TILING.lanes
    column = first[:, None] + tl.arange(0, TILING.lanes)[None, :]
    mask = tl.full((TILING.runs, TILING.lanes), True, tl.int1)
    if TILING.columns % TILING.width != 0:
        mask &= column < TILING.columns
        first = tl.minimum(first, TILING.columns - 1)
    base, offset = top * TILING.columns, row[:, None] * TILING.columns + column
    if TILING.ragged_rows:
        mask &= (row < (rows - top).to(tl.int32))[:, None]
        row = tl.minimum(row, (rows - top - 1).to(tl.int32))
    stored = tl.load(values + base + offset, mask, other=0)

    scale = tl.full((TILING.runs,), 1.0, tl.float32)
    if scales is not None:  # indexed only along the axes where they vary within the region
        index = 0
        if TILING.source_rows != 0:
            index = (top if TILING.source_rows % TILING.height == 0 else top + row) // TILING.source_rows
        if TILING.source_columns != 0:
            grid_column = (left if TILING.source_columns % TILING.width == 0 else first) // TILING.source_columns
            index = index * ((TILING.columns + TILING.source_columns - 1) // TILING.source_columns) + grid_column
        scale *= widen_scale(tl.load(scales + index))
    return stored, scale, base, offset, mask


@triton.jit
def _amax(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, TILING: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    largest = tl.zeros((TILING.runs,), tl.float32)
    for step in tl.range(TILING.steps, loop_unroll_factor=TILING.unroll):
        stored, scale, _, _, _ = _load_tile(values, scales, rows, step, TILING)
        # Rounding is monotonic, so the largest code times the scale is the largest decoded value.
        largest = tl.maximum(largest, absmax_of_runs(stored, NATIVE) * tl.abs(scale))
    return tl.max(largest, 0)


@triton.jit(do_not_specialize=["rows"])
def amax(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, out: tl.tensor, TILING: tl.constexpr, NATIVE: tl.constexpr
) -> None:
    tl.store(out + tl.program_id(0), _amax(values, scales, rows, TILING, NATIVE))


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
    TILING: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Encode a region with a scale from its own absmax, or from `tensor_amax` if that is given.

    For its own absmax the region is read twice, the second time from cache. With a single tile the compiler merges the
    two loads, provided that no store comes between them.
    """
    program = tl.program_id(0)
    if tensor_amax is None:
        largest = _amax(values, scales, rows, TILING, NATIVE)
    else:
        largest = tl.full((), 1.0, tl.float32) * tensor_amax
    if KEEP_SCALES:
        old = widen_scale(tl.load(scales + program))
        largest = tl.where(is_power_of_two(old), tl.abs(old) * MAX_CODE, largest)
    new, out_scale, reciprocal = choose_scale(largest, out_scales.dtype.element_ty, MAX_CODE, MIN_AMAX, POWER_OF_TWO)

    errors = tl.zeros((TILING.runs,), tl.float32)
    squares = errors
    for step in tl.range(TILING.steps, loop_unroll_factor=TILING.unroll):
        stored, scale, base, offset, mask = _load_tile(values, scales, rows, step, TILING)
        if POWER_OF_TWO:  # multiplying by a power of two is exact, so it may come first
            quotient = widen(stored, NATIVE) * (scale * reciprocal)[:, None]
        else:
            quotient = widen(stored, NATIVE) * scale[:, None] * reciprocal
        squares += tl.sum(quotient * quotient, 1)
        if tensor_amax is not None:  # under a region's own scale, no quotient rounds past the largest code
            quotient = tl.clamp(quotient, -MAX_CODE, MAX_CODE)
        codes, error = round_to_codes(quotient, out_codes.dtype.element_ty, NATIVE)
        tl.store(out_codes + base + offset, codes, mask)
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
    TILING: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Decode a region to plain floats: a float32 multiplication, then one rounding."""
    errors = tl.zeros((TILING.runs,), tl.float32)
    squares = errors
    for step in tl.range(TILING.steps, loop_unroll_factor=TILING.unroll):
        stored, scale, base, offset, mask = _load_tile(values, scales, rows, step, TILING)
        x = widen(stored, NATIVE) * scale[:, None]
        result = narrow(x, out.dtype.element_ty, NATIVE)
        tl.store(out + base + offset, result, mask)
        error = subtract(widen(result, NATIVE), x, NATIVE)
        errors += tl.sum(error * error, 1)
        squares += tl.sum(x * x, 1)
    tl.store(sums + 2 * tl.program_id(0), tl.sum(errors, 0))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(squares, 0))
