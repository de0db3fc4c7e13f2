"""Quantization error propagation (QEP): correct each layer for the error of the quantized layers before it.

A second copy of the hidden states goes through the quantized layers. Where a matrix W got X in the source model, it now
gets X̂. Regressing X on X̂ gives the matrix that comes nearest to the source's outputs, W + W (X − X̂)ᵀX̂ (X̂ᵀX̂)⁻¹, which
GPTQ rounds.

The last projection of an attention or an MLP is not corrected, since that generalizes worse. Nor are routed experts,
since the two copies of a token may go to different ones.
"""

from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit.architectures.roles import Role, is_row_parallel, role_of
from quantkit.calibration.layer_pass import Layer, hooking_matmuls
from quantkit.calibration.observer import InputStats, Observer, add_product
from quantkit.core.checkpoint import Weight
from quantkit.executor.tasks import largest_part
from quantkit.runner.lockstep import first_tensor
from quantkit.runner.model import Runner
from quantkit.runner.views import Matrix


class Drift(NamedTuple):
    """What is measured for an input of corrected matrices."""

    inputs: InputStats
    """It holds the Hessian X̂ᵀX̂. With the source's Hessian in its place, corrections would overshoot and grow."""
    cross: Tensor
    """(X − X̂)ᵀX̂."""


class _Enough(BaseException):
    """Ends a dry forward once it has passed the last matrix that is corrected."""


class QuantizedStream:
    """The hidden states of the quantized model, which follow the layer-by-layer pass."""

    def __init__(self, runner: Runner, observer: Observer) -> None:
        self._runner, self._observer = runner, observer
        self.states: list[Any] = []
        """One tensor for each batch."""
        self._calls: list[partial[Any]] = []
        self._copies: dict[int, tuple[object, object]] = {}

    def enter(self, layer: Layer) -> None:
        """Take over the layer's calls. If its input is not the last layer's output, the errors so far are dropped."""
        inputs = [each for call in layer.calls for each in call.args[:1] if isinstance(each, Tensor)]
        if layer.module not in self._runner.layers or len(inputs) < len(layer.calls):
            self.states = []
            return
        if not (self.states and layer.takes_last_output):
            self.states = [each.clone() for each in inputs]
        for call in layer.calls:
            keywords = {key: self._own(value) for key, value in call.keywords.items()}
            self._calls.append(partial(_with_hidden, call.func, tuple(map(self._own, call.args[1:])), keywords))

    def drifts(self, layer: Layer, wanted: list[int]) -> dict[int, Drift]:
        """Measure those of the `wanted` matrices that are corrected. Call this before the layer advances."""
        corrected = {index for index in wanted if is_corrected(self._observer.matrices[index])}
        drifts: dict[int, Drift] = {}
        for batch, (call, states) in enumerate(zip(self._calls, self.states, strict=True)):
            if not corrected:
                break
            self._observer.token_weights.enter_batch(layer.calls[batch].args[0])
            source = self._inputs(layer.dry_call(batch), corrected)
            quantized = self._inputs(partial(call, states.clone()), corrected)
            corrected = source.keys() & quantized.keys()
            first_readers: dict[int, int] = {}
            for index in sorted(corrected):
                values = quantized[index]
                if (first := first_readers.setdefault(id(values), index)) != index:
                    drifts[index] = drifts[first]
                    continue
                if index not in drifts:
                    width = values.shape[1]
                    cross = values.new_zeros(width, width, dtype=torch.float32)
                    drifts[index] = Drift(InputStats(width, values.device), cross)
                drifts[index].inputs.add(values, with_squares=False)
                drifts[index].inputs.add_to_hessian(values)
                add_product(drifts[index].cross, (source[index] - values).T, values)
        layer.check_finite(each.inputs for each in drifts.values())
        return drifts

    def advance(self, layer: Layer, written: Mapping[int, Weight]) -> None:
        """Run the states through the layer, with the matrices that were `written` in place of the source's."""
        if not self._calls:
            return
        runner = self._runner
        for parameter in runner.weights_in(layer.name, layer.module):
            if len(parameter.shape) == 2:
                self._substitute(parameter, written)
        with hooking_matmuls(runner, None):
            for number, call in enumerate(self._calls):
                self.states[number] = first_tensor(call(self.states[number]))
        self._calls = []

    def _own(self, argument: object) -> object:
        """Return this stream's copy of a dict, in which Gemma's layers leave keys and values for later ones."""
        if not isinstance(argument, MutableMapping):
            return argument
        return self._copies.setdefault(id(argument), (argument, copy(argument)))[1]  # holding it keeps its id unique

    def _substitute(self, weight: Weight, written: Mapping[int, Weight]) -> None:
        """Put the written values into the store. Several matrices may each hold a range of the weight's rows.

        Interleaved halves of a fused expert keep the source's values, so their error is not corrected.
        """
        store, dtype, values = self._runner.store, self._runner.dtype, None
        for use in self._observer.uses(Matrix((weight,))):
            if use.matrix not in written:
                continue
            rows, stored = store.values(written[use.matrix], dtype), largest_part(self._observer.matrices[use.matrix])
            rows, stored = (rows.T, stored.transposed()) if use.transposed else (rows, stored)
            if rows.shape[1] == weight.shape[1] and stored.steps == largest_part(weight).steps:
                values = store.values(weight, dtype) if values is None else values
                values[use.first_output : use.first_output + len(rows)] = rows
        if values is not None:
            store.substitute(weight, values)

    def _inputs(self, forward: Callable[[], Any], indices: set[int]) -> dict[int, Tensor]:
        """Return the weighted inputs of these matrices in one forward. Matrices that share them get one tensor."""
        found: dict[int, Tensor] = {}
        last: list[Tensor] = []

        def record(values: Tensor, operand: Matrix, multiply: Callable[[Tensor], Tensor]) -> Tensor:
            uses = self._observer.uses(operand)
            if wanted := [use.matrix for use in uses if use.matrix in indices]:
                if not last or last[0] is not values:
                    last[:] = values, self._observer.token_weights.apply(operand, values.flatten(0, -2))
                found.update(dict.fromkeys(wanted, last[1]))
            if len(found) == len(indices):
                raise _Enough
            return multiply(values)

        with hooking_matmuls(self._runner, record), suppress(_Enough):
            forward()
        return found


def is_corrected(matrix: Weight) -> bool:
    return role_of(matrix) == Role.PROJECTION and not is_row_parallel(matrix)


def _with_hidden(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], hidden: Tensor) -> Any:
    return forward(hidden, *args, **kwargs)
