"""Find a conversion's matrices in the matmuls of the running model."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import DTYPES
from quantkit.core.stored_tensor import StoredTensor
from quantkit.executor.tasks import largest_part
from quantkit.runner.views import Matrix


class MatrixUse(NamedTuple):
    """A matrix that takes part in one of the model's matmuls."""

    matrix: int
    """The matrix's index in `MatrixFinder.matrices`."""
    first_output: int
    """The index of the matrix's first channel in the matmul's output."""
    transposed: bool
    """Whether the matrix's rows, not its columns, are the input channels."""


class MatrixFinder:
    """Matrices are matched by file offset, not by name: one may be part of a parameter, such as half a fused expert."""

    def __init__(self, matrices: Sequence[Weight]) -> None:
        self.matrices = matrices
        self._offsets: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for index, matrix in enumerate(matrices):
            self._offsets[largest_part(matrix).path].append((largest_part(matrix).offset, index))
        for offsets in self._offsets.values():
            offsets.sort()

    def indices_in(self, weights: Iterable[Weight]) -> list[int]:
        return sorted({use.matrix for each in weights if len(each.shape) == 2 for use in self.uses(Matrix((each,)))})

    def uses(self, operand: Matrix) -> list[MatrixUse]:
        found, top = [], 0
        for weight in operand.weights:
            stored = largest_part(weight)
            itemsize, offsets = DTYPES[stored.dtype].itemsize, self._offsets[stored.path]
            first, last = (bisect_left(offsets, (edge,)) for edge in stored.span)
            for offset, index in offsets[first:last]:
                skipped = (offset - stored.offset) // itemsize // stored.steps[operand.is_transposed]
                swapped = _is_transposed(stored) != _is_transposed(largest_part(self.matrices[index]))
                found.append(MatrixUse(index, top + skipped, operand.is_transposed != swapped))
            top += weight.shape[0]
        return found


def _is_transposed(stored: StoredTensor) -> bool:
    return stored.steps[0] < stored.steps[-1]
