"""The numba kernels, which compute what `reference` does. Only the order of the search's sums differs."""

import numpy as np

from quantkit.api.simd import (
    E2M1,
    E4M3,
    LANES,
    Array,
    Lanes,
    Minifloat,
    add_ulps,
    binade,
    clamp,
    fabs,
    first_lane,
    fma,
    from_minifloat,
    inlined,
    kernel,
    load,
    load_nibbles,
    load_transposed,
    maximum,
    minimum,
    splat,
    store,
    store_nibbles,
    sum_across,
    to_minifloat,
    ulps_between,
    where,
)
from quantkit_microscaling.grids import EXPONENT_CARRY, Grid

_BYTES = np.arange(256)
_POWERS_OF_TWO = np.append(2.0 ** (_BYTES[:-1] - 127), np.nan).astype(np.float32)
_E4M3_MAGNITUDES = np.where(_BYTES < 8, _BYTES / 512, (8 + _BYTES % 8) * 2.0 ** (_BYTES // 8 - 10))[:127]
_E4M3_VALUES = np.concatenate([_E4M3_MAGNITUDES, [np.nan], -_E4M3_MAGNITUDES, [np.nan]]).astype(np.float32)


def encode(
    values: Array, grid: Grid, codes: Array, scales: Array, tensor_scale: Array, importance: Array
) -> tuple[float, float]:
    groups, element, steps = values.reshape(-1, grid.group), _element(grid), _steps_by_byte(tensor_scale, divides=True)
    weights = (np.empty(0, np.float32) if importance is None else importance).reshape(-1, grid.group)
    rule = 0.0 if tensor_scale is None else float(tensor_scale[0]), grid.element.max_exponent, grid.largest_scale_byte
    chosen, (x, w) = np.empty(len(groups) + LANES, np.uint8), np.ones((2, grid.group, LANES), np.float32)
    _choose_scales(groups, weights, element, rule, np.array(grid.offsets), x, w, chosen)
    scales[:] = chosen[: len(groups)].reshape(scales.shape)
    with np.errstate(all="ignore"):
        return _round(values, element, scales, steps, 1 / steps, codes)


def decode(grid: Grid, codes: Array, scales: Array, tensor_scale: Array, divides: bool) -> Array:
    out = np.empty((len(scales), scales.shape[1] * grid.group), np.float32)
    _decode(codes, scales.reshape(-1), _element(grid), grid.group // LANES, _steps_by_byte(tensor_scale, divides), out)
    return out


def _element(grid: Grid) -> Minifloat:
    return E4M3 if grid.element.bits == 8 else E2M1


def _steps_by_byte(tensor_scale: Array, divides: bool) -> Array:
    if tensor_scale is None:
        return _POWERS_OF_TWO
    with np.errstate(all="ignore"):
        return _E4M3_VALUES / tensor_scale[0] if divides else _E4M3_VALUES * tensor_scale[0]


@inlined
def _step(byte: Lanes, tensor_scale: float) -> Lanes:
    return from_minifloat(byte, E4M3) / tensor_scale if tensor_scale else add_ulps(0.0, byte * 2.0**23)


@kernel
def _choose_scales(
    groups: Array,
    weights: Array,
    element: Minifloat,
    rule: tuple[float, int, int],
    offsets: Array,
    x: Array,
    w: Array,
    out: Array,
) -> None:
    """Each lane holds one group, with its magnitudes in `x` and their importance in `w`.

    `rule` has the global scale, or 0 if the scales are E8M0; the element's largest exponent; and the largest byte.
    """
    tensor_scale, max_exponent, largest_byte = rule
    for first in range(0, len(groups), LANES):
        load_transposed(groups, first, x)
        if len(weights):
            load_transposed(weights, first, w)
        largest = splat(0.0)
        for i in range(len(x)):
            store(x, i, fabs(load(x, i)))
            largest = maximum(load(x, i), largest)
        if tensor_scale:
            default = to_minifloat(largest * tensor_scale / element.largest, E4M3)[1]
        else:
            default = ulps_between(binade(add_ulps(largest, EXPONENT_CARRY)), 0.0) * 2.0**-23 - max_exponent
        best, best_cost = clamp(default + offsets[0], 1, largest_byte), splat(np.inf)
        unit = _step(best, tensor_scale)  # costs are in default steps, so that nothing overflows
        for k in range(len(offsets) if len(offsets) > 1 else 0):
            byte, cost = clamp(default + offsets[k], 1, largest_byte), splat(0.0)
            step = _step(byte, tensor_scale)
            inverse, ratio = 1.0 / step, step / unit
            for i in range(len(x)):
                quotient = load(x, i) * inverse
                miss = fabs(to_minifloat(quotient, element)[0]) - quotient
                cost = fma(miss * miss, load(w, i), cost)
            cost = cost * (ratio * ratio)
            best, best_cost = where(cost < best_cost, byte, best), minimum(cost, best_cost)
        store(out, first // LANES, best)


@kernel
def _round(
    values: Array, element: Minifloat, scales: Array, steps: Array, inverses: Array, codes: Array
) -> tuple[float, float]:
    """`steps` and their `inverses` are indexed by a scale's byte. Return the sums of squared errors and values."""
    width = values.shape[1] // LANES
    vectors, errors, squares = width // scales.shape[1], 0.0, 0.0
    for row in range(len(values)):
        row_errors = row_squares = splat(0.0)
        for group in range(scales.shape[1]):
            step, inverse, start = (
                steps[scales[row, group]],
                inverses[scales[row, group]],
                row * width + group * vectors,
            )
            for i in range(start, start + vectors):
                x = load(values, i)
                level, code = to_minifloat(x * inverse, element)
                if element.sign_code == 8:
                    store_nibbles(codes, i, code)
                else:
                    store(codes, i, code)
                error = level * step - x
                row_errors, row_squares = fma(error, error, row_errors), fma(x, x, row_squares)
        errors += first_lane(sum_across(row_errors))
        squares += first_lane(sum_across(row_squares))
    return errors, squares


@kernel
def _decode(codes: Array, scales: Array, element: Minifloat, vectors: int, steps: Array, out: Array) -> None:
    for group in range(len(scales)):
        for i in range(group * vectors, (group + 1) * vectors):
            code = load_nibbles(codes, i) if element.sign_code == 8 else load(codes, i)
            store(out, i, from_minifloat(code, element) * steps[scales[group]])
