"""A tensor subclass that replaces a weight, so that transformers' model code runs unchanged on stored encodings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from quantkit.architectures.experts import transpose
from quantkit.runner.linear import WeightOps
from quantkit.runner.views import Matrix, Stack, View


class StoredParameter(Tensor):
    """A parameter that has a shape, dtype and device, but no storage.

    Matmuls and embedding lookups go to `WeightOps`, and indexing an expert or transposing gives another
    `StoredParameter`. Every other operation runs on the decoded values.
    """

    source_view: View
    ops: WeightOps
    matmul_dtype: torch.dtype | None
    _is_param = True  # makes it an instance of nn.Parameter

    @staticmethod
    def __new__(
        cls: type[StoredParameter],
        view: View,
        dtype: torch.dtype,
        ops: WeightOps,
        matmul_dtype: torch.dtype | None = None,
    ) -> StoredParameter:
        self = Tensor._make_wrapper_subclass(cls, view.shape, dtype=dtype, device=ops.store.device)
        self.source_view, self.ops, self.matmul_dtype = view, ops, matmul_dtype
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredParameter({tuple(self.shape)})"

    def with_view(self, view: View) -> StoredParameter:
        return StoredParameter(view, self.dtype, self.ops, self.matmul_dtype)

    def decoded(self) -> Tensor:
        return self.source_view.values(lambda weight: self.ops.values(weight, self.dtype))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            handler = _HANDLERS.get(function)
            result = handler(*args, **kwargs or {}) if handler else None
            return function(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs or {}))
        return function(*args, **kwargs)


# Handlers for torch functions. When a handler returns None, the function runs on the decoded values instead.


def _view(tensor: object) -> View | None:
    return tensor.source_view if isinstance(tensor, StoredParameter) else None


def _linear(input: Tensor, weight: StoredParameter, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(matrix := _view(weight), Matrix) or _view(input):
        return None
    multiply = partial(_multiply, weight, matrix, bias)
    return hook(input, matrix, multiply) if (hook := weight.ops.matmul_hook) else multiply(input)


def _multiply(weight: StoredParameter, matrix: Matrix, bias: Tensor | None, input: Tensor) -> Tensor:
    stored = matrix.weights
    if matrix.is_transposed:
        # Only a single quantized weight gains from being read transposed.
        if len(stored) > 1 or not (stored[0].encoding.quantized and stored[0].encoding.transposed()):
            return functional.linear(input, weight.decoded(), bias)
        stored = (transpose(stored[0]),)
    pieces = [weight.ops.linear(input, each, weight.matmul_dtype or input.dtype) for each in stored]
    out = matrix.joined(pieces, input.ndim - 1)
    return out if bias is None else out.add_(bias)


def _matmul(input: Tensor, other: StoredParameter, **options: Any) -> Tensor | None:
    view = None if options or _view(input) else _view(other)
    if isinstance(view, Matrix):
        return _linear(input, other.with_view(view.transposed()))
    if isinstance(view, Stack) and input.ndim == 3 and len(input) == len(view.matrices):
        outputs = [_matmul(rows, other.with_view(matrix)) for rows, matrix in zip(input, view.matrices, strict=True)]
        return None if outputs[0] is None else torch.stack(outputs)  # type: ignore[arg-type]
    return None


def _addmm(bias: Tensor, input: Tensor, other: StoredParameter, **options: Any) -> Tensor | None:
    out = _matmul(input, other, **options)
    return None if out is None else out.add_(bias)


def _embedding(
    input: Tensor, weight: StoredParameter, padding_idx: object = None, max_norm: object = None, *_: Any, **__: Any
) -> Tensor | None:
    matrix = _view(weight)
    if not isinstance(matrix, Matrix) or matrix.is_transposed or len(matrix.weights) > 1 or max_norm:
        return None
    rows = weight.ops.lookup(input, matrix.weights[0], weight.dtype)
    return hook(input, matrix, rows) if (hook := weight.ops.lookup_hook) else rows


def _index(tensor: StoredParameter, index: Any) -> Tensor | None:
    stack = _view(tensor)
    if isinstance(stack, Stack) and (isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)):
        return tensor.with_view(stack.matrices[int(index)])
    return None


def _transposed(tensor: StoredParameter) -> Tensor | None:
    return tensor.with_view(matrix.transposed()) if isinstance(matrix := _view(tensor), Matrix) else None


_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: _addmm,
    Tensor.__getitem__: _index,
    **dict.fromkeys([torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__], _matmul),
    **dict.fromkeys([Tensor.t, Tensor.T.__get__], _transposed),  # type: ignore[attr-defined]
}
