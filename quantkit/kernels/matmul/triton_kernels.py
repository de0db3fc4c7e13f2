"""The Triton kernels of a linear layer: quantizing its inputs, the scaled matmul, and its grouped form.

Input scales are float32 [groups, tokens], so that the scales for one step along the inner dimension are contiguous.
"""

import triton
import triton.language as tl

from quantkit.kernels.triton_numbers import choose_scale, narrow, round_to_codes, widen, widen_scale


@triton.jit(do_not_specialize=["tokens", "tokens_per_scale"])
def quantize_inputs(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    static: tl.tensor,
    tokens: tl.tensor,
    tokens_per_scale: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    MAX_CODE: tl.constexpr,
    MIN_AMAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Quantize one group of columns of BLOCK_M tokens. BLOCK_N is GROUP, rounded up to a power of two."""
    groups: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    group = tl.program_id(0) % groups
    token = (tl.program_id(0) // groups).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    lane = tl.arange(0, BLOCK_N)
    column = group * GROUP + lane
    offset = token[:, None] * COLUMNS + column[None, :]
    mask = (token < tokens)[:, None] & ((lane < GROUP) & (column < COLUMNS))[None, :]
    x = widen(tl.load(values + offset, mask, other=0), NATIVE)

    if static is None:
        _, scale, reciprocal = choose_scale(tl.max(tl.abs(x), 1), tl.float32, MAX_CODE, MIN_AMAX, POWER_OF_TWO)
    else:
        scale = tl.load(static + token // tokens_per_scale, token < tokens, other=1.0)
        reciprocal = tl.div_rn(tl.full((BLOCK_M,), 1.0, tl.float32), scale)
    rounded, _error = round_to_codes(
        tl.clamp(x * reciprocal[:, None], -MAX_CODE, MAX_CODE), codes.dtype.element_ty, NATIVE
    )
    tl.store(codes + offset, rounded, mask)
    # The maximum and the clamp both swallow NaN. Adding x * 0 puts it into the scale, for infinity too.
    tl.store(scales + group * tokens.to(tl.int64) + token, scale + tl.sum(x * 0.0, 1), token < tokens)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Multiply two tiles of codes into float32. Without FP8 instructions use float16, which holds them exactly."""
    if a.dtype == tl.int8:
        sums = tl.dot(a, b, out_dtype=tl.int32).to(tl.float32)
    elif NATIVE:
        sums = tl.dot(a, b)
    else:
        sums = tl.dot(widen(a, False).to(tl.float16), widen(b, False).to(tl.float16))
    return sums


@triton.jit
def _multiply_tile(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    token: tl.tensor,
    first_row: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """Return inputs[token] × weights[first_row : first_row + BLOCK_N]ᵀ as float32. Floats have None for scales.

    Scales are constant over each step of BLOCK_K columns. Each step's FP8 sums are added in float32, because the tensor
    cores' own accumulator keeps only about 14 bits.
    """
    row = tl.minimum(first_row + tl.arange(0, BLOCK_N), rows - 1)
    lane = tl.arange(0, BLOCK_K)
    a_tile = inputs + token.to(tl.int64)[:, None] * COLUMNS + lane[None, :]
    b_tile = weights + row.to(tl.int64)[None, :] * COLUMNS + lane[:, None]
    one_block: tl.constexpr = SCALE_ROWS % BLOCK_N == 0
    if weight_scales is not None:
        scales_per_row: tl.constexpr = (COLUMNS + SCALE_COLUMNS - 1) // SCALE_COLUMNS
        b_scales = weight_scales + (first_row if one_block else row) // SCALE_ROWS * scales_per_row

    scaled_steps: tl.constexpr = GROUP < COLUMNS or SCALE_COLUMNS < COLUMNS
    exact: tl.constexpr = inputs.dtype.element_ty == tl.int8 and not scaled_steps
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if exact else tl.float32)
    for start in tl.range(0, COLUMNS, BLOCK_K):
        if COLUMNS % BLOCK_K == 0:
            a, b = tl.load(a_tile + start), tl.load(b_tile + start)
        else:
            a = tl.load(a_tile + start, (lane < COLUMNS - start)[None, :], other=0.0)
            b = tl.load(b_tile + start, (lane < COLUMNS - start)[:, None], other=0.0)
        if weight_scales is None:
            sums = tl.dot(a, b, sums, input_precision="ieee")
        elif exact:
            sums = tl.dot(a, b, sums, out_dtype=tl.int32)
        elif not scaled_steps:
            sums += _dot(a, b, NATIVE)
        else:
            a_scale = tl.load(input_scales + token + start // GROUP * tokens)
            b_scale = widen_scale(tl.load(b_scales + start // SCALE_COLUMNS))
            if one_block:
                sums += _dot(a, b, NATIVE) * (a_scale * b_scale)[:, None]
            else:
                sums += _dot(a, b, NATIVE) * a_scale[:, None] * b_scale[None, :]
    result = sums.to(tl.float32)
    if weight_scales is not None and not scaled_steps:
        row_scale = widen_scale(tl.load(weight_scales + row // SCALE_ROWS))
        result = result * tl.load(input_scales + token)[:, None] * row_scale[None, :]
    if not NATIVE:  # rounding a GPU's NaN, whose bits are all set, as an integer would carry into the sign
        result = tl.where(result == result, result, float("nan"))
    return result


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """out[tokens, rows] = inputs[tokens, COLUMNS] × weights[rows, COLUMNS]ᵀ, a BLOCK_M × BLOCK_N tile per program."""
    # Programs that run together share a strip of 8 tiles of tokens, which keeps their operands in L2.
    per_strip = 8 * tl.cdiv(rows, BLOCK_N)
    first = tl.program_id(0) // per_strip * 8
    strip = tl.minimum(tl.cdiv(tokens, BLOCK_M) - first, 8)
    pid = tl.program_id(0) % per_strip
    token = (first + pid % strip) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_row = pid // strip * BLOCK_N
    result = _multiply_tile(
        inputs, input_scales, weights, weight_scales, tl.minimum(token, tokens - 1), first_row, tokens, rows,
        COLUMNS, GROUP, SCALE_ROWS, SCALE_COLUMNS, BLOCK_M, BLOCK_N, BLOCK_K, NATIVE,
    )  # fmt: skip
    row = first_row + tl.arange(0, BLOCK_N)
    mask = (token < tokens)[:, None] & (row < rows)[None, :]
    out_tile = out + token.to(tl.int64)[:, None] * rows + row[None, :]
    tl.store(out_tile, narrow(result, out.dtype.element_ty, NATIVE), mask)


@triton.jit(do_not_specialize=["tokens", "experts"], do_not_specialize_on_alignment=["offsets"])
def grouped_matmul(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    sources: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    slot_stride: tl.tensor,
    row_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """out[slot] = inputs[sources[slot]] × weights[e]ᵀ, for each expert e and offsets[e] <= slot < offsets[e + 1].

    Expert e has the tiles of slots from number (offsets[e] - offsets[0]) // BLOCK_M + e on. That leaves room for its
    partial tile, so the host can launch enough programs without waiting for the offsets. Spare programs do nothing.
    """
    row_tiles: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    tile, first_row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * BLOCK_N
    each, base = tl.arange(0, BLOCK_E), tl.load(offsets)
    first_tiles = (tl.load(offsets + each, each < experts, other=0) - base) // BLOCK_M + each
    expert = tl.sum(((first_tiles <= tile) & (each < experts)).to(tl.int32)) - 1
    start, stop = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    start += (tile - (start - base) // BLOCK_M - expert) * BLOCK_M
    if start < stop:
        slot = start + tl.arange(0, BLOCK_M)
        token = tl.minimum(slot, stop - 1)
        if sources is not None:
            token = tl.load(sources + token)
        scales = weight_scales
        if weight_scales is not None:
            grid: tl.constexpr = ((ROWS - 1) // SCALE_ROWS + 1) * ((COLUMNS - 1) // SCALE_COLUMNS + 1)
            scales = weight_scales + expert * grid
        result = _multiply_tile(
            inputs, input_scales, weights + expert.to(tl.int64) * (ROWS * COLUMNS), scales, token, first_row, tokens,
            ROWS, COLUMNS, GROUP, SCALE_ROWS, SCALE_COLUMNS, BLOCK_M, BLOCK_N, BLOCK_K, NATIVE,
        )  # fmt: skip
        row = first_row + tl.arange(0, BLOCK_N)
        mask = (slot < stop)[:, None] & (row < ROWS)[None, :]
        out_tile = out + slot.to(tl.int64)[:, None] * slot_stride + row[None, :] * row_stride
        tl.store(out_tile, narrow(result, out.dtype.element_ty, NATIVE), mask)
