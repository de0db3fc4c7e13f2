"""The transforms between a weight in transformers and its tensors in GGUF."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.encodings.rearranged import MatrixShape, Transform

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Plus(Transform):
    """Add a constant. Gemma's norms multiply by 1 + weight, and llama.cpp's by the weight alone."""

    amount: float
    takes_arrays = True

    @property
    def only_moves(self) -> bool:
        return not self.amount

    def forward(self, rows: Tensor) -> Sequence[Tensor]:
        return [rows + self.amount if self.amount else rows]

    def backward(self, *stored: Tensor) -> Tensor:
        return stored[0] - self.amount


UNCHANGED = Plus(0.0)


@dataclass(frozen=True)
class Interleave(Transform):
    """Permute `axis` from index `start` on: view it as [-1, outer, inner, size], and swap `outer` with `inner`."""

    axis: int
    outer: int
    inner: int
    size: int = 1
    start: int = 0
    takes_arrays = only_moves = True

    def group_rows(self, shape: MatrixShape) -> int:
        return 1 if self.axis else self.start + self.outer * self.inner * self.size

    def forward(self, rows: Tensor) -> Sequence[Tensor]:
        return [self._swap(rows, self.outer, self.inner)]

    def backward(self, *stored: Tensor) -> Tensor:
        return self._swap(stored[0], self.inner, self.outer)

    def _swap(self, rows: Tensor, outer: int, inner: int) -> Tensor:
        import numpy as np

        order = np.arange(rows.shape[self.axis])
        order[self.start :] = order[self.start :].reshape(-1, outer, inner, self.size).swapaxes(1, 2).flatten()
        return rows[:, order] if self.axis else rows[order]


@dataclass(frozen=True)
class NegativeExp(Transform):
    """Store -exp(x), as llama.cpp does for `A_log`, and then apply another transform."""

    then: Transform

    def forward(self, rows: Tensor) -> Sequence[Tensor]:
        return self.then.forward(-rows.double().exp().float())

    def backward(self, *stored: Tensor) -> Tensor:
        return self.then.backward(*stored).double().neg().log().float()


@dataclass(frozen=True)
class Transposed(Transform):
    takes_arrays = only_moves = True

    def group_rows(self, shape: MatrixShape) -> int:
        return shape[0]

    def stored_shapes(self, shape: MatrixShape) -> Sequence[MatrixShape]:
        return [(shape[1], shape[0])]

    def forward(self, rows: Tensor) -> Sequence[Tensor]:
        return [rows.T]

    def backward(self, *stored: Tensor) -> Tensor:
        return stored[0].T


@dataclass(frozen=True)
class SplitKeysAndValues(Transform):
    """Split MLA's kv_b_proj into two tensors: each head's key rows, transposed, and each head's value rows."""

    key_size: int
    value_size: int

    def group_rows(self, shape: MatrixShape) -> int:
        return self.key_size + self.value_size

    def stored_shapes(self, shape: MatrixShape) -> Sequence[MatrixShape]:
        heads, rank = shape[0] // self.group_rows(shape), shape[1]
        return [(heads * rank, self.key_size), (heads * self.value_size, rank)]

    def forward(self, rows: Tensor) -> Sequence[Tensor]:
        heads = rows.view(-1, self.key_size + self.value_size, rows.shape[1])
        return [heads[:, : self.key_size].mT.flatten(0, 1), heads[:, self.key_size :].flatten(0, 1)]

    def backward(self, *stored: Tensor) -> Tensor:
        import torch

        keys, values = stored
        rank = values.shape[1]
        heads = torch.cat([keys.view(-1, rank, self.key_size).mT, values.view(-1, self.value_size, rank)], 1)
        return heads.flatten(0, 1)
