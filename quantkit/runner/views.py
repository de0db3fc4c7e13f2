"""How a parameter of the model is made from the checkpoint's weights. These are descriptions: no data moves."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.core.checkpoint import Weight
from quantkit.core.stored_tensor import Shape

Decode = Callable[[Weight], Tensor]


class Matrix(NamedTuple):
    """Stored matrices one above the other, as gate and up are. The whole is transposed if `flipped`."""

    weights: tuple[Weight, ...]
    flipped: bool = False

    @property
    def shape(self) -> Shape:
        shape = sum(weight.shape[0] for weight in self.weights), self.weights[0].shape[1]
        return shape[::-1] if self.flipped else shape

    def values(self, decode: Decode) -> Tensor:
        pieces = [decode(weight) for weight in self.weights]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return whole.T if self.flipped else whole

    def transposed(self) -> Matrix:
        return self._replace(flipped=not self.flipped)


class Stack(NamedTuple):
    """One matrix for each expert."""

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
    """Anything else: a function of whole decoded weights."""

    weights: tuple[Weight, ...]
    shape: Shape
    values: Callable[[Decode], Tensor]


View = Matrix | Stack | Computed


def view_of(weight: Weight, stacked: bool) -> View:
    """A weight as it is stored. `stacked` says that three axes mean experts, not a convolution."""
    if len(weight.shape) == 2:
        return Matrix((weight,))
    if len(weight.shape) == 3 and stacked:
        return Stack(tuple(Matrix((weight.at(index),)) for index in range(weight.shape[0])))
    return Computed((weight,), weight.shape, lambda decode: decode(weight))
