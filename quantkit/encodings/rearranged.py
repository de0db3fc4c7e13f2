"""Weights that a file stores permuted, split or otherwise transformed, such as GGUF's RoPE-permuted Q and K."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, TypeVar, cast

from quantkit.core.encoding import ArrayBand, Band, Encoding, Lattice, Packing, Part, Statistics, Strips
from quantkit.encodings.dense import float_arrays, float_band

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

MatrixShape = tuple[int, int]
_Band = TypeVar("_Band", Band, ArrayBand)


class Transform(ABC):
    """An invertible map from rows of a float32 matrix to one or more stored matrices. Must be frozen and hashable.

    A vector is passed as one row. Rows are transformed in groups of `group_rows`, and a band of whole groups maps to a
    band of each stored matrix.
    """

    keeps_columns = False
    """Whether every stored matrix has the weight's columns, in their order."""
    takes_arrays = False
    """Whether `forward` and `backward` also work on numpy arrays. They must then keep NaN and infinity as they are."""
    factors: tuple[float, ...] = (1.0,)
    """The numbers that `forward` multiplies a matrix's rows by."""

    @property
    def only_moves(self) -> bool:
        """Whether `forward` does no arithmetic, so that it also takes bf16 as uint16."""
        return False

    def group_rows(self, shape: MatrixShape) -> int:
        return 1

    def stored_shapes(self, shape: MatrixShape) -> Sequence[MatrixShape]:
        return [shape]

    @abstractmethod
    def forward(self, rows: Tensor) -> Sequence[Tensor]: ...

    @abstractmethod
    def backward(self, *stored: Tensor) -> Tensor: ...

    def place(self, rows: Tensor) -> Sequence[Tensor]:
        """Move elements as `forward` does, without scaling them. This is for a matrix's codes and importances."""
        return self.forward(rows)


@dataclass(frozen=True)
class Rearranged(Encoding):
    """A transform, then an encoding of each result. Each stored matrix is one part, with one row per row group."""

    transform: Transform
    inner: tuple[Encoding, ...]
    """The encoding of each stored matrix. Each must have a single part, with one row per matrix row."""
    float_dtype: str = field(default="F32", compare=False)
    """For unquantized values, the dtype that they had before the transform."""

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(each.label for each in self.inner))

    @property
    def value_dtype(self) -> str | None:
        return None if any(each.quantized for each in self.inner) else self.float_dtype

    @property
    def cpu_kernels(self) -> str:
        return self.inner[0].cpu_kernels

    @property
    def tolerance(self) -> tuple[float, str] | None:
        return self.inner[0].tolerance

    @property
    def strip_width(self) -> int:
        return self.inner[0].strip_width if len(self.inner) == 1 else 1

    def depends_on_device(self, weighted: bool) -> bool:
        return any(each.depends_on_device(weighted) for each in self.inner)

    def parts(self, shape: MatrixShape) -> dict[str, Part]:
        height = self.transform.group_rows(shape)
        parts = {}
        for index, (inner, stored) in enumerate(zip(self.inner, self.transform.stored_shapes(shape), strict=True)):
            [part] = inner.parts(stored).values()
            groups = shape[0] // height
            parts[str(index)] = Part(part.dtype, (groups, prod(part.shape) // groups), height)
        return parts

    def packing(self, key: str) -> Packing | None:
        inner = self.inner[int(key)]
        [inner_key] = inner.parts((0, 0))
        return inner.packing(inner_key)

    def decode(self, band: Band) -> Tensor:
        return self.transform.backward(*(stored.decode() for stored in self._stored_bands(band))).contiguous()

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        self.transcode(float_band(rows), out, statistics)

    def repack(self, source: Band, out: Band, statistics: Statistics) -> None:
        for rows, stored in zip(self.transform.forward(source.decode()), self._stored_bands(out), strict=True):
            stored.encoding.repack(float_band(rows), stored, statistics)

    def transcode(self, source: Band, out: Band, statistics: Statistics) -> Tensor:
        import torch

        values = source.decode()
        pieces = zip(self.transform.forward(values), self._stored_bands(out), strict=True)
        sums = [stored.encoding.transcode(float_band(rows), stored, statistics) for rows, stored in pieces]
        # A transform can hide an infinity: exp(-inf) is 0. So add a row that is NaN for such input, and else zero.
        return torch.cat([*sums, (values.sum() * 0).expand(1, 2)])

    def decodes_arrays(self, shape: MatrixShape) -> bool:
        pairs = zip(self.inner, self.transform.stored_shapes(shape), strict=True)
        return self.transform.takes_arrays and all(inner.decodes_arrays(stored) for inner, stored in pairs)

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        import numpy as np

        from quantkit.kernels.arrays import as_float32

        stored: list[Any] = [as_float32(each.decode()) for each in self._stored_bands(band)]
        return np.ascontiguousarray(self.transform.backward(*stored))

    def encoding_speed(self, shape: MatrixShape, weighted: bool) -> float:
        pairs = zip(self.inner, self.transform.stored_shapes(shape), strict=True)
        return self.transform.takes_arrays * min(inner.encoding_speed(stored, weighted) for inner, stored in pairs)

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: NDArray[Any] | None
    ) -> tuple[float, float]:
        from quantkit.kernels.arrays import as_float32

        values = source.decode()
        pieces = self.transform.forward(cast("Tensor", values if self.transform.only_moves else as_float32(values)))
        sums = [
            stored.encoding.encode_arrays(float_arrays(rows), stored, statistics, importance)
            for rows, stored in zip(pieces, self._stored_bands(out), strict=True)
        ]
        return sum(each[0] for each in sums), sum(each[1] for each in sums)

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice | None:
        """Map the inner grids back to the model's order. This works because matrices are only permuted or scaled."""
        if len(set(self.inner)) > 1:
            return None
        pieces = zip(self.transform.forward(rows), self._stored_bands(out), strict=True)
        found = [stored.encoding.lattice(values.contiguous(), stored, statistics) for values, stored in pieces]
        if not (lattices := [each for each in found if each]):
            return None

        def store(indices: Tensor) -> None:
            for lattice, piece in zip(lattices, self.transform.place(indices), strict=True):
                lattice.store(piece.contiguous())

        steps = self.transform.backward(*(each.steps for each in lattices))
        offsets = [each.offsets for each in lattices if each.offsets is not None]
        return Lattice(lattices[0].levels, steps, self.transform.backward(*offsets) if offsets else None, store)

    def strips(self, rows: Tensor, channels: Tensor, out: Band, statistics: Statistics) -> Strips:
        [stored], [values], [placed] = (
            self._stored_bands(out),
            self.transform.forward(rows),
            self.transform.place(channels),
        )
        return stored.encoding.strips(values.contiguous(), placed, stored, statistics)

    def stored_importance(self, importance: Tensor) -> Tensor | None:
        if len(self.inner) > 1 and not self.transform.keeps_columns:
            return None
        return self.inner[0].stored_importance(self.transform.place(importance)[0])

    def _stored_bands(self, band: _Band) -> list[_Band]:
        bands = []
        for index, (inner, shape) in enumerate(zip(self.inner, self.transform.stored_shapes(band.shape), strict=True)):
            [(key, part)] = inner.parts(shape).items()
            bands.append(type(band)(inner, shape, {key: band.parts[str(index)].reshape(part.shape)}))
        return bands
