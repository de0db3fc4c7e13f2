"""A matrix in any encoding, times one float32 that is stored beside it. Only NVFP4 is written in this way."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from quantkit.core.encoding import ArrayBand, Band, Encoding, Lattice, Packing, Part, Statistics
from quantkit.encodings.dense import float_arrays, float_band
from quantkit.encodings.rearranged import Rearranged

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

TENSOR_SCALE = "tensor_scale"
_LARGEST_NVFP4 = 6.0 * 448.0
_SMALLEST_AMAX = 1e-12
_Band = TypeVar("_Band", Band, ArrayBand)


@dataclass(frozen=True)
class Multiplied(Encoding):
    inner: Encoding

    @property
    def label(self) -> str:
        return f"{self.inner.label} scaled"

    @property
    def cpu_kernels(self) -> str:
        return self.inner.cpu_kernels

    @property
    def needs_amax(self) -> bool:
        return True

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return self.inner.parts(shape) | {TENSOR_SCALE: Part("F32", (1,), None)}

    def packing(self, key: str) -> Packing | None:
        return None if key == TENSOR_SCALE else self.inner.packing(key)

    def scale_keys(self, shape: tuple[int, int]) -> list[str]:
        return self.inner.scale_keys(shape)

    def decode(self, band: Band) -> Tensor:
        return self._inner_band(band).decode() * band.parts[TENSOR_SCALE]

    def tensor_scale(self, band: Band) -> Tensor:
        return band.parts[TENSOR_SCALE] / self._largest_factor

    def holds(self, source: Encoding) -> bool:
        return source.label.startswith("nvfp4") and len(self._factors) == 1

    def repack(self, source: Band, out: Band, statistics: Statistics) -> None:
        given = source.encoding.tensor_scale(source)
        scale = out.parts[TENSOR_SCALE].fill_((1.0 if given is None else float(given) or 1.0) * self._largest_factor)
        self.inner.repack(float_band(source.decode() / scale), self._inner_band(out), statistics)

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        self.transcode(float_band(rows), out, statistics)

    def transcode(self, source: Band, out: Band, statistics: Statistics) -> Tensor:
        if self.holds(source.encoding):
            return super().transcode(source, out, statistics)
        scale = self._store_scale(out, statistics)
        return self.inner.transcode(float_band(source.decode() / scale), self._inner_band(out), statistics) * scale**2

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        return self.inner.encoding_speed(shape, weighted)

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: NDArray[Any] | None
    ) -> tuple[float, float]:
        from quantkit.kernels.arrays import as_float32

        scale = self._store_scale(out, statistics)
        values = float_arrays(as_float32(source.decode()) / scale)
        error, squares = self.inner.encode_arrays(values, self._inner_band(out), statistics, importance)
        return error * scale**2, squares * scale**2

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice | None:
        scale = self._store_scale(out, statistics)
        lattice = self.inner.lattice(rows / scale, self._inner_band(out), statistics)
        return lattice and lattice._replace(steps=lattice.steps * scale)

    def stored_importance(self, importance: Tensor) -> Tensor | None:
        return self.inner.stored_importance(importance)

    def _inner_band(self, band: _Band) -> _Band:
        parts: dict[str, Any] = {key: part for key, part in band.parts.items() if key != TENSOR_SCALE}
        return type(band)(self.inner, band.shape, parts)

    @property
    def _factors(self) -> set[float]:
        """The multipliers that a model folds into the stored values, as Falcon-H1 does."""
        return set(map(abs, self.inner.transform.factors)) if isinstance(self.inner, Rearranged) else {1.0}

    @property
    def _largest_factor(self) -> float:
        return max(self._factors)

    def _store_scale(self, out: Band | ArrayBand, statistics: Statistics) -> float:
        """Write and return the scale that maps the matrix's absmax to the largest code and group scale."""
        assert statistics.amax is not None
        amax = max(statistics.amax * self._largest_factor, _SMALLEST_AMAX)
        out.parts[TENSOR_SCALE][0] = scale = amax / _LARGEST_NVFP4
        return scale
