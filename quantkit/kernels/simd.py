"""A numba type for 16 float32 values in vector registers, so that speed does not depend on LLVM's loop vectorizer.

Arithmetic and comparisons work lane by lane, and a scalar operand is broadcast to all 16 lanes. Nothing is reordered or
fused unless `fma` asks for it, and only the `_across` functions mix lanes. The intrinsics here can be called
only from compiled code.

numba's cache watches only the file that defines a kernel: after changing code that it calls, delete `__pycache__`.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from quantkit.kernels.operand import LANES as LANES

Lanes: TypeAlias = Any
Array: TypeAlias = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])

_FLOATS, _INTEGERS, _FLAGS = (ir.VectorType(each, LANES) for each in (ir.FloatType(), ir.IntType(32), ir.IntType(1)))
# Reference counting is off: it would cost an atomic operation per array and call, and kernels allocate nothing.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: _Function) -> _Function:
    """Compile a kernel on its first call, and cache the machine code if numba finds a writable folder."""
    try:
        return cast(_Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:
        return cast(_Function, numba.njit(**_OPTIONS)(function))


def inlined(function: _Function) -> _Function:
    """Compile a helper that kernels inline, which lets LLVM drop the results that a caller ignores."""
    return cast(_Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


class _Vector(types.Type):
    pass


_lanes, _mask = _Vector("quantkit.lanes"), _Vector("quantkit.mask")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS if kind == _lanes else _FLAGS)


def _splat(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if not isinstance(kind, types.Number):
        return value
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(_splat(context, builder, *pair) for pair in zip(values, signature.args, strict=True)))

    return lower


def _define(operation: Any, result: Any, emit: Callable[..., Any]) -> None:
    class Typing(AbstractTemplate):
        def generic(self, arguments: Any, keywords: Any) -> Any:
            return result(*arguments) if _lanes in arguments else None

    infer_global(operation)(Typing)
    for pair in (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector):
        lower_builtin(operation, *pair)(_lowering(emit))


for _operation in operator.add, operator.iadd:
    _define(_operation, _lanes, ir.IRBuilder.fadd)
_define(operator.sub, _lanes, ir.IRBuilder.fsub)
_define(operator.mul, _lanes, ir.IRBuilder.fmul)
_define(operator.truediv, _lanes, ir.IRBuilder.fdiv)
_define(operator.lt, _mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define(operator.gt, _mask, lambda builder, a, b: builder.fcmp_ordered(">", a, b))


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(operands))
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), operands)

    return emit


def _unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, a: (_lanes(a), _lowering(emit)))


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, a, b: (_lanes(a, b), _lowering(emit)))


def _ternary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, a, b, c: (_lanes(a, b, c), _lowering(emit)))


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _integers(value: int) -> Any:
    return _INTEGERS([value] * LANES)


def _binade(builder: Any, a: Any) -> Any:
    return builder.bitcast(builder.and_(builder.bitcast(a, _INTEGERS), _integers(0x7F800000)), _FLOATS)


def _ulps_between(builder: Any, a: Any, b: Any) -> Any:
    return builder.sitofp(builder.sub(builder.bitcast(a, _INTEGERS), builder.bitcast(b, _INTEGERS)), _FLOATS)


def _add_ulps(builder: Any, a: Any, count: Any) -> Any:
    return builder.bitcast(builder.add(builder.bitcast(a, _INTEGERS), builder.fptosi(count, _INTEGERS)), _FLOATS)


def _to_bfloat16(builder: Any, a: Any) -> Any:
    bits = builder.bitcast(a, _INTEGERS)
    odd = builder.and_(builder.lshr(bits, _integers(16)), _integers(1))
    rounded = builder.add(builder.add(bits, _integers(0x7FFF)), odd)
    return builder.bitcast(builder.and_(rounded, _integers(-0x10000)), _FLOATS)


def _across(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, a: Any) -> Any:
        for distance in (8, 4, 2, 1):
            a = combine(builder, a, builder.shuffle_vector(a, a, _INTEGERS([lane ^ distance for lane in range(LANES)])))
        return a

    return emit


splat = _unary(lambda builder, a: a)
fabs = _unary(_llvm("fabs"))
floor = _unary(_llvm("floor"))
sqrt = _unary(_llvm("sqrt"))
binade = _unary(_binade)
"""The largest power of two that is not above the magnitude."""
copysign = _binary(_llvm("copysign"))
maximum = _binary(_maximum)
minimum = _binary(_minimum)
"""`maximum` and `minimum` return their second operand on a tie or a NaN."""
clamp = _ternary(lambda builder, a, low, high: _minimum(builder, _maximum(builder, a, low), high))
fma = _ternary(_llvm("fmuladd"))
where = _ternary(ir.IRBuilder.select)
ulps_between = _binary(_ulps_between)
"""How many float32 values the first operand is above the second. Both must be positive."""
add_ulps = _binary(_add_ulps)
to_bfloat16 = _unary(_to_bfloat16)
"""Round to the nearest bf16, ties to even. NaN may become any value."""
max_across = _unary(_across(_maximum))
sum_across = _unary(_across(ir.IRBuilder.fadd))
"""`max_across` and `sum_across` combine the 16 lanes, and put the result in each of them."""


@intrinsic
def first_lane(typing: Any, vector: Any) -> Any:
    return types.float32(vector), _lowering(lambda builder, a: builder.extract_element(a, ir.IntType(32)(0)))


def _address(context: Any, builder: Any, signature: Any, values: Any, count: int = LANES) -> Any:
    kind = signature.args[0]
    data = context.make_array(kind)(context, builder, values[0]).data
    vector = ir.VectorType(context.get_data_type(kind.dtype), count)
    start = builder.mul(context.cast(builder, values[1], signature.args[1], types.int64), ir.IntType(64)(count))
    return builder.bitcast(builder.gep(data, [start]), vector.as_pointer())


def _widen(builder: Any, vector: Any, dtype: Any) -> Any:
    if dtype == types.float32:
        return vector
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(vector, _INTEGERS), _integers(16)), _FLOATS)
    return builder.sitofp(vector if dtype == types.int8 else builder.zext(vector, _INTEGERS), _FLOATS)


def _narrow(builder: Any, vector: Any, dtype: Any) -> Any:
    if dtype == types.float32:
        return vector
    if dtype == types.uint16:
        integers = builder.lshr(builder.bitcast(vector, _INTEGERS), _integers(16))
    else:
        integers = builder.fptosi(vector, _INTEGERS)
    return builder.trunc(integers, ir.VectorType(ir.IntType(dtype.bitwidth), LANES))


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Load the `index`th vector of 16 values from a contiguous array of any shape.

    The array is float32, uint16 that holds bf16, int8, uint8, or int16 that holds 16-bit codes from 0 up.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _widen(builder, builder.load(_address(context, builder, signature, values), align=1), array.dtype)

    return _lanes(array, index), lower


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store a vector where `load` would read it. The array's type must hold the values exactly."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(_narrow(builder, values[2], array.dtype), _address(context, builder, signature, values), align=1)

    return types.none(array, index, vector), lower


@intrinsic
def load_nibbles(typing: Any, array: Any, index: Any) -> Any:
    """Load the `index`th 16 codes of 4 bits. The even one of each pair is in the low half of its byte."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = builder.load(_address(context, builder, signature, values, LANES // 2), align=1)
        twice = builder.shuffle_vector(pairs, pairs, _INTEGERS([lane // 2 for lane in range(LANES)]))
        codes = builder.lshr(builder.zext(twice, _INTEGERS), _INTEGERS([0, 4] * (LANES // 2)))
        return builder.sitofp(builder.and_(codes, _integers(15)), _FLOATS)

    return _lanes(array, index), lower


@intrinsic
def store_nibbles(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store codes from 0 to 15 in a uint8 array, where `load_nibbles` would read them."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        words = ir.VectorType(ir.IntType(16), LANES // 2)
        pairs = builder.bitcast(_narrow(builder, values[2], types.uint8), words)
        packed = builder.or_(pairs, builder.lshr(pairs, words([4] * (LANES // 2))))
        address = _address(context, builder, signature, values, LANES // 2)
        builder.store(builder.trunc(packed, ir.VectorType(ir.IntType(8), LANES // 2)), address, align=1)

    return types.none(array, index, vector), lower


@intrinsic
def insert_bits(typing: Any, source: Any, bias: Any, down: Any, mask: Any, up: Any, target: Any) -> Any:
    """For the first 16 bytes of two arrays: target |= ((source + bias) >> down & mask) << up."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind, origin = ir.VectorType(ir.IntType(8), LANES), ir.IntType(32)(0)

        def pointer(index: int) -> Any:
            data = context.make_array(signature.args[index])(context, builder, values[index]).data
            return builder.bitcast(data, kind.as_pointer())

        def repeated(index: int) -> Any:
            byte = context.cast(builder, values[index], signature.args[index], types.uint8)
            first = builder.insert_element(kind(None), byte, origin)
            return builder.shuffle_vector(first, first, _INTEGERS(None))

        bits = builder.lshr(builder.add(builder.load(pointer(0), align=1), repeated(1)), repeated(2))
        bits = builder.shl(builder.and_(bits, repeated(3)), repeated(4))
        builder.store(builder.or_(builder.load(pointer(5), align=1), bits), pointer(5), align=1)

    return types.none(source, bias, down, mask, up, target), lower


@intrinsic
def _transpose_tile(typing: Any, array: Any, index: Any) -> Any:
    """Transpose the 16 vectors of a float32 array from the `index`th on. Interleaving the halves four times does it."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first, half = _address(context, builder, signature, values), LANES // 2
        places = [builder.gep(first, [ir.IntType(32)(row)]) for row in range(LANES)]
        rows = [builder.load(place, align=1) for place in places]
        zips = [_INTEGERS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
        for _ in range(4):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], order) for i in range(half) for order in zips]
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place, align=1)

    return types.none(array, index), lower


@inlined
def load_transposed(groups: Array, first: int, out: Array) -> None:
    """Put 16 rows of `groups`, from `first` on, into the lanes of float32 `out`, which is [row length, lanes].

    The index wraps around at the last row. A row's length must be a multiple of 16.
    """
    vectors, row = groups.shape[1] // LANES, first % len(groups)
    for lane in range(LANES):
        for i in range(vectors):
            store(out, i * LANES + lane, load(groups, row * vectors + i))
        row = row + 1 if row + 1 < len(groups) else 0
    for i in range(vectors):
        _transpose_tile(out, i * LANES)
