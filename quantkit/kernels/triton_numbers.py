"""Triton device functions that convert stored numbers to float32 and back.

Tensors are passed as types that every GPU and the interpreter can address: FP8 codes and E8M0 scales as uint8, bfloat16
as int16. NATIVE selects FP8 instructions and inline PTX, for sm_90 and later. The portable branches give the same bits
with float16 and integer operations, and are launched with FMA fusion off.
"""

import triton
import triton.language as tl

_EXPONENT = tl.constexpr(0x7F800000)
_MANTISSA = tl.constexpr(0x007FFFFF)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to an integer, which lands in the low bits

# Round two floats to FP8 and back. Widening the stored codes would do, but ptxas 12.8 reads a stale register if one
# conversion is both packed for a store and widened. Swapping Triton's operand order keeps this conversion separate.
_ROUND_TO_FP8 = tl.constexpr("""{
    .reg .b16 codes, first, second;
    .reg .b32 halves;
    cvt.rn.satfinite.e4m3x2.f32 codes, $2, $3;
    cvt.rn.f16x2.e4m3x2 halves, codes;
    mov.b32 {second, first}, halves;
    cvt.f32.f16 $0, first;
    cvt.f32.f16 $1, second;
}""")

# Convert four codes at once: code + 128, as the low byte of the float16 1024, is 1152 + code.
_INT8_TO_HALF = tl.constexpr("""{
    .reg .b32 biased, low, high, offset;
    xor.b32 biased, $2, 0x80808080;
    prmt.b32 low, biased, 0x64646464, 0x4140;
    prmt.b32 high, biased, 0x64646464, 0x4342;
    mov.b32 offset, 0x64806480;
    sub.f16x2 $0, low, offset;
    sub.f16x2 $1, high, offset;
}""")


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _codes_as_half(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Convert FP8 or INT8 codes to float16, which holds all of them exactly."""
    if NATIVE and codes.dtype == tl.int8:
        half = tl.inline_asm_elementwise(_INT8_TO_HALF, "=r,=r,r", [codes], tl.float16, True, 4)
    elif NATIVE:
        half = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif codes.dtype == tl.int8:
        half = codes.to(tl.float16)
    else:
        # A code's bits, shifted into a float16, equal its value / 256.
        code = codes.to(tl.int32)
        bits = tl.where((code & 0x7F) == 0x7F, 0x7E00, ((code & 0x80) << 8) | ((code & 0x7F) << 7))  # 0x7F is NaN
        half = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return half


@triton.jit
def widen(stored: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Convert weights or codes to float32, exactly."""
    if stored.dtype == tl.int16:
        value = as_float(stored.to(tl.int32) << 16)
    elif stored.dtype.primitive_bitwidth == 8:
        value = _codes_as_half(stored, NATIVE).to(tl.float32)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Return a - b, never fused into an FMA, which would skip a rounding that the reference makes."""
    if NATIVE:
        difference = tl.inline_asm_elementwise("sub.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], tl.float32, True, 1)
    else:
        difference = a - b
    return difference


@triton.jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def absmax_of_runs(stored: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Return each row's absmax as float32, computed in the narrowest type that has a fast maximum."""
    if NATIVE and stored.dtype.primitive_bitwidth == 8:
        largest = tl.reduce(tl.abs(_codes_as_half(stored, NATIVE)), 1, _maximum).to(tl.float32)  # tl.max would widen
    else:
        largest = tl.max(tl.abs(widen(stored, NATIVE)), 1)
    return largest


@triton.jit
def widen_scale(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.uint8:
        exponent = stored.to(tl.int32)
        # The top mantissa bit alone makes byte 0 into 2^-127, and byte 255 into NaN.
        scale = as_float((exponent << 23) | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0))
    else:
        scale = widen(stored, False)
    return scale


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Round float32 to a dense dtype, to nearest with ties to even."""
    if dtype != tl.int16:
        stored = value.to(dtype)
    elif NATIVE:
        stored = value.to(tl.bfloat16).to(tl.int16, bitcast=True)
    else:
        bits = as_bits(value)
        stored = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
    return stored


@triton.jit
def is_power_of_two(scale: tl.tensor) -> tl.tensor:
    return (as_bits(scale) & _MANTISSA) == 0


@triton.jit
def choose_scale(
    amax: tl.tensor, dtype: tl.constexpr, MAX_CODE: tl.constexpr, MIN_AMAX: tl.constexpr, POWER_OF_TWO: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the scale for `amax` in its stored dtype, the same scale as float32, and its reciprocal."""
    one = tl.full(amax.shape, 1.0, tl.float32)
    scale = tl.div_rn(tl.maximum(amax, MIN_AMAX), one * MAX_CODE)
    if POWER_OF_TWO:
        scale = as_float((as_bits(scale) + _MANTISSA) & _EXPONENT)
    stored = (as_bits(scale) >> 23).to(tl.uint8) if dtype == tl.uint8 else narrow(scale, dtype, False)
    if dtype == tl.float16:
        rounded_down = (stored.to(tl.float32) < scale).to(tl.int16)
        stored = (stored.to(tl.int16, bitcast=True) + rounded_down).to(tl.float16, bitcast=True)
    scale = widen_scale(stored)
    return stored, scale, tl.div_rn(one, scale)


@triton.jit
def round_to_codes(quotient: tl.tensor, dtype: tl.constexpr, NATIVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the nearest codes, with ties to even, and the rounding errors, whose signs are arbitrary.

    `quotient` may exceed the largest code only by less than half a step.
    """
    if dtype == tl.int8:
        shifted = subtract(quotient, tl.full(quotient.shape, -_ROUNDER, tl.float32), NATIVE)
        codes = as_bits(shifted).to(tl.int8)
        error = (shifted - _ROUNDER) - quotient
    elif NATIVE:
        codes = quotient.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
        rounded = tl.inline_asm_elementwise(_ROUND_TO_FP8, "=r,=r,r,r", [quotient], tl.float32, True, 2)
        error = rounded - quotient
    else:
        # Adding 2^20 times the binade (2^-6 for subnormals) leaves three mantissa bits.
        magnitude = tl.abs(quotient)
        rounder = as_float((as_bits(tl.maximum(magnitude, 0.015625)) & _EXPONENT) + (20 << 23))
        rounded = (magnitude + rounder) - rounder
        half = (rounded * 0.00390625).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        codes = ((half >> 7) | ((as_bits(quotient) >> 24) & 0x80)).to(tl.uint8)
        error = rounded - magnitude
    return codes, error
