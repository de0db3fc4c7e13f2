"""Views that split 3-D stacks of experts into one matrix for each expert and projection, without moving data."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from quantkit.core.checkpoint import Weight
from quantkit.core.errors import CheckpointError

GATE_UP = "gate_up_proj"
DOWN = "down_proj"
PROJECTIONS = ("gate_proj", "up_proj", DOWN)


class ExpertStacks(NamedTuple):
    layer: str
    """The stacks' common name, up to and including `experts`."""
    gate_up: Weight
    down: Weight
    transposed: bool
    """The shapes are [experts, hidden, 2 × inner] and [experts, inner, hidden], with each matrix stored [in, out]."""

    def split(self) -> Iterator[Weight]:
        yield from split_stack(self.gate_up, self.transposed)
        yield from split_stack(self.down, self.transposed)

    def split_in(self, weights: dict[str, Weight]) -> list[str]:
        """Replace the two stacks in `weights` with the separate experts, and return the experts' names."""
        del weights[self.gate_up.name], weights[self.down.name]
        experts = {expert.name: expert for expert in self.split()}
        weights.update(experts)
        return list(experts)


def split_stack(stack: Weight, transposed: bool) -> Iterator[Weight]:
    """Yield views named `experts.{e}.gate_proj.weight` and so on, each [out, in]."""
    layer, _, kind = stack.module.rpartition(".")
    for expert in range(stack.shape[0]):
        matrix = transpose(stack.at(expert)) if transposed else stack.at(expert)
        if kind == DOWN:
            yield matrix._replace(name=f"{layer}.{expert}.{DOWN}.weight")
            continue
        half = matrix.shape[0] // 2
        if half % matrix.encoding.row_alignment(matrix.matrix_shape):
            raise CheckpointError(
                f"{stack.name} has scale blocks that span its gate and up halves of {half} rows. Convert to fp32 first."
            )
        yield matrix.rows(0, half)._replace(name=f"{layer}.{expert}.gate_proj.weight")
        yield matrix.rows(half, 2 * half)._replace(name=f"{layer}.{expert}.up_proj.weight")


def transpose(matrix: Weight) -> Weight:
    if (encoding := matrix.encoding.transposed()) is None:
        raise CheckpointError(f"{matrix.name} is stored transposed as {matrix.encoding.label}. Convert to fp32 first.")
    parts = {key: part.transposed() for key, part in matrix.parts.items()}
    return Weight(matrix.name, matrix.shape[::-1], encoding, parts)


def find_stacks(weights: Mapping[str, Weight]) -> list[ExpertStacks]:
    """Find the pairs of stacks that can be split: gate and up are the two halves of one stack, with no biases."""
    found = []
    for gate_up in weights.values():
        if len(gate_up.shape) != 3 or not gate_up.module.endswith(f"experts.{GATE_UP}"):
            continue
        layer = gate_up.module.removesuffix(f".{GATE_UP}")
        down = weights.get(f"{layer}.{DOWN}") or weights.get(f"{layer}.{DOWN}.weight")
        if down is None or len(down.shape) != 3 or f"{layer}.{GATE_UP}_bias" in weights:
            continue
        # One stack alone is ambiguous when hidden = 2 × inner, but no pair of shapes fits both orientations.
        experts, rows, columns = down.shape
        if gate_up.shape in ((experts, 2 * columns, rows), (experts, columns, 2 * rows)):
            found.append(ExpertStacks(layer, gate_up, down, gate_up.shape[2] != rows))
    return found
