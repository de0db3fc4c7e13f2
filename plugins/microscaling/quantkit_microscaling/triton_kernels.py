"""The Triton kernels. A program takes consecutive groups as two tiles: their even and their odd columns.

Only float32 and integer operations are used, so every GPU runs the same code.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.api import run_kernel
from quantkit_microscaling.grids import EXPONENT_CARRY, Groups

_ELEMENTS = 2048  # for each program
_EXPONENT_CARRY = tl.constexpr(EXPONENT_CARRY)


def encode(values: Tensor, out: Groups, importance: Tensor | None) -> None:
    grid = out.grid
    offsets = sum((offset + 8) << 4 * i for i, offset in enumerate(grid.offsets))
    search = len(grid.offsets), offsets, grid.largest_scale_byte, grid.element.max_exponent, grid.element.largest
    _launch(_encode, out, values, importance, out.scales.shape[1], *search)


def decode(source: Groups) -> Tensor:
    rows, groups = source.scales.shape
    values = source.codes.new_empty(rows, groups * source.grid.group, dtype=torch.float32)
    _launch(_decode, source, values)
    return values


def _launch(kernel: Any, groups: Groups, *arguments: Any) -> None:
    element, size, count = groups.grid.element, groups.grid.group, groups.scales.numel()
    pairs = groups.codes.view(torch.int16) if element.bits == 8 else groups.codes
    run_kernel(
        kernel,
        triton.cdiv(count, _ELEMENTS // size),
        pairs,
        groups.scales,
        groups.tensor_scale,
        count,
        *arguments,
        DIVIDES=groups.divides,
        BITS=element.bits,
        MANTISSA=element.mantissa_bits,
        MIN_EXPONENT=element.min_exponent,
        PAIRS=size // 2,
        GROUPS=_ELEMENTS // size,
        enable_fp_fusion=False,  # an FMA would skip a rounding that the reference makes
    )


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _round(
    magnitudes: tl.tensor, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr, LARGEST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the nearest elements, and their codes."""
    clamped = tl.minimum(magnitudes, LARGEST)
    exponents = tl.maximum(_as_bits(clamped) >> 23, 127 + MIN_EXPONENT)
    rounders = (exponents + (23 - MANTISSA)) << 23
    shifted = clamped + _as_float(rounders)
    codes = _as_bits(shifted) - rounders + ((exponents - (127 + MIN_EXPONENT)) << MANTISSA)
    return shifted - _as_float(rounders), codes


@triton.jit
def _widen(codes: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr) -> tl.tensor:
    size = codes & ((1 << (BITS - 1)) - 1)
    normal = (size + ((126 + MIN_EXPONENT) << MANTISSA)) << (23 - MANTISSA)
    subnormal = _as_bits(size.to(tl.float32) * (2.0 ** (MIN_EXPONENT - MANTISSA)))
    bits = tl.where(size >> MANTISSA == 0, subnormal, tl.where(size == 0x7F, 0x7FC00000, normal))
    return _as_float(bits | (codes >> (BITS - 1) << 31))


@triton.jit
def _steps(scales: tl.tensor, tensor_scale: tl.tensor, DIVIDES: tl.constexpr) -> tl.tensor:
    if tensor_scale is None:
        # The top mantissa bit alone makes byte 0 into 2^-127, and byte 255 into NaN.
        steps = _as_float((scales << 23) | tl.where((scales == 0) | (scales == 255), 1 << 22, 0))
    else:
        steps = _widen(scales, 8, 3, -6)
        global_scale = tl.full(steps.shape, 1.0, tl.float32) * tl.load(tensor_scale)
        steps = tl.div_rn(steps, global_scale) if DIVIDES else steps * global_scale
    return steps


@triton.jit
def _offsets(count: tl.tensor, PAIRS: tl.constexpr, GROUPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's group indices, their bounds mask, and the indices of their column pairs."""
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    return group, group < count, group[:, None] * PAIRS + tl.arange(0, PAIRS)[None, :]


@triton.jit(do_not_specialize=["count", "groups_in_row"])
def _encode(
    pairs: tl.tensor,
    scales: tl.tensor,
    tensor_scale: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    importance: tl.tensor,
    groups_in_row: tl.tensor,
    CANDIDATES: tl.constexpr,
    OFFSETS: tl.constexpr,
    LARGEST_BYTE: tl.constexpr,
    MAX_EXPONENT: tl.constexpr,
    LARGEST: tl.constexpr,
    DIVIDES: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    MIN_EXPONENT: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Encode GROUPS groups. OFFSETS packs each candidate's offset, plus 8, into four bits."""
    group, mask, pair = _offsets(count, PAIRS, GROUPS)
    even = tl.load(values + 2 * pair, mask[:, None], other=0.0)
    odd = tl.load(values + 2 * pair + 1, mask[:, None], other=0.0)
    largest = tl.max(tl.maximum(tl.abs(even), tl.abs(odd)), 1)
    one = tl.full((GROUPS,), 1.0, tl.float32)
    if tensor_scale is None:
        default = ((_as_bits(largest) + _EXPONENT_CARRY) >> 23) - MAX_EXPONENT
    else:
        _, default = _round(tl.div_rn(largest * tl.load(tensor_scale), one * LARGEST), 3, -6, 448.0)
    best = tl.minimum(tl.maximum(default, 1), LARGEST_BYTE)

    if CANDIDATES > 1:
        even_weights, odd_weights = 1.0, 1.0
        if importance is not None:
            column = 2 * ((group % groups_in_row)[:, None] * PAIRS + tl.arange(0, PAIRS)[None, :])
            even_weights, odd_weights = tl.load(importance + column), tl.load(importance + column + 1)
        unit, best_cost = _steps(best, tensor_scale, DIVIDES), one * float("inf")
        for i in tl.static_range(CANDIDATES):
            candidate = tl.minimum(tl.maximum(default + ((OFFSETS >> 4 * i & 15) - 8), 1), LARGEST_BYTE)
            steps = _steps(candidate, tensor_scale, DIVIDES)
            inverse, ratio = tl.div_rn(one, steps)[:, None], tl.div_rn(steps, unit)
            first, second = tl.abs(even) * inverse, tl.abs(odd) * inverse
            first -= _round(first, MANTISSA, MIN_EXPONENT, LARGEST)[0]
            second -= _round(second, MANTISSA, MIN_EXPONENT, LARGEST)[0]
            cost = tl.sum(first * first * even_weights + second * second * odd_weights, 1) * (ratio * ratio)
            best = tl.where(cost < best_cost, candidate, best)
            best_cost = tl.minimum(cost, best_cost)

    inverse = tl.div_rn(one, _steps(best, tensor_scale, DIVIDES))[:, None]
    sign: tl.constexpr = 1 << (BITS - 1)
    low = _round(tl.abs(even) * inverse, MANTISSA, MIN_EXPONENT, LARGEST)[1] | (_as_bits(even) >> 31 & sign)
    high = _round(tl.abs(odd) * inverse, MANTISSA, MIN_EXPONENT, LARGEST)[1] | (_as_bits(odd) >> 31 & sign)
    tl.store(pairs + pair, (low | high << BITS).to(pairs.dtype.element_ty), mask[:, None])
    tl.store(scales + group, best.to(tl.uint8), mask)


@triton.jit(do_not_specialize=["count"])
def _decode(
    pairs: tl.tensor,
    scales: tl.tensor,
    tensor_scale: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    DIVIDES: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    MIN_EXPONENT: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group, mask, pair = _offsets(count, PAIRS, GROUPS)
    steps = _steps(tl.load(scales + group, mask, other=0).to(tl.int32), tensor_scale, DIVIDES)[:, None]
    both = tl.load(pairs + pair, mask[:, None], other=0).to(tl.int32)
    for side in tl.static_range(2):
        codes = both >> side * BITS & ((1 << BITS) - 1)
        tl.store(values + 2 * pair + side, _widen(codes, BITS, MANTISSA, MIN_EXPONENT) * steps, mask[:, None])
