"""The numba kernels, which give the bytes of `reference`. Matrices are contiguous, with rows of whole vectors."""

from typing import NamedTuple

from quantkit.kernels.minifloats import E4M3, FLOAT16, from_minifloat, to_dtype, to_integer, to_minifloat
from quantkit.kernels.simd import (
    LANES,
    Array,
    Lanes,
    add_ulps,
    binade,
    clamp,
    fabs,
    first_lane,
    fma,
    inlined,
    kernel,
    load,
    max_across,
    maximum,
    splat,
    store,
    sum_across,
    where,
)


class Blocks(NamedTuple):
    height: int
    vectors: int
    """A block's width, in vectors."""
    is_fp8: bool
    """Otherwise the codes are INT8."""


class ScaleRule(NamedTuple):
    min_amax: float
    max_code: float
    power_of_two: bool
    rounding: int
    """The scales' dtype, as in `SCALE_ROUNDINGS`."""


@inlined
def _scale_for(absmax: Lanes, rule: ScaleRule) -> Lanes:
    scale = maximum(absmax, rule.min_amax) / rule.max_code
    if rule.power_of_two:
        return binade(add_ulps(scale, 0x7FFFFF))
    stored = to_dtype(scale, rule.rounding)
    if rule.rounding == 2:  # float16 scales are rounded up
        return where(stored < scale, stored + maximum(binade(stored), 2.0**-14) * 2.0**-10, stored)
    return stored


@kernel
def quantize(
    values: Array, blocks: Blocks, rule: ScaleRule, scales: Array, codes: Array, work: Array
) -> tuple[float, float]:
    """Fill uint8 `codes` and float32 `scales`, and return the sums of squared errors and of squared values.

    On entry, `scales` holds each block's absmax, or a negative number where it must be measured. `work` is float32
    scratch memory, with two vectors for each block in a row.
    """
    rows, vectors, across = values.shape[0], values.shape[1] // LANES, scales.shape[1]
    errors = squares = 0.0
    for top in range(0, rows, blocks.height):
        bottom = min(top + blocks.height, rows)
        for block in range(across):
            store(work, block, splat(0.0))
        for row in range(top, bottom):
            for block in range(across):
                largest = load(work, block)
                for i in range(block * blocks.vectors, min((block + 1) * blocks.vectors, vectors)):
                    largest = maximum(fabs(load(values, row * vectors + i)), largest)
                store(work, block, largest)
        for block in range(across):
            given = splat(scales[top // blocks.height, block])
            scale = _scale_for(where(given < 0.0, max_across(load(work, block)), given), rule)
            scales[top // blocks.height, block] = first_lane(scale)
            store(work, block, scale)
            store(work, across + block, 1.0 / scale)
        for row in range(top, bottom):
            row_errors = row_squares = splat(0.0)
            for block in range(across):
                scale, inverse = load(work, block), load(work, across + block)
                for i in range(block * blocks.vectors, min((block + 1) * blocks.vectors, vectors)):
                    x = load(values, row * vectors + i)
                    if blocks.is_fp8:
                        level, code = to_minifloat(x * inverse, E4M3)
                    else:
                        level = code = to_integer(clamp(x * inverse, -127.0, 127.0))
                    store(codes, row * vectors + i, code)
                    error = level * scale - x
                    row_errors, row_squares = fma(error, error, row_errors), fma(x, x, row_squares)
            errors += first_lane(sum_across(row_errors))
            squares += first_lane(sum_across(row_squares))
    return errors, squares


@kernel
def dequantize(codes: Array, blocks: Blocks, scales: Array, out: Array) -> None:
    """Multiply uint8 `codes` by float32 `scales`, into float32 `out`."""
    rows, vectors = codes.shape[0], codes.shape[1] // LANES
    for row in range(rows):
        for block in range(scales.shape[1]):
            scale = scales[row // blocks.height, block]
            for i in range(block * blocks.vectors, min((block + 1) * blocks.vectors, vectors)):
                code = load(codes, row * vectors + i)
                level = from_minifloat(code, E4M3) if blocks.is_fp8 else where(code > 127.0, code - 256.0, code)
                store(out, row * vectors + i, level * scale)


@kernel
def widen_half(codes: Array, out: Array) -> None:
    """Convert flat float16 bits, as int16, to float32. Infinity becomes NaN."""
    for i in range(len(codes) // LANES):
        store(out, i, from_minifloat(load(codes, i), FLOAT16))


@kernel
def cast(values: Array, out: Array, rounding: int) -> tuple[float, float]:
    """Round flat `values` into `out`: float32, uint16 for bf16, or int16 for float16. Return the two sums."""
    errors = squares = 0.0
    vectors = len(values) // LANES
    for start in range(0, vectors, 256):
        run_errors = run_squares = splat(0.0)
        for i in range(start, min(start + 256, vectors)):
            x = load(values, i)
            rounded = to_dtype(x, rounding)
            store(out, i, to_minifloat(x, FLOAT16)[1] if rounding == 2 else rounded)
            run_errors, run_squares = fma(rounded - x, rounded - x, run_errors), fma(x, x, run_squares)
        errors += first_lane(sum_across(run_errors))
        squares += first_lane(sum_across(run_squares))
    return errors, squares
