"""Transforms that split or scale a matrix by ranges of rows, and leave its columns as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING

from quantkit.architectures.slots import Slot
from quantkit.encodings.rearranged import MatrixShape, Transform

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SplitRows(Transform):
    """Split a fused matrix into several, and gather the rows of each projection, which alternate `repeats` times."""

    heights: tuple[tuple[int, ...], ...]
    """For each stored matrix, the rows that each of its projections has in one repeat."""
    repeats: int = 1
    keeps_columns = True

    def group_rows(self, shape: MatrixShape) -> int:
        return shape[0]

    def stored_shapes(self, shape: MatrixShape) -> Sequence[MatrixShape]:
        return [(self.repeats * sum(each), shape[1]) for each in self.heights]

    def forward(self, rows: Tensor) -> Sequence[Tensor]:
        import torch

        projections = iter(torch.split(torch.unflatten(rows, 0, (self.repeats, -1)), [*chain(*self.heights)], 1))
        return [torch.cat([part.flatten(0, 1) for part in islice(projections, len(each))]) for each in self.heights]

    def backward(self, *stored: Tensor) -> Tensor:
        import torch

        pairs = zip(stored, self.heights, strict=True)
        projections = chain(*(torch.split(matrix, [self.repeats * rows for rows in each]) for matrix, each in pairs))
        return torch.cat([torch.unflatten(part, 0, (self.repeats, -1)) for part in projections], 1).flatten(0, 1)


def split_slot(slot: Slot, heights: dict[str, tuple[int, ...]], repeats: int = 1) -> Slot:
    """Store a slot's matrix as the GGUF tensors that `heights` names."""
    split = SplitRows(tuple(heights.values()), repeats)
    shapes = split.stored_shapes((slot.shape[0], slot.shape[1]))
    return slot._replace(transform=split, pieces=tuple(zip(heights, shapes, strict=True)))


def importance_names(slot: Slot) -> list[str]:
    """Return the slot's entries in an importance matrix. MLA's keys and values have none: they are stored by head."""
    if isinstance(slot.transform, SplitRows):
        return [name for name, _ in slot.pieces]
    return [] if slot.pieces else [slot.tensor]


@dataclass(frozen=True)
class Times(Transform):
    """Fold a model's constant multipliers into a weight: one for all of it, or one for each range of rows."""

    factors: tuple[float, ...]
    heights: tuple[int, ...] = ()
    keeps_columns = True

    def group_rows(self, shape: MatrixShape) -> int:
        return sum(self.heights) or 1

    def forward(self, rows: Tensor) -> Sequence[Tensor]:
        return [rows * self._by_row(rows)]

    def backward(self, *stored: Tensor) -> Tensor:
        return stored[0] / self._by_row(stored[0])

    def place(self, rows: Tensor) -> Sequence[Tensor]:
        return [rows]

    def _by_row(self, rows: Tensor) -> Tensor:
        import torch

        factors = torch.tensor(self.factors).repeat_interleave(torch.tensor(self.heights or (1,)))
        return factors[:, None].to(rows.device)
