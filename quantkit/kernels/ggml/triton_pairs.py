"""Arithmetic on two float16 numbers at once, at twice the rate of float32. A pair travels as one int32.

Without NATIVE a "pair" is a single float32, so that the same search runs in the interpreter and on any GPU.
"""

import triton
import triton.language as tl


@triton.jit
def _pair(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $1, $2;", "=r,r,r", [first, second], tl.int32, True, 1)


@triton.jit
def of_groups(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Pair up the first axis of a tile."""
    if NATIVE:
        halves = tl.permute(tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1], x.shape[2])), 0, 2, 3, 1)
        first, second = tl.split(halves)
        x = _pair(first, second)
    return x


@triton.jit
def both(a: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    a = tl.cast(a, tl.float32)
    return _pair(a, a) if NATIVE else a


@triton.jit
def _native_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("add.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1) if NATIVE else a * b


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise("sub.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1) if NATIVE else a - b


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        result = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        result = a * b + c
    return result


@triton.jit
def multiply_add_to_unit(a: tl.tensor, b: tl.tensor, c: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Clamped to [0, 1], which costs nothing more."""
    if NATIVE:
        result = tl.inline_asm_elementwise("fma.rn.sat.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        result = tl.minimum(tl.maximum(a * b + c, 0.0), 1.0)
    return result


@triton.jit
def exceeds(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """1 or 0."""
    if NATIVE:
        result = tl.inline_asm_elementwise("set.gt.f16x2.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        result = (a > b).to(tl.float32)
    return result


@triton.jit
def total(a: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """The float32 sum over the first axis."""
    if NATIVE:
        pair = tl.reduce(a, 0, _native_add)
        first, second = pair.to(tl.int16), (pair >> 16).to(tl.int16)
        result = first.to(tl.float16, bitcast=True).to(tl.float32) + second.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        result = tl.sum(a, 0)
    return result
