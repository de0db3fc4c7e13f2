"""The Triton kernels. Each reads any dense or scaled source, so decoding and requantizing are fused in.

A tile's columns are indexed as `group + lane`, where the lanes of a group usually share a source scale.
Row offsets are 64-bit. Each program leaves its squared error and its squared values in `sums`.
"""

import triton
import triton.language as tl

from quantkit.kernels.triton_numbers import (
    choose_scale,
    is_power_of_two,
    narrow,
    round_to_codes,
    widen,
    widen_scale,
)


@triton.jit
def _load_scales(
    scales: tl.tensor,
    top: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    lane: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    SOURCE_ROWS: tl.constexpr,
    SOURCE_COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The source scales of a tile, loaded only along the axes where they vary. A block size of 0 is all."""
    if SOURCE_ROWS == 0:
        grid_row = 0
    elif SOURCE_ROWS % HEIGHT == 0:
        grid_row = top // SOURCE_ROWS
    else:
        grid_row = tl.minimum(row, rows - 1) // SOURCE_ROWS
    if SOURCE_COLUMNS == 0:
        index = grid_row
    else:
        if SOURCE_COLUMNS % LANES != 0:
            group = group + lane
        index = grid_row * tl.cdiv(columns, SOURCE_COLUMNS) + tl.minimum(group, columns - 1) // SOURCE_COLUMNS
    return widen_scale(tl.load(scales + index))


@triton.jit
def _load_chunk(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    SOURCE_ROWS: tl.constexpr,
    SOURCE_COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Float32 [GROUPS, LANES] values of one row from column `start`, zero past its end, and their columns."""
    group = start + tl.arange(0, GROUPS)[:, None] * LANES
    lane = tl.arange(0, LANES)[None, :]
    column = group + lane
    x = widen(tl.load(values + row * columns + column, column < columns, other=0), NATIVE)
    if scales is not None:
        x *= _load_scales(scales, row, row, group, lane, row + 1, columns, SOURCE_ROWS, SOURCE_COLUMNS, 1, LANES)
    return x, column


@triton.jit(do_not_specialize=["rows"])
def encode_blocks(
    values: tl.tensor,
    scales: tl.tensor,
    out_codes: tl.tensor,
    out_scales: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    SOURCE_ROWS: tl.constexpr,
    SOURCE_COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
    MAX_CODE: tl.constexpr,
    MIN_AMAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    KEEP_SCALES: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Each program encodes GROUPS neighbouring blocks of HEIGHT × LANES, held in registers."""
    program = tl.program_id(0)
    across = tl.cdiv(columns, GROUPS * LANES)
    grid_row = (program // across).to(tl.int64)
    grid_column = program % across * GROUPS + tl.arange(0, GROUPS)
    top = grid_row * HEIGHT
    down = tl.arange(0, HEIGHT)[None, :, None]
    group = grid_column[:, None, None] * LANES
    lane = tl.arange(0, LANES)[None, None, :]
    offset = down * columns + (group + lane)
    inside = (down < (rows - top).to(tl.int32)) & (group + lane < columns)

    x = widen(tl.load(values + top * columns + offset, inside, other=0), NATIVE)
    if scales is not None:
        x *= _load_scales(
            scales, top, top + down, group, lane, rows, columns, SOURCE_ROWS, SOURCE_COLUMNS, HEIGHT, LANES
        )
    x = tl.reshape(x, (GROUPS, HEIGHT * LANES))
    amax = tl.max(tl.abs(x), 1)
    grid_columns = tl.cdiv(columns, LANES)
    grid_index = grid_row * grid_columns + grid_column
    if KEEP_SCALES:
        old = widen_scale(tl.load(scales + grid_index, grid_column < grid_columns, other=0))
        amax = tl.where(is_power_of_two(old), tl.abs(old) * MAX_CODE, amax)
    stored, scale, reciprocal = choose_scale(amax, out_scales.dtype.element_ty, MAX_CODE, MIN_AMAX, POWER_OF_TWO)

    quotient = x * reciprocal[:, None]
    codes, rounded = round_to_codes(quotient, out_codes.dtype.element_ty, NATIVE)
    tl.store(out_codes + top * columns + offset, tl.reshape(codes, (GROUPS, HEIGHT, LANES)), inside)
    tl.store(out_scales + grid_index, stored, grid_column < grid_columns)
    error = rounded - quotient
    tl.store(sums + 2 * program, tl.sum(tl.sum(error * error, 1) * scale * scale))
    tl.store(sums + 2 * program + 1, tl.sum(tl.sum(quotient * quotient, 1) * scale * scale))


@triton.jit
def _row_amax(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    SOURCE_ROWS: tl.constexpr,
    SOURCE_COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    largest = tl.zeros((GROUPS, LANES), tl.float32)
    for chunk in range(CHUNKS):
        start = chunk * GROUPS * LANES
        x, _ = _load_chunk(values, scales, row, start, columns, SOURCE_ROWS, SOURCE_COLUMNS, GROUPS, LANES, NATIVE)
        largest = tl.maximum(largest, tl.abs(x))
    return tl.max(largest)


@triton.jit
def amax_rows(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    SOURCE_ROWS: tl.constexpr,
    SOURCE_COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    amax = _row_amax(values, scales, row, columns, SOURCE_ROWS, SOURCE_COLUMNS, CHUNKS, GROUPS, LANES, NATIVE)
    tl.store(out + row, amax)


@triton.jit
def encode_rows(
    values: tl.tensor,
    scales: tl.tensor,
    out_codes: tl.tensor,
    out_scales: tl.tensor,
    sums: tl.tensor,
    tensor_amax: tl.tensor,
    columns: tl.tensor,
    SOURCE_ROWS: tl.constexpr,
    SOURCE_COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    MAX_CODE: tl.constexpr,
    MIN_AMAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Each program encodes one row: under a scale of its own, or under that of `tensor_amax` if given.

    A row that needs its own scale and spans several chunks is read twice, the second time from cache.
    """
    row = tl.program_id(0).to(tl.int64)
    if CHUNKS == 1:
        x, column = _load_chunk(values, scales, row, 0, columns, SOURCE_ROWS, SOURCE_COLUMNS, GROUPS, LANES, NATIVE)
    if tensor_amax is not None:
        amax = tl.full((), 1.0, tl.float32) * tensor_amax
    elif CHUNKS == 1:
        amax = tl.max(tl.abs(x))
    else:
        amax = _row_amax(values, scales, row, columns, SOURCE_ROWS, SOURCE_COLUMNS, CHUNKS, GROUPS, LANES, NATIVE)
    stored, scale, reciprocal = choose_scale(amax, out_scales.dtype.element_ty, MAX_CODE, MIN_AMAX, POWER_OF_TWO)
    tl.store(out_scales + row, stored, tensor_amax is None or row == 0)

    errors = tl.zeros((GROUPS, LANES), tl.float32)
    squares = tl.zeros((GROUPS, LANES), tl.float32)
    for chunk in range(CHUNKS):
        if CHUNKS > 1:
            start = chunk * GROUPS * LANES
            x, column = _load_chunk(
                values, scales, row, start, columns, SOURCE_ROWS, SOURCE_COLUMNS, GROUPS, LANES, NATIVE
            )
        quotient = x * reciprocal
        codes, rounded = round_to_codes(quotient, out_codes.dtype.element_ty, NATIVE)
        tl.store(out_codes + row * columns + column, codes, column < columns)
        errors += (rounded - quotient) * (rounded - quotient)
        squares += quotient * quotient
    tl.store(sums + 2 * row, tl.sum(errors) * scale * scale)
    tl.store(sums + 2 * row + 1, tl.sum(squares) * scale * scale)


@triton.jit
def decode_rows(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    columns: tl.tensor,
    SOURCE_ROWS: tl.constexpr,
    SOURCE_COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Each program writes one row as plain floats: a float32 product, then one rounding."""
    row = tl.program_id(0).to(tl.int64)
    errors = tl.zeros((GROUPS, LANES), tl.float32)
    squares = tl.zeros((GROUPS, LANES), tl.float32)
    for chunk in range(CHUNKS):
        start = chunk * GROUPS * LANES
        x, column = _load_chunk(values, scales, row, start, columns, SOURCE_ROWS, SOURCE_COLUMNS, GROUPS, LANES, NATIVE)
        stored = narrow(x, out.dtype.element_ty)
        tl.store(out + row * columns + column, stored, column < columns)
        error = widen(stored, NATIVE) - x
        errors = tl.fma(error, error, errors)
        squares = tl.fma(x, x, squares)
    tl.store(sums + 2 * row, tl.sum(errors))
    tl.store(sums + 2 * row + 1, tl.sum(squares))
