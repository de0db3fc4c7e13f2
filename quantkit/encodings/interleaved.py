"""Weights whose outputs alternate between two projections, as gpt-oss's gate and up do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import lcm
from typing import TYPE_CHECKING

from quantkit.core.checkpoint import Weight
from quantkit.core.encoding import Band, Encoding, Part
from quantkit.core.errors import CheckpointError
from quantkit.encodings.dense import as_matrix
from quantkit.encodings.scaled import Scaled

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Interleaved(Encoding):
    """Two matrices of one shape, read as one in which their rows alternate, or with `axis` 1 their columns."""

    inner: tuple[Encoding, Encoding]
    axis: int

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(each.label for each in self.inner))

    @property
    def quantized(self) -> bool:
        return any(each.quantized for each in self.inner)

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {
            f"{index}{key}": part._replace(covers_rows=part.covers_rows and part.covers_rows * (2 - self.axis))
            for index, inner in enumerate(self.inner)
            for key, part in inner.parts(self._half(shape)).items()
        }

    def row_alignment(self, shape: tuple[int, int]) -> int:
        return (2 - self.axis) * lcm(*(inner.row_alignment(self._half(shape)) for inner in self.inner))

    def scale_keys(self, shape: tuple[int, int]) -> list[str]:
        return [
            f"{index}{key}" for index, inner in enumerate(self.inner) for key in inner.scale_keys(self._half(shape))
        ]

    def for_rows(self, rows: Sequence[int]) -> Interleaved:
        halves = rows if self.axis else [row // 2 for row in rows[::2]]  # a band has whole pairs
        even, odd = (inner.for_rows(halves) for inner in self.inner)
        return replace(self, inner=(even, odd))

    def decode(self, band: Band) -> Tensor:
        import torch

        shape = self._half(band.shape)
        halves = [
            Band(inner, shape, {key: band.parts[f"{index}{key}"] for key in inner.parts(shape)}).decode()
            for index, inner in enumerate(self.inner)
        ]
        return torch.stack(halves, self.axis + 1).view(band.shape)

    def _half(self, shape: tuple[int, int]) -> tuple[int, int]:
        return (shape[0], shape[1] // 2) if self.axis else (shape[0] // 2, shape[1])


def interleave(even: Weight, odd: Weight) -> Weight:
    """View two matrices as one in which their rows alternate, or two vectors as one in which their elements do."""
    if whole := _common_source(even, odd):
        return whole
    parts = {
        f"{index}{key}": part for index, each in enumerate((even, odd)) for key, part in as_matrix(each).parts.items()
    }
    encoding = Interleaved((even.encoding, odd.encoding), axis=int(len(even.shape) == 1))
    return Weight(even.name, (2 * even.shape[0], *even.shape[1:]), encoding, parts)


def _common_source(even: Weight, odd: Weight) -> Weight | None:
    """Return the weight whose even and odd rows these two are, if there is one. Its codes can then be copied."""
    parts = dict(even.parts)
    if even.encoding != odd.encoding or len(even.shape) != 2:
        return None
    for key, part in even.encoding.parts(even.matrix_shape).items():
        step, *steps = parts[key].steps
        if part.covers_rows == 1 and step % 2 == 0:
            parts[key] = parts[key].view(0, (2 * even.shape[0], *parts[key].shape[1:]), (step // 2, *steps))
        elif part.covers_rows and not _block_height(even.encoding):
            return None
    encoding = _with_block_height(even.encoding, 2 * _block_height(even.encoding))
    whole = Weight(even.name, (2 * even.shape[0], even.shape[1]), encoding, parts)
    return whole if every_other_row(whole, 1).parts == odd.parts else None


def every_other_row(weight: Weight, first: int) -> Weight:
    """Return the view `weight[first::2]` of a matrix, or of a dense vector. Scale blocks keep half of their rows."""
    parts, rows, height = dict(weight.parts), weight.shape[0] // 2, _block_height(weight.encoding)
    for key, part in weight.encoding.parts(weight.matrix_shape if len(weight.shape) > 1 else (2 * rows, 1)).items():
        if part.covers_rows == 1:
            step, *steps = parts[key].steps
            parts[key] = parts[key].view(first * step, (rows, *parts[key].shape[1:]), (2 * step, *steps))
        elif part.covers_rows and (not height or height % 2):
            raise CheckpointError(
                f"{weight.name} has scale blocks that span its interleaved gate and up rows. Convert to fp32 first."
            )
    return Weight(weight.name, (rows, *weight.shape[1:]), _with_block_height(weight.encoding, height // 2), parts)


def _block_height(encoding: Encoding) -> int:
    """Return the rows of an FP8 or INT8 encoding's scale blocks if they have several, and otherwise 0."""
    rows = encoding.block.rows if isinstance(encoding, Scaled) else None
    return rows if rows and rows > 1 else 0


def _with_block_height(encoding: Encoding, rows: int) -> Encoding:
    if not (rows and isinstance(encoding, Scaled)):
        return encoding
    return replace(encoding, block=encoding.block._replace(rows=rows))
