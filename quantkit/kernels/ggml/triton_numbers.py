"""Rounding, as the Triton kernels share it. `cpu_numbers` has the same functions."""

import triton
import triton.language as tl

from quantkit.kernels.ggml import grids, search_settings

INFINITY = tl.constexpr(float("inf"))
_LEVELS = tl.constexpr(grids.LEVELS)
_ROUNDER = tl.constexpr(search_settings.ROUNDER)
_SMALLEST_DIVISOR = tl.constexpr(search_settings.SMALLEST_DIVISOR)


@triton.jit
def reciprocal(a: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(a) > _SMALLEST_DIVISOR, 1.0 / a, 0.0)


@triton.jit
def nearest_integer(a: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """Two additions, of which the first fuses with a product. A rounding instruction has an eighth of their rate."""
    return tl.minimum(tl.maximum(a + _ROUNDER, _ROUNDER + LOW), _ROUNDER + HIGH) - _ROUNDER


@triton.jit
def nearest_level(a: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The nonlinear level, and its code."""
    level, code = tl.full(a.shape, _LEVELS[0], tl.float32), tl.zeros(a.shape, tl.float32)
    for i in tl.static_range(15):
        above = a > (_LEVELS[i] + _LEVELS[i + 1]) / 2
        level, code = tl.where(above, _LEVELS[i + 1] * 1.0, level), tl.where(above, i + 1.0, code)
    return level, code


@triton.jit
def level_of(code: tl.tensor) -> tl.tensor:
    level = tl.zeros(code.shape, tl.float32)
    for i in tl.static_range(16):
        level = tl.where(code == i, _LEVELS[i] * 1.0, level)
    return level


@triton.jit
def to_half(a: tl.tensor) -> tl.tensor:
    return a.to(tl.float16).to(tl.float32)
