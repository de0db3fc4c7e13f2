"""Views, which describe how each model parameter is built from the checkpoint's weights, and hold no data.

`match_weights` finds each parameter's view with transformers' own conversion mappings.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading

from quantkit.architectures import experts
from quantkit.architectures.reference.names import OLD_BUFFERS, NameMap, stacks_experts, without_matches
from quantkit.architectures.registry import stacking_of
from quantkit.architectures.roles import Role, role_of, tower_of
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.errors import CheckpointError
from quantkit.core.names import natural_key, some_of
from quantkit.core.stored_tensor import Shape

Sources = dict[str, list[Weight]]
"""The weights that matched each of a transformers converter's source patterns."""
Decode = Callable[[Weight], Tensor]


class Matrix(NamedTuple):
    """Stored matrices concatenated along their rows, as gate and up are, then transposed if `is_transposed`."""

    weights: tuple[Weight, ...]
    is_transposed: bool = False
    is_interleaved: bool = False
    """The matrices' rows alternate."""

    @property
    def shape(self) -> Shape:
        shape = sum(weight.shape[0] for weight in self.weights), self.weights[0].shape[1]
        return shape[::-1] if self.is_transposed else shape

    def values(self, decode: Decode) -> Tensor:
        whole = self.joined([decode(weight) for weight in self.weights], 0)
        return whole.T if self.is_transposed else whole

    def joined(self, pieces: list[Tensor], axis: int) -> Tensor:
        """Join one tensor for each weight, along the axis that counts the weights' rows."""
        if len(pieces) == 1:
            return pieces[0]
        return torch.stack(pieces, axis + 1).flatten(axis, axis + 1) if self.is_interleaved else torch.cat(pieces, axis)

    def transposed(self) -> Matrix:
        return self._replace(is_transposed=not self.is_transposed)


class Stack(NamedTuple):
    """Stacked experts: a 3D parameter that holds one matrix for each expert."""

    matrices: tuple[Matrix, ...]

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for matrix in self.matrices for weight in matrix.weights)

    @property
    def shape(self) -> Shape:
        return len(self.matrices), *self.matrices[0].shape

    def values(self, decode: Decode) -> Tensor:
        return torch.stack([matrix.values(decode) for matrix in self.matrices])

    def transposed(self) -> Stack:
        return Stack(tuple(matrix.transposed() for matrix in self.matrices))


class Computed(NamedTuple):
    """Any other parameter. Its values are computed from fully decoded weights."""

    weights: tuple[Weight, ...]
    shape: Shape
    values: Callable[[Decode], Tensor]


View = Matrix | Stack | Computed


def match_weights(
    model: PreTrainedModel, checkpoint: Checkpoint, optional: Collection[str] = ()
) -> tuple[dict[str, View], list[str]]:
    """Return a view for each parameter name, and the unused weights' names.

    Vision or audio towers may lack views, and so may the `optional` parameters.
    """
    names = NameMap(model)
    state = names.state
    views: dict[str, View] = {}
    converted: dict[str, Sources] = defaultdict(lambda: defaultdict(list))
    separate: dict[tuple[str, experts.Stack], Sources] = defaultdict(lambda: defaultdict(list))
    stacking = stacking_of(checkpoint.config)
    transposed_stacks = experts.transposed_stacks(checkpoint.weights)
    unused = []
    for name in sorted(checkpoint.weights, key=natural_key):
        weight = checkpoint.weights[name]
        key, pattern = names.in_memory(name)
        if key in state and pattern and name in transposed_stacks and _guesses_transpose(names.converter_of[pattern]):
            views[key] = _as_stack(weight).transposed()
        elif key in state and pattern:
            converted[key][pattern].append(weight)
        elif key in state:
            views[key] = _as_stored(weight)
        elif place := names.stack_for(name, stacking):
            separate[place][name.split(".")[-2]].append(weight)
        else:
            unused.append(name)

    for key, sources in converted.items():
        views.update(_convert(model, names.converter_of[next(iter(sources))], key, sources, state))
    for key, stack in separate:  # experts that are stored separately, but that transformers stacks
        transposed = getattr(model.get_submodule(key.rpartition(".")[0]), "is_transposed", stack.transposed)
        # Step 3.5 has a stack for gate and one for up, which transformers joins into one parameter.
        stacks = [each for each in stacking if (key, each) in separate]
        joined = [separate[key, each][leaf] for each in stacks for leaf in each.projections]
        views[key] = _stack_experts(key, joined, transposed, stack.interleaved)
    for first, second in model.all_tied_weights_keys.items():
        if view := views.get(first) or views.get(second):
            views.setdefault(first, view)
            views.setdefault(second, view)
    _check_parameters(model, views, {key: state[key] for key in state if key in views or key not in optional})
    ignored = [*OLD_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())]
    return views, [name for name in without_matches(unused, ignored) if not tower_of(name)]


def _as_stored(weight: Weight) -> View:
    if len(weight.shape) == 2:
        return Matrix((weight,))
    if len(weight.shape) == 3 and (weight.encoding.quantized or role_of(weight) == Role.EXPERT):  # not a convolution
        return _as_stack(weight)
    return Computed((weight,), weight.shape, lambda decode: decode(weight))


def _as_stack(weight: Weight) -> Stack:
    return Stack(tuple(Matrix((weight.at(index),)) for index in range(weight.shape[0])))


def _guesses_transpose(converter: loading.WeightConverter) -> bool:
    """Whether transformers transposes a tensor only if its shape does not fit, and so misreads a square one."""
    return any(isinstance(step, loading.Transpose) and step.check_dims for step in converter.operations)


def _stack_experts(key: str, projections: list[list[Weight]], transposed: bool, interleaved: bool = False) -> View:
    """Stack the experts. `projections` holds one list for each projection, with its weights in expert order."""
    if len({len(each) for each in projections}) > 1 or any(len({w.shape for w in each}) > 1 for each in projections):
        raise CheckpointError(f"{key} lacks some experts, or they differ in shape. Fetch the model again.")
    by_expert = list(zip(*projections, strict=True))
    if len(shape := by_expert[0][0].shape) == 2:
        return Stack(tuple(Matrix(weights, transposed, interleaved) for weights in by_expert))
    biases = Stack(tuple(Matrix(weights, False, interleaved) for weights in by_expert))
    return Computed(biases.weights, (len(by_expert), len(projections) * shape[0]), biases.values)


def _convert(
    model: PreTrainedModel, converter: loading.WeightConverter, key: str, sources: Sources, state: Mapping[str, Tensor]
) -> dict[str, View]:
    """Return a view for each parameter that the converter produces. If necessary, it runs on decoded values."""
    ordered = [sources[pattern] for pattern in converter.source_patterns if pattern in sources]
    weights = tuple(weight for each in ordered for weight in each)
    names = [key.replace(converter.target_patterns[0], pattern) for pattern in converter.target_patterns]
    shapes = {name: tuple(state[name].shape) for name in names if name in state}
    if views := _views_without_decoding(converter.operations, ordered, shapes):
        return dict(zip(shapes, views, strict=True))

    def run(target: str, decode: Decode) -> Tensor:
        for pattern, matched in sources.items():
            for weight in matched:
                converter.add_tensor(key, weight.name, pattern, partial(decode, weight))  # type: ignore[arg-type]
        result = converter.convert(key, model=model, config=model.config)[target]
        return result[0] if isinstance(result, list) else result  # type: ignore[no-any-return]

    return {name: Computed(weights, shape, partial(run, name)) for name, shape in shapes.items()}


def _views_without_decoding(
    operations: Sequence[loading.ConversionOps], sources: list[list[Weight]], shapes: dict[str, Shape]
) -> Sequence[View] | None:
    """Return views that need no decoding if `operations` only stack, concatenate, split or transpose; else None."""
    weights = tuple(weight for each in sources for weight in each)
    steps = [(type(step), getattr(step, "dim", None)) for step in operations]
    key, shape = next(iter(shapes.items()))
    if all(len(weight.shape) == 2 for weight in weights):
        if stacks_experts(operations):
            return [_stack_experts(key, sources, transposed=False)]
        if steps == [(loading.Concatenate, 0)]:
            return [Matrix(weights)]
        if [(kind.__name__, dim) for kind, dim in steps] in ([("Chunk", 0)], [("Split", 0)]):  # 5.17 has no Split
            edges = [0, *accumulate(shape[0] for shape in shapes.values())]
            alignment = weights[0].encoding.row_alignment(weights[0].matrix_shape)
            if edges[-1] == weights[0].shape[0] and not any(edge % alignment for edge in edges[:-1]):
                return [Matrix((weights[0].rows(*bounds),)) for bounds in pairwise(edges)]
    view, [step, *others] = _as_stored(weights[0]), operations
    if isinstance(step, loading.Transpose) and not others and not isinstance(view, Computed):
        rank = len(view.shape)
        if {step.dim0 % rank, step.dim1 % rank} == {rank - 2, rank - 1}:
            return [view if step.check_dims and view.shape == shape else view.transposed()]
    return None


def _check_parameters(model: PreTrainedModel, views: dict[str, View], state: Mapping[str, Tensor]) -> None:
    """Refuse parameters that are missing or have the wrong shape. transformers would initialize them randomly."""
    architecture = type(model).__name__
    for key in [key for key, view in views.items() if view.shape != state[key].shape]:
        view = views.pop(key)
        if not tower_of(key):
            raise CheckpointError(
                f"{view.weights[0].name} gives a parameter of shape {list(view.shape)}, but by config.json "
                f"{architecture} needs {list(state[key].shape)}. Check that both come from one model."
            )
    absent = [key for key in state if key not in views and not tower_of(key)]
    if missing := without_matches(absent, model._keys_to_ignore_on_load_missing or ()):
        raise CheckpointError(
            f"{architecture} needs {some_of(missing)}, which the checkpoint lacks. Give a complete language model."
        )
