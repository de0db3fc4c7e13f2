"""Stacked experts, and views that split them into one tensor for each expert and projection without moving data.

The views are named `….experts.{e}.{gate,up,down}_proj.weight` or `.bias`, and each weight is [out, in].
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from quantkit.core.checkpoint import Weight
from quantkit.core.errors import CheckpointError
from quantkit.core.stored_tensor import Shape
from quantkit.encodings.interleaved import every_other_row, interleave

GATE_UP = "gate_up_proj"
DOWN = "down_proj"
PROJECTIONS = ("gate_proj", "up_proj", DOWN)
_VIEW = re.compile(rf"(.+\.experts)\.\d+\.({'|'.join(PROJECTIONS)})\.(weight|bias)")


class Stack(NamedTuple):
    """One tensor whose first axis counts the experts."""

    name: str
    """Its name within the module that holds `experts`."""
    projections: tuple[str, ...]
    """The projections that it holds for each expert: one, or gate and up joined along their outputs."""
    parameter: str = "weight"
    transposed: bool = False
    """Each matrix is stored [in, out]."""
    interleaved: bool = False
    """Gate has the even outputs, and up the odd ones."""

    def stored_name(self, layer: str) -> str:
        return layer.removesuffix("experts") + self.name

    def view_names(self, layer: str, expert: int) -> list[str]:
        return [f"{layer}.{expert}.{projection}.{self.parameter}" for projection in self.projections]

    def view_shape(self, hidden: int, inner: int) -> Shape:
        shape = (hidden, inner) if DOWN in self.projections else (inner, hidden)
        return shape if self.parameter == "weight" else shape[:1]

    def shape(self, experts: int, hidden: int, inner: int) -> Shape:
        outputs, *inputs = self.view_shape(hidden, inner)
        shape = (outputs * len(self.projections), *inputs)
        return experts, *(shape[::-1] if self.transposed else shape)

    def expert(self, stack: Weight, index: int) -> Weight:
        """Return one expert's part of the stack, with its outputs first."""
        return transpose(stack.at(index)) if self.transposed else stack.at(index)

    def split(self, layer: str, stack: Weight) -> Iterator[Weight]:
        for index in range(stack.shape[0]):
            whole = self.expert(stack, index)
            if len(self.projections) == 1:
                views = [whole]
            else:
                views = [every_other_row(whole, 0), every_other_row(whole, 1)] if self.interleaved else _halves(whole)
            yield from (
                view._replace(name=name) for view, name in zip(views, self.view_names(layer, index), strict=True)
            )

    def fill(self, layer: str, weights: Mapping[str, Weight], stack: Weight) -> Iterator[tuple[Weight, Weight]]:
        """Pair the separate experts among `weights` with their places in `stack`."""
        if not self.interleaved:
            yield from ((weights[view.name], view) for view in self.split(layer, stack))
            return
        for index in range(stack.shape[0]):  # written together, since each alone would take a call for every value
            gate, up = (weights[name] for name in self.view_names(layer, index))
            yield interleave(gate, up), self.expert(stack, index)


Stacking = tuple[Stack, ...]
"""The stacks that hold one layer's experts: its weights, and then any biases."""


def _pair(gate_up: str, down: str, transposed: bool = False, interleaved: bool = False) -> Stacking:
    first = Stack(gate_up, PROJECTIONS[:2], transposed=transposed, interleaved=interleaved)
    return first, Stack(down, (DOWN,), transposed=transposed)


_USUAL = f"experts.{GATE_UP}", f"experts.{DOWN}"
STACKINGS: dict[str, Stacking] = {
    "interleaved": (
        *_pair(*_USUAL, transposed=True, interleaved=True),
        Stack(f"experts.{GATE_UP}_bias", PROJECTIONS[:2], "bias", interleaved=True),
        Stack(f"experts.{DOWN}_bias", (DOWN,), "bias"),
    ),
    "plain": _pair(*_USUAL),
    "transposed": _pair(*_USUAL, transposed=True),
    "parallel": _pair("input_linear.weight", "output_linear.weight"),
    "numbered": _pair("experts.fc1.weight", "experts.fc2.weight", transposed=True),
    "unfused": tuple(Stack(f"{projection}.weight", (projection,)) for projection in PROJECTIONS),
}
"""The ways to stack experts, by the name that a family gives in `Quirks.stacks`."""


class ExpertStacks(NamedTuple):
    """One layer's stacks in a checkpoint."""

    layer: str
    """The experts' common name, up to and including `experts`."""
    stacking: Stacking
    weights: tuple[Weight, ...]
    """The weight for each stack of `stacking`."""

    def split(self) -> Iterator[Weight]:
        for stack, weight in zip(self.stacking, self.weights, strict=True):
            yield from stack.split(self.layer, weight)

    def split_in(self, weights: dict[str, Weight]) -> list[str]:
        """Replace the stacks in `weights` with the separate experts, and return the experts' names."""
        for stack in self.weights:
            del weights[stack.name]
        experts = {expert.name: expert for expert in self.split()}
        weights.update(experts)
        return list(experts)


class StackedLayer(NamedTuple):
    layer: str
    stacking: Stacking
    sizes: tuple[int, int, int]
    """The number of experts, the hidden size and the inner size."""

    def view_shapes(self) -> dict[str, Shape]:
        count, hidden, inner = self.sizes
        return {
            name: stack.view_shape(hidden, inner)
            for stack in self.stacking
            for expert in range(count)
            for name in stack.view_names(self.layer, expert)
        }


def stacked_layers(shapes: Mapping[str, Shape]) -> Iterator[StackedLayer]:
    """Find the layers whose stacks have the names and shapes of a known stacking.

    One stack alone is ambiguous when hidden = 2 × inner, but no pair of shapes fits both orientations.
    """
    for name, shape in shapes.items():
        for stacking in STACKINGS.values() if len(shape) == 3 else ():
            down = next(stack for stack in stacking if DOWN in stack.projections)
            if not name.endswith(f".{down.name}"):
                continue
            layer = name.removesuffix(down.name) + "experts"
            sizes = (shape[0], shape[2], shape[1]) if down.transposed else (shape[0], shape[1], shape[2])
            if all(shapes.get(stack.stored_name(layer)) == stack.shape(*sizes) for stack in stacking):
                yield StackedLayer(layer, stacking, sizes)
                break
            if f"{layer}.{GATE_UP}_bias" in shapes:  # it has biases in an unknown order, which the views would lose
                break


def find_stacks(weights: Mapping[str, Weight]) -> list[ExpertStacks]:
    """Find the stacks that can be split. A reader names a quantized stack with `.weight` or without."""
    named = {weight.module: weight for weight in weights.values() if len(weight.shape) == 3} | dict(weights)
    return [
        ExpertStacks(layer, stacking, tuple(named[stack.stored_name(layer)] for stack in stacking))
        for layer, stacking, _ in stacked_layers({name: weight.shape for name, weight in named.items()})
    ]


def transposed_stacks(weights: Mapping[str, Weight]) -> set[str]:
    """Return the names of the stacks that are stored [in, out]. For a square stack, the layer's other one shows it."""
    pairs = (pair for found in find_stacks(weights) for pair in zip(found.stacking, found.weights, strict=True))
    return {weight.name for stack, weight in pairs if stack.transposed}


def separate_experts(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Return the weights with every stack replaced by its views."""
    separate = dict(weights)
    for stacks in find_stacks(weights):
        stacks.split_in(separate)
    return separate


def separate_layers(weights: Mapping[str, Weight], stacking: Stacking) -> Iterator[StackedLayer]:
    """Find the layers whose experts are separate tensors, and describe the stacks that they would make."""
    layers: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, weight in weights.items():
        if view := _VIEW.fullmatch(name):
            layers[view[1]][name] = weight.shape
    for layer, shapes in layers.items():
        hidden, inner = (*shapes.get(f"{layer}.0.{DOWN}.weight", ()), 0, 0)[:2]
        count = len(shapes) // sum(len(stack.projections) for stack in stacking)
        if (found := StackedLayer(layer, stacking, (count, hidden, inner))).view_shapes() != shapes:
            raise CheckpointError(f"{layer} lacks some experts, or they differ in shape. Fetch the model again.")
        yield found


def stack_of(name: str, stacking: Stacking) -> tuple[str, Stack] | None:
    """Return the name of the stack that would hold one expert's tensor, and its description."""
    if view := _VIEW.fullmatch(name):
        for stack in stacking:
            if view[2] in stack.projections and view[3] == stack.parameter:
                return stack.stored_name(view[1]), stack
    return None


def _halves(matrix: Weight) -> list[Weight]:
    half = matrix.shape[0] // 2
    if half % matrix.encoding.row_alignment(matrix.matrix_shape):
        raise CheckpointError(
            f"{matrix.name} has scale blocks that span its gate and up halves of {half} rows. Convert to fp32 first."
        )
    return [matrix.rows(0, half), matrix.rows(half, 2 * half)]


def transpose(matrix: Weight) -> Weight:
    if (encoding := matrix.encoding.transposed()) is None:
        raise CheckpointError(f"{matrix.name} is stored transposed as {matrix.encoding.label}. Convert to fp32 first.")
    parts = {key: part.transposed() for key, part in matrix.parts.items()}
    return Weight(matrix.name, matrix.shape[::-1], encoding, parts)
