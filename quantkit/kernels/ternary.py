"""Encode ggml's TQ1_0 and TQ2_0 as ggml does: d is a block's absmax, and each weight is −d, 0 or d.

Each byte holds several of the digits 0, 1 and 2. `byte_table` says which, and with what place values.
"""

from functools import cache

import numpy as np

from quantkit.kernels.minifloats import to_half
from quantkit.kernels.simd import (
    LANES,
    Array,
    fabs,
    first_lane,
    floor,
    fma,
    kernel,
    load,
    max_across,
    maximum,
    splat,
    store,
    sum_across,
    where,
)

BLOCK = 256
# (first weight, bytes, digits in a byte): a byte's digits are as many weights apart as the run has bytes.
_RUNS = {"TQ1_0": ((0, 32, 5), (160, 16, 5), (240, 4, 4)), "TQ2_0": ((0, 32, 4), (128, 32, 4))}
# TQ1_0 stores its base-3 number as a fraction of 256, rounded up.
_PLACES: dict[str, list[float]] = {
    "TQ1_0": [3**power * 256 / 243 for power in (4, 3, 2, 1, 0)],
    "TQ2_0": [1, 4, 16, 64, 0],
}
ROUND_UP = 0.998


@cache
def byte_table(name: str) -> tuple[Array, Array]:
    """Return the weight of each digit of each byte, and its place value. Both are [bytes, 5]."""
    runs = [(first + byte, width, count) for first, width, count in _RUNS[name] for byte in range(width)]
    weights = [[first + width * min(digit, count - 1) for digit in range(5)] for first, width, count in runs]
    places = [[place * (digit < count) for digit, place in enumerate(_PLACES[name])] for *_, count in runs]
    return np.array(weights), np.array(places, np.float32)


@cache
def digit_table(name: str) -> tuple[Array, Array]:
    """Return each weight's byte, and the factor that makes the weight's digit the byte's highest, modulo 256."""
    weights, places = byte_table(name)
    byte, digit = (each[weights[places > 0].argsort()] for each in places.nonzero())
    return byte, (3**digit if name == "TQ1_0" else 64 >> 2 * digit).astype(np.uint8)


@kernel
def _encode(values: Array, weights: Array, places: Array, digits: Array, d: Array, out: Array) -> tuple[float, float]:
    """Bytes are made 16 at a time, so the last store of TQ1_0 runs past the block's digits, into padding."""
    total_error = total_squares = 0.0
    for block in range(len(values)):
        absmax = errors = squares = splat(0.0)
        for i in range(BLOCK // LANES):
            absmax = maximum(fabs(load(values[block], i)), absmax)
        absmax = max_across(absmax)
        step, threshold = to_half(absmax), absmax * 0.5
        for i in range(BLOCK // LANES):
            x = load(values[block], i)
            level = where(fabs(x) < threshold, 0.0, where(x < 0.0, -1.0, where(x > 0.0, 1.0, 0.0)))
            store(digits, i, level + 1.0)
            errors, squares = fma(level * step - x, level * step - x, errors), fma(x, x, squares)
        for byte in range(0, len(weights), LANES):
            number = splat(ROUND_UP)
            for digit in range(5):
                number = fma(load(digits[weights[byte, digit] :], 0), places[byte, digit], number)
            store(out[block], byte // LANES, floor(number))
        d[block] = first_lane(absmax + sum_across(squares) * 0.0)  # the maximum passes over a NaN
        total_error += first_lane(sum_across(errors))
        total_squares += first_lane(sum_across(squares))
    return total_error, total_squares


def encode(name: str, values: Array, out: Array) -> tuple[float, float]:
    """Encode float32 or bf16 `values` into uint8 `out`. Return the sums of squared errors and of squared values."""
    blocks, (weights, places) = values.reshape(-1, BLOCK), byte_table(name)
    d, padded = np.empty(len(blocks), np.float32), np.empty((len(blocks), BLOCK // 4), np.uint8)
    sums = _encode(blocks, weights, places, np.zeros(BLOCK + LANES, np.float32), d, padded)
    stored = out.reshape(len(blocks), -1)
    stored[:, :-2] = padded[:, : len(weights)]
    with np.errstate(over="ignore"):
        stored.view(np.float16)[:, -1] = d
    return sums
