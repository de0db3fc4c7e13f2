"""Run the numba kernels on numpy arrays, without torch. Arrays have the dtypes that `ArrayBand` describes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.arrays import as_float32, store_floats
from quantkit.kernels.minifloats import SCALE_ROUNDINGS
from quantkit.kernels.operand import FP8_MAX, INT8_MAX, Block, min_amax
from quantkit.kernels.scaled import cpu_kernels
from quantkit.kernels.simd import LANES

Array = NDArray[Any]

_MANTISSA = 0x007FFFFF
_ROUNDINGS = {np.dtype(numpy): SCALE_ROUNDINGS[name] for name, numpy in (("F32", "f4"), ("BF16", "u2"), ("F16", "f2"))}


def _blocks(block: Block, codes: Array) -> cpu_kernels.Blocks:
    rows, columns = codes.shape
    return cpu_kernels.Blocks(block.rows or rows, (block.columns or columns) // LANES, bool(codes.dtype == np.uint8))


def quantize(
    values: Array, codes: Array, scales: Array, block: Block, power_of_two: bool, absmax: Any
) -> tuple[float, float]:
    """`absmax` is a number or a grid, and is negative where the kernel must measure it."""
    blocks, found = _blocks(block, codes), np.full(scales.shape, absmax, np.float32)
    largest = FP8_MAX if blocks.is_fp8 else INT8_MAX
    rule = cpu_kernels.ScaleRule(min_amax(block, blocks.is_fp8), largest, power_of_two, _ROUNDINGS[scales.dtype])
    work = np.empty(2 * scales.shape[1] * LANES, np.float32)
    sums = cpu_kernels.quantize(values, blocks, rule, found, codes.view(np.uint8), work)
    store_floats(found, scales)
    return sums


def absmax_that_keeps(scales: Array, is_fp8: bool) -> Array:
    """Return the absmax from which each scale that is a power of two follows again, and -1 for the other scales."""
    old = as_float32(scales)
    with np.errstate(over="ignore"):
        return np.where(old.view(np.int32) & _MANTISSA == 0, np.abs(old) * (FP8_MAX if is_fp8 else INT8_MAX), -1)


def dequantize(codes: Array, scales: Array, block: Block) -> Array:
    out = np.empty(codes.shape, np.float32)
    cpu_kernels.dequantize(codes.view(np.uint8), _blocks(block, codes), as_float32(scales), out)
    return out


def widen_half(values: Array) -> Array:
    if values.size % LANES:
        return values.astype(np.float32)
    cpu_kernels.widen_half(values.reshape(-1).view(np.int16), out := np.empty(values.size, np.float32))
    return out.reshape(values.shape)


def cast(values: Array, out: Array) -> tuple[float, float]:
    flat, result = values.reshape(-1), out.reshape(-1)
    if padding := -flat.size % LANES:
        sums = cast(np.pad(flat, (0, padding)), padded := np.pad(result, (0, padding)))
        result[:] = padded[:-padding]
        return sums
    return cpu_kernels.cast(flat, result.view(np.int16) if out.dtype == np.float16 else result, _ROUNDINGS[out.dtype])
