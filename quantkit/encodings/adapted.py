"""Matrices with an adapter's changes, which are merged in float32 as each band is decoded. They are never written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

from quantkit.core.encoding import ArrayBand, Band, Encoding, Part
from quantkit.encodings.dense import VALUES, is_dense

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

ADAPTER = "adapter."
"""The start of the keys of the adapter's parts. The base's parts keep their keys."""
LEFT, RIGHT, MAGNITUDES, NEW_ROWS = (ADAPTER + key for key in ("left", "right", "magnitudes", "rows"))
_Band = TypeVar("_Band", Band, ArrayBand)
_Values = TypeVar("_Values", "Tensor", "NDArray[Any]")


@dataclass(frozen=True)
class Adapted(Encoding):
    base: Encoding
    dtype: str
    """The dtype of the adapter's tensors."""

    @property
    def label(self) -> str:
        return f"adapted {self.base.label}"

    @property
    def value_dtype(self) -> str | None:
        return self.base.value_dtype

    def row_alignment(self, shape: tuple[int, int]) -> int:
        return self.base.row_alignment(shape)

    def scale_keys(self, shape: tuple[int, int]) -> list[str]:
        return self.base.scale_keys(shape)

    def for_rows(self, rows: Sequence[int]) -> Self:
        return replace(self, base=self.base.for_rows(rows))

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        return self.base.decodes_arrays(shape)

    def _base_band(self, band: _Band) -> _Band:
        parts: dict[str, Any] = {key: band.parts[key] for key in self.base.parts(band.shape)}
        return type(band)(self.base, band.shape, parts)


@dataclass(frozen=True)
class LowRank(Adapted):
    """LoRA: base + scaling × left @ right. DoRA then gives each output channel a trained norm."""

    rank: int
    scaling: float
    magnitude_dtype: str | None = None
    """The dtype of DoRA's magnitudes, if the output channels are the rows. The magnitudes are then a part."""
    column_factors: bytes = b""
    """DoRA's float32 factor for each column, if those are the output channels, since no band holds one whole."""

    decoding_depends_on_device = True

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        parts = {LEFT: Part(self.dtype, (shape[0], self.rank)), RIGHT: Part(self.dtype, (self.rank, shape[1]), None)}
        if self.magnitude_dtype:
            parts[MAGNITUDES] = Part(self.magnitude_dtype, (shape[0], 1))
        return {**self.base.parts(shape), **parts}

    def decode(self, band: Band) -> Tensor:
        import torch

        base = self._base_band(band)
        if band.parts[LEFT].is_cuda:
            from quantkit.kernels.low_rank import triton_kernel

            left, right = band.parts[LEFT].float(), band.parts[RIGHT].float()
            weights = base.parts[VALUES] if is_dense(base) else base.decode().contiguous()
            values = triton_kernel.add_low_rank(weights, left, right, self.scaling)
            if self.magnitude_dtype:  # in float64, whose sums do not depend on the band's height once they are rounded
                norms = torch.linalg.vector_norm(values, dim=1, keepdim=True, dtype=torch.float64).float()
                values *= band.parts[MAGNITUDES].float() / norms
            if self.column_factors:
                values *= torch.frombuffer(bytearray(self.column_factors), dtype=torch.float32).to(values.device)
            return values
        arrays = {key: band.parts[key].float().numpy() for key in band.parts if key.startswith(ADAPTER)}
        return torch.from_numpy(self._merge(base.decode().contiguous().numpy(), arrays))

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        from quantkit.kernels.arrays import as_float32

        arrays = {key: as_float32(part) for key, part in band.parts.items() if key.startswith(ADAPTER)}
        return self._merge(self._base_band(band).decode(), arrays)

    def _merge(self, weights: NDArray[Any], arrays: dict[str, NDArray[Any]]) -> NDArray[Any]:
        import numpy as np

        from quantkit.kernels.low_rank import cpu_kernel

        values: NDArray[Any] = cpu_kernel.add_low_rank(weights, arrays[LEFT], arrays[RIGHT], self.scaling)
        if self.magnitude_dtype:
            with np.errstate(all="ignore"):  # a row of zeros gives NaN, as it does in PEFT, and is refused later
                values *= arrays[MAGNITUDES] / np.linalg.norm(values, axis=1, keepdims=True)
        if self.column_factors:
            values *= np.frombuffer(self.column_factors, np.float32)
        return values


@dataclass(frozen=True)
class ReplacedRows(Adapted):
    """PEFT's trainable tokens: some rows of an embedding or a head are the adapter's."""

    count: int
    places: tuple[tuple[int, int], ...]
    """Pairs of a row of the matrix and the index of the adapter's row that replaces it."""

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {**self.base.parts(shape), NEW_ROWS: Part(self.dtype, (self.count, shape[1]), None)}

    def for_rows(self, rows: Sequence[int]) -> Self:
        indices = dict(self.places)
        places = tuple((at, indices[row]) for at, row in enumerate(rows) if row in indices)
        return replace(super().for_rows(rows), places=places)

    def decode(self, band: Band) -> Tensor:
        return self._replace_rows(self._base_band(band).decode().clone(), band.parts[NEW_ROWS].float())

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        from quantkit.kernels.arrays import as_float32

        return self._replace_rows(as_float32(self._base_band(band).decode()).copy(), as_float32(band.parts[NEW_ROWS]))

    def _replace_rows(self, values: _Values, new_rows: _Values) -> _Values:
        values[[row for row, _ in self.places]] = new_rows[[index for _, index in self.places]]
        return values
