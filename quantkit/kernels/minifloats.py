"""Rounding `simd` vectors to integers and to small float types, by arithmetic that any processor has."""

from typing import NamedTuple

import numpy as np

from quantkit.kernels.simd import (
    Lanes,
    add_ulps,
    binade,
    copysign,
    fabs,
    fma,
    inlined,
    maximum,
    minimum,
    to_bfloat16,
    ulps_between,
    where,
)

_INTEGER_ROUNDER = 1.5 * 2**23  # adding this rounds a float32 to an integer

SCALE_ROUNDINGS = {"F32": 0, "BF16": 1, "F16": 2}
"""The second argument of `to_dtype`, by dtype."""


class Minifloat(NamedTuple):
    """A float type with subnormals, described in floats so that kernels compute nothing from it."""

    smallest_normal: float
    largest: float
    codes_per_binade: float
    sign_code: float
    """What the sign bit adds to a code."""


FLOAT16 = Minifloat(2.0**-14, 65504.0, 1024.0, 32768.0)
E4M3 = Minifloat(2.0**-6, 448.0, 8.0, 128.0)
E2M1 = Minifloat(1.0, 6.0, 2.0, 8.0)


@inlined
def to_integer(a: Lanes) -> Lanes:
    """Round to the nearest integer, ties to even. The magnitude must be below 2**22."""
    return (a + _INTEGER_ROUNDER) - _INTEGER_ROUNDER


@inlined
def to_half(a: Lanes) -> Lanes:
    """Round to float16, with overflow to infinity. numba cannot link LLVM's conversion on CPUs that lack F16C."""
    rounder = maximum(binade(a), 2.0**-14) * (1.5 * 2**13)
    rounded = (a + rounder) - rounder
    return where(fabs(rounded) > 65504.0, copysign(np.inf, a), rounded)


@inlined
def to_dtype(a: Lanes, rounding: int) -> Lanes:
    """Round to the dtype that `SCALE_ROUNDINGS` gives this number."""
    return a if rounding == 0 else to_bfloat16(a) if rounding == 1 else to_half(a)


@inlined
def to_minifloat(a: Lanes, kind: Minifloat) -> tuple[Lanes, Lanes]:
    """Return the nearest value of the type, ties to even, and its code. Large values and NaN give the largest."""
    magnitude = minimum(fabs(a), kind.largest)
    power = maximum(binade(magnitude), kind.smallest_normal)
    rounder = power * (2.0**23 / kind.codes_per_binade)  # adding it leaves only the type's mantissa bits
    shifted = magnitude + rounder
    code = fma(
        ulps_between(power, kind.smallest_normal), kind.codes_per_binade / 2.0**23, ulps_between(shifted, rounder)
    )
    return copysign(shifted - rounder, a), where(copysign(1.0, a) < 0.0, code + kind.sign_code, code)


@inlined
def from_minifloat(code: Lanes, kind: Minifloat) -> Lanes:
    """Return a code's value. A code beyond that of the largest value gives NaN."""
    negative = code > kind.sign_code - 0.5
    code = where(negative, code - kind.sign_code, code)
    normal = add_ulps(kind.smallest_normal / 2, code * (2.0**23 / kind.codes_per_binade))
    value = where(code < kind.codes_per_binade, code * (kind.smallest_normal / kind.codes_per_binade), normal)
    return copysign(where(value > kind.largest, np.nan, value), where(negative, -1.0, 1.0))
