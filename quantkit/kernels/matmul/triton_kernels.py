"""The Triton kernels of an 8-bit linear layer: quantizing its inputs, and the scaled matrix product.

Input scales are float32 [groups, tokens], so that those of one step along the inner dimension lie together.
"""

import triton
import triton.language as tl

from quantkit.kernels.triton_numbers import choose_scale, narrow, round_to_codes, widen, widen_scale


@triton.jit(do_not_specialize=["tokens", "tokens_per_given"])
def quantize_inputs(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    given: tl.tensor,
    tokens: tl.tensor,
    tokens_per_given: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    MAX_CODE: tl.constexpr,
    MIN_AMAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """A program takes one group of columns of HEIGHT tokens. WIDTH is GROUP, rounded up to a power of two."""
    groups: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    group = tl.program_id(0) % groups
    token = (tl.program_id(0) // groups).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    lane = tl.arange(0, WIDTH)
    column = group * GROUP + lane
    offset = token[:, None] * COLUMNS + column[None, :]
    inside = (token < tokens)[:, None] & ((lane < GROUP) & (column < COLUMNS))[None, :]
    x = widen(tl.load(values + offset, inside, other=0), NATIVE)

    if given is None:
        _, scale, reciprocal = choose_scale(tl.max(tl.abs(x), 1), tl.float32, MAX_CODE, MIN_AMAX, POWER_OF_TWO)
    else:
        scale = tl.load(given + token // tokens_per_given, token < tokens, other=1.0)
        reciprocal = tl.div_rn(tl.full((HEIGHT,), 1.0, tl.float32), scale)
    rounded, _error = round_to_codes(
        tl.clamp(x * reciprocal[:, None], -MAX_CODE, MAX_CODE), codes.dtype.element_ty, NATIVE
    )
    tl.store(codes + offset, rounded, inside)
    # The maximum and the clamp both swallow NaN. Zero times a value that is not finite carries it on.
    tl.store(scales + group * tokens.to(tl.int64) + token, scale + tl.sum(x * 0.0, 1), token < tokens)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Float32 sums of products of codes. Without FP8 instructions, float16 holds the codes exactly."""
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
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """out[tokens, rows] = inputs[tokens, COLUMNS] × weights[rows, COLUMNS]ᵀ, a tile of HEIGHT × WIDTH per program.

    Scales are constant over each step of DEPTH columns. Each step's FP8 sums are added in float32, because the
    tensor cores' own accumulator keeps only about 14 bits.
    """
    # Programs that run together share 8 tiles of tokens, which keeps their operands in L2.
    per_band = 8 * tl.cdiv(rows, WIDTH)
    first = tl.program_id(0) // per_band * 8
    band = tl.minimum(tl.cdiv(tokens, HEIGHT) - first, 8)
    place = tl.program_id(0) % per_band
    token = (first + place % band) * HEIGHT + tl.arange(0, HEIGHT)
    row = place // band * WIDTH + tl.arange(0, WIDTH)
    read_token, read_row = tl.minimum(token, tokens - 1), tl.minimum(row, rows - 1)

    lane = tl.arange(0, DEPTH)
    a_tile = inputs + read_token.to(tl.int64)[:, None] * COLUMNS + lane[None, :]
    b_tile = weights + read_row.to(tl.int64)[None, :] * COLUMNS + lane[:, None]
    a_scales = input_scales + read_token
    across: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    one_block: tl.constexpr = BLOCK_ROWS % WIDTH == 0
    b_scales = weight_scales + (place // band * WIDTH if one_block else read_row) // BLOCK_ROWS * across

    grouped: tl.constexpr = GROUP < COLUMNS or BLOCK_COLUMNS < COLUMNS
    exact: tl.constexpr = inputs.dtype.element_ty == tl.int8 and not grouped
    sums = tl.zeros((HEIGHT, WIDTH), tl.int32 if exact else tl.float32)
    for start in tl.range(0, COLUMNS, DEPTH):
        if COLUMNS % DEPTH == 0:
            a, b = tl.load(a_tile + start), tl.load(b_tile + start)
        else:
            a = tl.load(a_tile + start, (lane < COLUMNS - start)[None, :], other=0.0)
            b = tl.load(b_tile + start, (lane < COLUMNS - start)[:, None], other=0.0)
        if exact:
            sums = tl.dot(a, b, sums, out_dtype=tl.int32)
        else:
            a_scale = tl.load(a_scales + start // GROUP * tokens)
            b_scale = widen_scale(tl.load(b_scales + start // BLOCK_COLUMNS))
            if one_block:
                sums += _dot(a, b, NATIVE) * (a_scale * b_scale)[:, None]
            else:
                sums += _dot(a, b, NATIVE) * a_scale[:, None] * b_scale[None, :]
    result = sums.to(tl.float32)
    if exact:
        b_scale = widen_scale(tl.load(weight_scales + read_row // BLOCK_ROWS))
        result = result * tl.load(a_scales)[:, None] * b_scale[None, :]
    inside = (token < tokens)[:, None] & (row < rows)[None, :]
    place_in_out = out + token.to(tl.int64)[:, None] * rows + row[None, :]
    tl.store(place_in_out, narrow(result, out.dtype.element_ty, NATIVE), inside)
