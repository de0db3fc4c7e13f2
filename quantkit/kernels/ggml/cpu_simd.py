"""A numba type for 16 float32 values in vector registers, so that speed does not depend on LLVM's loop vectorizer.

Arithmetic and comparisons work lane by lane, and a scalar operand is broadcast to all 16 lanes. Nothing is reordered or
fused unless `fma` asks for it, so a lane's result never depends on the other lanes. The intrinsics here can be called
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

LANES = 16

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


def _binade(builder: Any, a: Any) -> Any:
    return builder.bitcast(builder.and_(builder.bitcast(a, _INTEGERS), _INTEGERS([0x7F800000] * LANES)), _FLOATS)


splat = _unary(lambda builder, a: a)
fabs = _unary(_llvm("fabs"))
floor = _unary(_llvm("floor"))
binade = _unary(_binade)
"""The largest power of two that is not above the magnitude."""
copysign = _binary(_llvm("copysign"))
maximum = _binary(_maximum)
minimum = _binary(_minimum)
"""`maximum` and `minimum` return their second operand on a tie or a NaN."""
clamp = _ternary(lambda builder, a, low, high: _minimum(builder, _maximum(builder, a, low), high))
fma = _ternary(_llvm("fmuladd"))
where = _ternary(ir.IRBuilder.select)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = signature.args[0]
    data = context.make_array(kind)(context, builder, values[0]).data
    vector = ir.VectorType(context.get_data_type(kind.dtype), LANES)
    start = builder.mul(context.cast(builder, values[1], signature.args[1], types.int64), ir.IntType(64)(LANES))
    return builder.bitcast(builder.gep(data, [start]), vector.as_pointer())


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Load the `index`th vector of 16 values from a contiguous float32 or int8 array of any shape."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = builder.load(_address(context, builder, signature, values), align=1)
        return vector if array.dtype == types.float32 else builder.sitofp(vector, _FLOATS)

    return _lanes(array, index), lower


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store a vector where `load` would read it. Values for an int8 array must be within its range."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = values[2]
        if array.dtype != types.float32:
            stored = builder.trunc(builder.fptosi(stored, _INTEGERS), ir.VectorType(ir.IntType(8), LANES))
        builder.store(stored, _address(context, builder, signature, values), align=1)

    return types.none(array, index, vector), lower
