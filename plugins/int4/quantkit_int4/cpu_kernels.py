"""The numba kernels, which compute what `search.reference` does. Only the order of the search's sums differs."""

import numpy as np

from quantkit.api.simd import (
    LANES,
    SCALE_ROUNDINGS,
    Array,
    as_float32,
    clamp,
    first_lane,
    fma,
    kernel,
    load,
    load_nibbles,
    max_across,
    maximum,
    splat,
    store,
    store_floats,
    store_nibbles,
    sum_across,
    to_dtype,
    to_integer,
)
from quantkit_int4.grouped import FACTORS, MIDDLE, smallest_scale

_FACTORS = np.resize(np.array([factor / 7.5 for factor in FACTORS], np.float32), LANES)
_CANDIDATES = len(FACTORS)
_SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)[:, None]


def encode(
    values: Array, words: Array, scales: Array, zero_words: Array, scale_dtype: str, importance: Array
) -> tuple[float, float]:
    """`zero_words` gets the zero points of each eight rows. It is None for symmetric groups."""
    steps, zeros = np.empty(scales.shape, np.float32), np.empty(scales.shape, np.float32)
    weights = np.ones(values.shape[1], np.float32) if importance is None else importance
    rule = zero_words is None, SCALE_ROUNDINGS[scale_dtype], smallest_scale(scale_dtype == "F16")
    sums = _encode(
        values, weights, _FACTORS, rule, np.empty((4, LANES), np.float32), words.view(np.uint8), steps, zeros
    )
    store_floats(steps, scales)
    if zero_words is not None and np.isfinite(sum(sums)):
        nibbles = zeros.astype(np.uint32).reshape(len(zero_words), 8, -1) << _SHIFTS
        np.bitwise_or.reduce(nibbles, axis=1, out=zero_words.view(np.uint32))
    return sums


def decode(words: Array, scales: Array, zero_words: Array) -> Array:
    zeros = np.full(scales.shape, MIDDLE, np.float32)
    if zero_words is not None:
        zeros[:] = (zero_words.view(np.uint32)[:, None] >> _SHIFTS & 15).reshape(scales.shape)
    out = np.empty((len(words), 8 * words.shape[1]), np.float32)
    _decode(words.view(np.uint8), as_float32(scales).reshape(-1), zeros.reshape(-1), out)
    return out


@kernel
def _encode(
    values: Array,
    weights: Array,
    factors: Array,
    rule: tuple[bool, int, float],
    work: Array,
    codes: Array,
    steps: Array,
    zeros: Array,
) -> tuple[float, float]:
    """The rows of `work` hold each candidate's step, its zero point, its ratio to the first step, and the inverse."""
    (symmetric, rounding, smallest), width = rule, values.shape[1] // LANES
    vectors, errors, squares = width // steps.shape[1], 0.0, 0.0
    for row in range(len(values)):
        row_errors = row_squares = splat(0.0)
        for group in range(steps.shape[1]):
            start = row * width + group * vectors
            high = depth = splat(0.0)
            for i in range(start, start + vectors):
                high, depth = maximum(load(values, i), high), maximum(0.0 - load(values, i), depth)
            high, depth = max_across(high), max_across(depth)
            radius = maximum(high, depth) if symmetric else high / 2 + depth / 2
            step = to_dtype(maximum(radius * load(factors, 0), smallest), rounding)
            ratio = step / first_lane(step)
            store(work, 0, step)
            store(
                work, 1, splat(MIDDLE) if symmetric else to_integer(clamp(7.5 - (high / 2 - depth / 2) / step, 0, 15))
            )
            store(work, 2, ratio)
            store(work, 3, 1.0 / ratio)
            unit, best, best_cost = 1.0 / splat(work[0, 0]), 0, np.float32(np.inf)
            for k in range(_CANDIDATES):
                costs, lowest, highest = splat(0.0), splat(-work[1, k]), 15.0 - splat(work[1, k])
                for i in range(vectors):
                    x = load(values, start + i) * unit
                    miss = to_integer(clamp(x * work[3, k], lowest, highest)) * work[2, k] - x
                    costs = fma(miss * miss, x * x * load(weights, group * vectors + i), costs)
                cost = first_lane(sum_across(costs))
                best, best_cost = (k, cost) if cost < best_cost else (best, best_cost)
            steps[row, group], zeros[row, group] = work[0, best], work[1, best]
            step, zero = splat(work[0, best]), splat(work[1, best])
            for i in range(start, start + vectors):
                x = load(values, i)
                level = to_integer(clamp(x * (1.0 / step), 0.0 - zero, 15.0 - zero))
                store_nibbles(codes, i, level + zero)
                error = level * step - x
                row_errors, row_squares = fma(error, error, row_errors), fma(x, x, row_squares)
        errors += first_lane(sum_across(row_errors))
        squares += first_lane(sum_across(row_squares))
    return errors, squares


@kernel
def _decode(codes: Array, steps: Array, zeros: Array, out: Array) -> None:
    vectors = out.size // LANES // len(steps)
    for group in range(len(steps)):
        for i in range(group * vectors, (group + 1) * vectors):
            store(out, i, (load_nibbles(codes, i) - zeros[group]) * steps[group])
