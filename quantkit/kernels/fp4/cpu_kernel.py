"""The FP4 encoder on a CPU. Each lane holds a different group."""

import numpy as np

from quantkit.kernels.fp4 import Fp4Type
from quantkit.kernels.ggml.cpu_arrays import scratch
from quantkit.kernels.minifloats import E2M1, E4M3, to_minifloat
from quantkit.kernels.simd import (
    LANES,
    Array,
    Lanes,
    binade,
    clamp,
    fabs,
    fma,
    inlined,
    kernel,
    load,
    load_transposed,
    maximum,
    minimum,
    splat,
    store,
    ulps_between,
    where,
)

_SMALLEST_NORMAL = 2.0**-126


@inlined
def _scale(ideal: Lanes, is_e4m3: bool) -> tuple[Lanes, Lanes]:
    """Return the scale, which is never zero, and its byte."""
    if is_e4m3:
        return to_minifloat(maximum(ideal, 2.0**-9), E4M3)
    power = clamp(binade(ideal), _SMALLEST_NORMAL, 2.0**126)
    return power, fma(ulps_between(power, _SMALLEST_NORMAL), 2.0**-23, 1.0)


@kernel
def _encode(
    values: Array, importance: Array, kind: Fp4Type, factors: Array, x: Array, w: Array, stored: Array, out: Array
) -> tuple[float, float]:
    """`values` and `importance` are [groups, group size], and `out` is [blocks, bytes]."""
    half, total_error, total_squares = kind.group_size // 2, 0.0, 0.0
    for first in range(0, len(values), LANES):
        load_transposed(values, first, x)
        load_transposed(importance, first, w)
        absmax = squares = errors = splat(0.0)
        for i in range(len(x)):
            absmax, squares = maximum(fabs(load(x, i)), absmax), fma(load(x, i), load(x, i), squares)
        unit, best_byte = _scale(absmax * factors[0], kind.is_e4m3)
        best, best_scale = splat(np.inf), unit
        for factor in factors:
            scale, byte = _scale(absmax * factor, kind.is_e4m3)
            cost, inverse = splat(0.0), 1.0 / scale
            for i in range(len(x)):
                quotient = fabs(load(x, i)) * inverse
                error = to_minifloat(quotient, E2M1)[0] - quotient
                cost = fma(error * error, load(w, i), cost)
            cost = cost * (scale / unit) * (scale / unit)
            best_scale, best_byte = where(cost < best, scale, best_scale), where(cost < best, byte, best_byte)
            best = minimum(cost, best)
        inverse = 1.0 / best_scale
        for i in range(half):
            pair = splat(0.0)
            for j in (i + half, i):
                level, code = to_minifloat(load(x, j) * inverse, E2M1)
                error = level * best_scale - load(x, j)
                errors, pair = fma(error, error, errors), fma(pair, 16.0, where(fabs(level) > 0.0, code, 0.0))
            store(stored, i, pair)
        store(stored, half, best_byte)
        store(x, 0, errors)
        store(x, 1, squares)
        for lane in range(min(LANES, len(values) - first)):
            block, group = divmod(first + lane, kind.groups)
            out[block, group], codes = stored[half, lane], out[block, kind.groups + group * half :]
            for i in range(half):
                codes[i] = stored[i, lane]
            total_error, total_squares = total_error + x[0, lane], total_squares + x[1, lane]
    return total_error, total_squares


def encode(
    kind: Fp4Type, factors: tuple[float, ...], values: Array, importance: Array | None, out: Array
) -> tuple[float, float]:
    """Encode float32 or bf16 `values` into uint8 `out`. Return the sums of squared errors and of squared values."""
    size = kind.group_size
    groups = values.reshape(-1, size)
    columns = np.ones((1, size), np.float32) if importance is None else importance.reshape(-1, size)
    work = scratch(size), scratch(size), np.empty((size, LANES), np.uint8)
    blocks = out.reshape(len(groups) // kind.groups, -1)
    return _encode(groups, columns, kind, np.array(factors, np.float32), *work, blocks)
