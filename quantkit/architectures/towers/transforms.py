"""The transforms that only vision towers need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.encodings.rearranged import MatrixShape, Transform

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Deinterleave(Transform):
    """Split a matrix into `count` tensors, which take `size` values each in turn: part of a row, or several rows."""

    count: int
    size: int

    def group_rows(self, shape: MatrixShape) -> int:
        return max(1, self.count * self.size // shape[1])

    def stored_shapes(self, shape: MatrixShape) -> Sequence[MatrixShape]:
        rows, columns = shape
        return [(rows // self.count, columns) if self.size > columns else (rows, columns // self.count)] * self.count

    def forward(self, rows: Tensor) -> Sequence[Tensor]:
        [shape, *_] = self.stored_shapes((rows.shape[0], rows.shape[1]))
        return [each.reshape(shape) for each in rows.reshape(-1, self.count, self.size).unbind(1)]

    def backward(self, *stored: Tensor) -> Tensor:
        import torch

        rows, columns = stored[0].shape
        runs = torch.stack([each.reshape(-1, self.size) for each in stored], 1)
        return runs.reshape((-1, columns) if self.size > columns else (rows, -1))


@dataclass(frozen=True)
class AxesFirst(Transform):
    """Store a table of [positions, axes, size] as [axes, positions, size]."""

    positions: int
    size: int

    def group_rows(self, shape: MatrixShape) -> int:
        return shape[0]

    def forward(self, rows: Tensor) -> Sequence[Tensor]:
        return [rows.reshape(self.positions, -1, self.size).transpose(0, 1).reshape(rows.shape)]

    def backward(self, *stored: Tensor) -> Tensor:
        return stored[0].reshape(-1, self.positions, self.size).transpose(0, 1).reshape(stored[0].shape)
