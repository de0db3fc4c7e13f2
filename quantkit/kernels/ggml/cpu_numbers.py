"""Rounding, as the CPU kernels share it."""

from itertools import pairwise

import numpy as np

from quantkit.kernels.ggml.cpu_simd import (
    Lanes,
    binade,
    clamp,
    copysign,
    fma,
    inlined,
    larger,
    magnitude,
    spread,
    where,
)
from quantkit.kernels.ggml.grids import LEVELS
from quantkit.kernels.ggml.search_settings import ROUNDER, SMALLEST_DIVISOR

LEVEL_TABLE = np.array(LEVELS, np.float32)
_MIDPOINTS = np.array([(below + above) / 2 for below, above in pairwise(LEVELS)], np.float32)


@inlined
def reciprocal(a: Lanes) -> Lanes:
    """0 where it would be huge: such a step is 0 in float16, and such a sum has nothing to fit."""
    return where(magnitude(a) > SMALLEST_DIVISOR, 1.0 / a, 0.0)


@inlined
def nearest_integer(a: Lanes, b: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """To a·b, within bounds. NaN gives the lower one."""
    return clamp(fma(a, b, ROUNDER), low + ROUNDER, high + ROUNDER) - ROUNDER


@inlined
def nearest_level(a: Lanes) -> tuple[Lanes, Lanes]:
    """The nonlinear level, and its code."""
    level, code = spread(LEVEL_TABLE[0]), spread(0.0)
    for i in range(15):
        above = a > _MIDPOINTS[i]
        level, code = where(above, LEVEL_TABLE[i + 1], level), where(above, i + 1, code)
    return level, code


@inlined
def to_half(a: Lanes) -> Lanes:
    """The nearest float16. By arithmetic, since numba cannot link LLVM's conversion on CPUs that lack one."""
    rounder = larger(binade(a), 2.0**-14) * (1.5 * 2**13)
    rounded = (a + rounder) - rounder
    return where(magnitude(rounded) > 65504.0, copysign(np.inf, a), rounded)
