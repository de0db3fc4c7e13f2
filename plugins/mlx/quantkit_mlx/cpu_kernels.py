"""The affine search on a CPU, with one group in each of 16 lanes, and the packing of its codes."""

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
    load_transposed,
    maximum,
    minimum,
    splat,
    store,
    store_floats,
    sum_across,
    to_dtype,
    to_integer,
    where,
)
from quantkit_mlx.search import EMPHASIS, STRETCHES, Grid

_TINY = 1e-30


def choose(kind: Grid, values: Array, importance: Array) -> tuple[Array, Array]:
    """Return each group's scale and bias, as float32 that `kind.dtype` holds exactly. `importance` may be None."""
    groups = values.reshape(-1, kind.group)
    columns = np.ones(kind.group, np.float32) if importance is None else np.ascontiguousarray(importance)
    scales, biases = np.empty((2, len(groups) + -len(groups) % LANES), np.float32)
    rule = 2.0**kind.bits - 1, EMPHASIS, SCALE_ROUNDINGS[kind.dtype]
    x, w = np.empty((2, kind.group, LANES), np.float32)
    _choose(groups, columns.reshape(-1, kind.group), np.array(STRETCHES), rule, x, w, scales, biases)
    return scales[: len(groups)], biases[: len(groups)]


def encode(kind: Grid, values: Array, importance: Array, packed: Array, *numbers: Array) -> tuple[float, float]:
    chosen = choose(kind, values, importance)
    for found, out in zip(chosen, numbers, strict=True):
        store_floats(found, out.reshape(-1))
    codes = np.empty(kind.group, np.uint8)
    return _round(values.reshape(-1, kind.group), *chosen, kind.bits, codes, packed.reshape(-1))


def decode(kind: Grid, packed: Array, scales: Array, biases: Array) -> Array:
    out = np.empty((scales.size, kind.group), np.float32)
    _decode(packed.reshape(-1), as_float32(scales).reshape(-1), as_float32(biases).reshape(-1), kind.bits, out)
    return out


@kernel
def _choose(
    groups: Array,
    importance: Array,
    stretches: Array,
    rule: tuple[float, float, int],
    x: Array,
    w: Array,
    scales: Array,
    biases: Array,
) -> None:
    (top, emphasis, rounding), size = rule, groups.shape[1]
    for batch in range(len(scales) // LANES):
        load_transposed(groups, batch * LANES, x)
        load_transposed(importance, batch * LANES, w)
        low = high = splat(0.0)
        heaviest = squares = splat(_TINY)
        for i in range(size):
            low, high = minimum(load(x, i), low), maximum(load(x, i), high)
            heaviest = maximum(load(w, i), heaviest)
        inverse = 1.0 / maximum(high - low, _TINY)
        for i in range(size):  # from here on, x is in units of the range
            store(x, i, load(x, i) * inverse)
            squares = fma(load(x, i), load(x, i), squares)
        middle, gain = (low + high) * 0.5 * inverse, emphasis * size / squares
        for i in range(size):
            store(w, i, maximum(load(w, i) / heaviest, 1e-6) * fma(load(x, i) * load(x, i), gain, 1.0))
        least, best_step, best_zero = splat(np.inf), splat(0.0), splat(0.0)
        for stretch in stretches:
            steps = splat(top + stretch)
            zero = to_integer(clamp(0.5 * top - middle * steps, 0.0, top))
            sum_ee = sum_eq = sum_qq = splat(0.0)
            for i in range(size):  # sums over the rounding errors e lose less to cancellation than sums over x would
                q = to_integer(clamp(load(x, i) * steps, 0.0 - zero, top - zero))
                e, weight = load(x, i) * steps - q, load(w, i)
                sum_ee, sum_eq = fma(weight * e, e, sum_ee), fma(weight * e, q, sum_eq)
                sum_qq = fma(weight * q, q, sum_qq)
            slope = sum_eq / maximum(sum_qq, _TINY)
            cost = (sum_ee - slope * sum_eq) / (steps * steps)
            best_step, best_zero = (
                where(cost < least, (1.0 + slope) / steps, best_step),
                where(cost < least, zero, best_zero),
            )
            least = minimum(cost, least)
        scale = to_dtype(best_step * (high - low), rounding)
        store(scales, batch, scale)
        store(biases, batch, to_dtype(0.0 - scale * best_zero, rounding))


@kernel
def _round(groups: Array, scales: Array, biases: Array, bits: int, codes: Array, out: Array) -> tuple[float, float]:
    vectors, top, place = groups.shape[1] // LANES, 2.0**bits - 1, 0
    total_errors = total_squares = 0.0
    for group in range(len(groups)):
        scale, bias, errors, squares = splat(scales[group]), splat(biases[group]), splat(0.0), splat(0.0)
        for i in range(vectors):
            x = load(groups, group * vectors + i)
            code = to_integer(clamp((x - bias) / scale, 0.0, top if scales[group] else 0.0))
            store(codes, i, code)
            error = code * scale + bias - x
            errors, squares = fma(error, error, errors), fma(x, x, squares)
        total_errors += first_lane(sum_across(errors))
        total_squares += first_lane(sum_across(squares))
        for start in range(0, len(codes), 8):
            word = np.int64(0)
            for j in range(8):
                word |= np.int64(codes[start + j]) << j * bits
            for byte in range(bits):
                out[place + byte] = word >> 8 * byte
            place += bits
    return total_errors, total_squares


@kernel
def _decode(packed: Array, scales: Array, biases: Array, bits: int, out: Array) -> None:
    place, mask = 0, (1 << bits) - 1
    for group in range(len(out)):
        for start in range(0, out.shape[1], 8):
            word = np.int64(0)
            for byte in range(bits):
                word |= np.int64(packed[place + byte]) << 8 * byte
            place += bits
            for j in range(8):
                out[group, start + j] = np.float32(word >> j * bits & mask) * scales[group] + biases[group]
