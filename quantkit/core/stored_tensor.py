"""The location of a tensor's bytes in a file."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from quantkit.core.dtypes import DTYPES
from quantkit.core.errors import refuse

Shape = tuple[int, ...]
RESAVE = "Load it with torch, and save its tensors as safetensors."


class StoredTensor(NamedTuple):
    """A tensor on disk, as a strided view of a file. Slicing only computes offsets, and reads nothing.

    `path` is absolute in a source checkpoint, and relative to the output folder in a `Layout`. `offset` is in bytes.
    """

    path: str
    offset: int
    dtype: str
    shape: Shape
    strides: Shape | None = None
    """Strides in elements, as in torch. None if the tensor is contiguous and row-major."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def steps(self) -> Shape:
        """The strides, computed from the shape if the tensor is contiguous."""
        return self.strides or _row_major_strides(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The range of file offsets that the tensor covers, as (start, stop)."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.steps, strict=True))
        return self.offset, self.offset + (last + 1) * DTYPES[self.dtype].itemsize

    def rows(self, start: int, stop: int) -> StoredTensor:
        """Return the view `self[start:stop]`."""
        return self.view(start * self.steps[0], (stop - start, *self.shape[1:]), self.steps)

    def at(self, index: int) -> StoredTensor:
        """Return the view `self[index]`."""
        return self.view(index * self.steps[0], self.shape[1:], self.steps[1:])

    def transposed(self) -> StoredTensor:
        """Return a view with the last two axes swapped."""
        shape, steps = ((*each[:-2], *each[-2:][::-1]) for each in (self.shape, self.steps))
        return self.view(0, shape, steps)

    def broadcast(self, shape: Shape) -> StoredTensor:
        """Repeat every axis of length 1 to fill `shape`, which has the same rank."""
        steps = tuple(0 if size == 1 else step for size, step in zip(self.shape, self.steps, strict=True))
        return self.view(0, shape, steps)

    def reshaped(self, shape: Shape) -> StoredTensor:
        if shape == self.shape:
            return self
        if prod(shape) != prod(self.shape):
            raise ValueError(f"cannot view {self} as {shape}")
        if len(self.shape) == 1 and shape == (1, *self.shape):
            return self.view(0, shape, (self.shape[0] * self.steps[0], *self.steps))
        if self.strides is not None:
            fault = f"holds a tensor of {list(self.shape)} that is not contiguous, and is needed as {list(shape)}"
            raise refuse("unknown-format", self.path, fault, RESAVE)
        return StoredTensor(self.path, self.offset, self.dtype, shape)

    def view(self, skipped: int, shape: Shape, steps: Shape) -> StoredTensor:
        """Return a view like that of `torch.as_strided`, starting `skipped` elements into this tensor."""
        axes = zip(shape, steps, _row_major_strides(shape), strict=True)
        contiguous = all(size == 1 or step == expected for size, step, expected in axes)
        offset = self.offset + skipped * DTYPES[self.dtype].itemsize
        return StoredTensor(self.path, offset, self.dtype, shape, None if contiguous else steps)


def _row_major_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
