"""What the kernels take, and the one place that chooses between Triton and its torch twins."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

from quantkit_microscaling.grids import Grid

if TYPE_CHECKING:
    from torch import Tensor


class Groups(NamedTuple):
    """A contiguous matrix in a microscaling format."""

    grid: Grid
    codes: Tensor
    """Uint8 [rows, bytes]. Of two codes in a byte, the even column has the low half."""
    scales: Tensor
    """Uint8 [rows, groups]."""
    tensor_scale: Tensor | None = None
    """One float32, if the grid has two levels."""
    divides: bool = True
    """Whether a group's scale is divided by `tensor_scale`, or multiplied."""


class Kernels(Protocol):
    def encode(self, values: Tensor, out: Groups, importance: Tensor | None) -> None: ...
    def decode(self, source: Groups) -> Tensor: ...


def kernels_for(tensor: Tensor) -> Kernels:
    if tensor.is_cuda:
        from quantkit_microscaling import triton_kernels

        return triton_kernels
    from quantkit_microscaling import reference

    return reference
