"""The FP4 encoder on a GPU. A tile is [groups, half a group], once for the low nibbles and once for the high ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.fp4 import Fp4Type
from quantkit.kernels.ggml.triton_blocks import INFINITY
from quantkit.kernels.ggml.triton_launch import constants
from quantkit.kernels.launch import run_kernel
from quantkit.kernels.scaled.triton_launch import as_pointer_type
from quantkit.kernels.triton_numbers import widen

_TILE = 128


@triton.jit
def _to_minifloat(
    magnitude: tl.tensor, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr, LARGEST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the nearest value, ties to even, and its code. Adding `rounder` leaves only the mantissa's bits."""
    magnitude = tl.minimum(magnitude, LARGEST)
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23 & 255, MIN_EXPONENT + 127)
    rounder = (exponent + 23 - MANTISSA_BITS) << 23
    shifted = magnitude + rounder.to(tl.float32, bitcast=True)
    code = shifted.to(tl.int32, bitcast=True) - rounder + ((exponent - 127 - MIN_EXPONENT) << MANTISSA_BITS)
    return shifted - rounder.to(tl.float32, bitcast=True), code


@triton.jit
def _scale(ideal: tl.tensor, IS_E4M3: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the scale, which is never zero, and its byte."""
    if IS_E4M3:
        scale, byte = _to_minifloat(tl.maximum(ideal, 0.001953125), 3, -6, 448.0)
    else:
        byte = tl.minimum(tl.maximum(ideal.to(tl.int32, bitcast=True) >> 23, 1), 253)
        scale = (byte << 23).to(tl.float32, bitcast=True)
    return scale, byte


@triton.jit
def _round(x: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each weight's error in steps, and its code."""
    quotient = tl.abs(x) * tl.div_rn(1.0, scale)[:, None]
    level, code = _to_minifloat(quotient, 1, 0, 6.0)
    return level - quotient, tl.where((x < 0) & (code > 0), code + 8, code)


@triton.jit(do_not_specialize=["groups", "row_groups"])
def encode_groups(
    values: tl.tensor,
    importance: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    groups: tl.tensor,
    row_groups: tl.tensor,
    KIND: tl.constexpr,
    FACTORS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    half: tl.constexpr = KIND.group_size // 2
    unclamped = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    group, j = tl.minimum(unclamped, groups - 1), tl.arange(0, half)[None, :]
    values += group[:, None] * KIND.group_size + j
    importance += (group % row_groups)[:, None] * KIND.group_size + j
    low, high = widen(tl.load(values), False), widen(tl.load(values + half), False)
    low_w, high_w = tl.load(importance), tl.load(importance + half)
    absmax = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1)
    unit, best_byte = _scale(absmax * FACTORS[0], KIND.is_e4m3)
    best, best_scale = tl.full((TILE,), INFINITY, tl.float32), unit
    for k in tl.static_range(len(FACTORS)):
        scale, byte = _scale(absmax * FACTORS[k], KIND.is_e4m3)
        a, b = _round(low, scale)[0], _round(high, scale)[0]
        cost = tl.sum(a * a * low_w + b * b * high_w, 1) * (scale / unit) * (scale / unit)
        best_scale, best_byte = tl.where(cost < best, scale, best_scale), tl.where(cost < best, byte, best_byte)
        best = tl.minimum(cost, best)
    a, low_code = _round(low, best_scale)
    b, high_code = _round(high, best_scale)
    out += group // KIND.groups * (KIND.groups * (half + 1))
    tl.store(out + group % KIND.groups, best_byte.to(tl.uint8))
    tl.store((out + KIND.groups + group % KIND.groups * half)[:, None] + j, (low_code | high_code << 4).to(tl.uint8))
    errors, squares = tl.sum(a * a + b * b, 1) * best_scale * best_scale, tl.sum(low * low + high * high, 1)
    tl.store(sums + 2 * tl.program_id(0), tl.sum(tl.where(unclamped == group, errors, 0.0), 0))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(tl.where(unclamped == group, squares, 0.0), 0))


def encode(kind: Fp4Type, factors: tuple[float, ...], values: Tensor, importance: Tensor | None, out: Tensor) -> Tensor:
    """Encode into uint8 `out`. Return float32 [n, 2] partial sums of squared errors and squared values."""
    groups = values.numel() // kind.group_size
    columns = values.new_ones(kind.group_size, dtype=torch.float32) if importance is None else importance
    sums = columns.new_empty(triton.cdiv(groups, _TILE), 2)
    arguments = as_pointer_type(values), columns, out, sums, groups, len(columns) // kind.group_size
    run_kernel(encode_groups, len(sums), *arguments, constants(kind), factors, _TILE)
    return sums
