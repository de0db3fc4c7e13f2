"""The Triton kernels of an 8-bit linear layer: quantizing its inputs, and the scaled matmul.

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
    """out[tokens, rows] = inputs[tokens, COLUMNS] × weights[rows, COLUMNS]ᵀ, a BLOCK_M × BLOCK_N tile per program.

    Scales are constant over each step of BLOCK_K columns. Each step's FP8 sums are added in float32, because the tensor
    cores' own accumulator keeps only about 14 bits.
    """
    # Programs that run together share a strip of 8 tiles of tokens, which keeps their operands in L2.
    per_strip = 8 * tl.cdiv(rows, BLOCK_N)
    first = tl.program_id(0) // per_strip * 8
    strip = tl.minimum(tl.cdiv(tokens, BLOCK_M) - first, 8)
    pid = tl.program_id(0) % per_strip
    token = (first + pid % strip) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = pid // strip * BLOCK_N + tl.arange(0, BLOCK_N)
    read_token, read_row = tl.minimum(token, tokens - 1), tl.minimum(row, rows - 1)

    lane = tl.arange(0, BLOCK_K)
    a_tile = inputs + read_token.to(tl.int64)[:, None] * COLUMNS + lane[None, :]
    b_tile = weights + read_row.to(tl.int64)[None, :] * COLUMNS + lane[:, None]
    a_scales = input_scales + read_token
    scales_per_row: tl.constexpr = (COLUMNS + SCALE_COLUMNS - 1) // SCALE_COLUMNS
    one_block: tl.constexpr = SCALE_ROWS % BLOCK_N == 0
    b_scales = weight_scales + (pid // strip * BLOCK_N if one_block else read_row) // SCALE_ROWS * scales_per_row

    grouped: tl.constexpr = GROUP < COLUMNS or SCALE_COLUMNS < COLUMNS
    exact: tl.constexpr = inputs.dtype.element_ty == tl.int8 and not grouped
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if exact else tl.float32)
    for start in tl.range(0, COLUMNS, BLOCK_K):
        if COLUMNS % BLOCK_K == 0:
            a, b = tl.load(a_tile + start), tl.load(b_tile + start)
        else:
            a = tl.load(a_tile + start, (lane < COLUMNS - start)[None, :], other=0.0)
            b = tl.load(b_tile + start, (lane < COLUMNS - start)[:, None], other=0.0)
        if exact:
            sums = tl.dot(a, b, sums, out_dtype=tl.int32)
        else:
            a_scale = tl.load(a_scales + start // GROUP * tokens)
            b_scale = widen_scale(tl.load(b_scales + start // SCALE_COLUMNS))
            if one_block:
                sums += _dot(a, b, NATIVE) * (a_scale * b_scale)[:, None]
            else:
                sums += _dot(a, b, NATIVE) * a_scale[:, None] * b_scale[None, :]
    result = sums.to(tl.float32)
    if exact:
        b_scale = widen_scale(tl.load(weight_scales + read_row // SCALE_ROWS))
        result = result * tl.load(a_scales)[:, None] * b_scale[None, :]
    mask = (token < tokens)[:, None] & (row < rows)[None, :]
    out_tile = out + token.to(tl.int64)[:, None] * rows + row[None, :]
    tl.store(out_tile, narrow(result, out.dtype.element_ty, NATIVE), mask)
