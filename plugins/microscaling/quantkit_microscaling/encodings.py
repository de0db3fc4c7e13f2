"""The microscaling formats as encodings of weights, and as the fake quantization of activations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from quantkit.api import ArrayBand, Band, Encoding, InputRounding, Lattice, Packing, Part, Statistics
from quantkit_microscaling.grids import Grid, Groups, global_scale

if TYPE_CHECKING:
    from torch import Tensor

SCALES = "weight_scale"


class Kernels(Protocol):
    def encode(self, values: Tensor, out: Groups, importance: Tensor | None) -> None: ...
    def decode(self, source: Groups) -> Tensor: ...


def kernels_for(tensor: Tensor) -> Kernels:
    if tensor.is_cuda:
        from quantkit_microscaling import triton_kernels

        return triton_kernels
    from quantkit_microscaling import reference

    return reference


@dataclass(frozen=True)
class Microscaled(Encoding):
    """Microscaled weights. Each part's key is its tensor's name in compressed-tensors, or in ModelOpt's export."""

    grid: Grid
    modelopt: bool = False
    """ModelOpt's global scale multiplies on decode, whereas that of compressed-tensors divides."""

    @property
    def label(self) -> str:
        return self.grid.name

    @property
    def codes_key(self) -> str:
        return "weight" if self.modelopt or self.grid.element.bits == 8 else "weight_packed"

    @property
    def tensor_scale_key(self) -> str:
        return "weight_scale_2" if self.modelopt else "weight_global_scale"

    @property
    def multiples(self) -> tuple[int, int]:
        return 1, self.grid.group

    @property
    def needs_amax(self) -> bool:
        return self.grid.two_level

    def depends_on_device(self, weighted: bool) -> bool:
        return len(self.grid.offsets) > 1  # sums in another order can break a tie the other way

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        (rows, columns), grid = shape, self.grid
        parts = {
            self.codes_key: Part("F8_E4M3", shape) if grid.element.bits == 8 else Part("U8", (rows, columns // 2)),
            SCALES: Part("F8_E4M3" if grid.two_level else "U8", (rows, columns // grid.group)),
        }
        return parts | {self.tensor_scale_key: Part("F32", (1,), None)} if grid.two_level else parts

    def packing(self, key: str) -> Packing | None:
        return Packing(1, ({0: 0xFF},)) if key == SCALES and not self.grid.two_level else None

    def decode(self, band: Band) -> Tensor:
        groups = self._groups(band)
        return kernels_for(groups.codes).decode(groups)

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        if self.modelopt:
            return super().encode(rows, out, statistics)
        if self.grid.two_level:
            assert statistics.amax is not None
            out.parts[self.tensor_scale_key].fill_(global_scale(statistics.amax))
        return kernels_for(rows).encode(rows, self._groups(out), statistics.importance)

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        return True

    def decode_arrays(self, band: ArrayBand) -> Any:
        from quantkit_microscaling import cpu_kernels

        return cpu_kernels.decode(self.grid, *self._arrays(band), divides=not self.modelopt)

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        return 0 if self.modelopt else 2e8 if len(self.grid.offsets) > 1 else 6e8

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: Any
    ) -> tuple[float, float]:
        from quantkit_microscaling import cpu_kernels

        if self.grid.two_level:
            assert statistics.amax is not None
            out.parts[self.tensor_scale_key].fill(global_scale(statistics.amax))
        return cpu_kernels.encode(source.decode(), self.grid, *self._arrays(out), importance)

    def _arrays(self, band: ArrayBand) -> tuple[Any, Any, Any]:
        return band.parts[self.codes_key], band.parts[SCALES], band.parts.get(self.tensor_scale_key)

    def tensor_scale(self, band: Band) -> Tensor | None:
        scale = band.parts.get(self.tensor_scale_key)
        return scale if scale is None or self.modelopt else scale.reciprocal()

    def holds(self, source: Encoding) -> bool:
        return source == Microscaled(self.grid, modelopt=True) and not self.modelopt

    def repack(self, source: Band, out: Band, statistics: Statistics) -> None:
        old, new = Microscaled(self.grid, modelopt=True)._groups(source), self._groups(out)
        assert old.tensor_scale is not None and new.tensor_scale is not None
        new.codes.copy_(old.codes)
        # A tensor of zeros can have a scale of zero, which has no reciprocal.
        new.scales.copy_(old.scales * (old.tensor_scale != 0))
        new.tensor_scale.copy_(old.tensor_scale.where(old.tensor_scale != 0, 1).reciprocal())

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice:
        from quantkit_microscaling import reference

        self.encode(rows, out, statistics)
        groups = self._groups(out)
        values = reference.values_by_code(self.grid.element).to(rows.device)
        codes = (values.isfinite() & ((values != 0) | ~values.signbit())).nonzero()[:, 0]
        codes = codes[values[codes].argsort()]
        steps = reference.steps_of(groups.scales, groups).repeat_interleave(self.grid.group, 1)
        return Lattice(
            values[codes], steps, None, lambda index: reference.pack(codes.byte()[index.int()], groups.codes)
        )

    def _groups(self, band: Band) -> Groups:
        import torch

        codes, scales = (band.parts[key].view(torch.uint8) for key in (self.codes_key, SCALES))
        return Groups(self.grid, codes, scales, band.parts.get(self.tensor_scale_key), not self.modelopt)


@dataclass(frozen=True)
class MicroscaledInputs(InputRounding):
    """Round activations as engines do: each group's scale comes from its absmax, with no search."""

    grid: Grid
    modelopt: bool = False
    """ModelOpt's static input scale is the reciprocal of the one that compressed-tensors stores."""

    @property
    def label(self) -> str:
        return self.grid.name

    def round(self, values: Tensor, scale: Tensor | None) -> Tensor:
        import torch

        (tokens, columns), grid = values.shape, self.grid._replace(offsets=(0,))
        codes = values.new_empty(tokens, columns * grid.element.bits // 8, dtype=torch.uint8)
        scale = scale.reciprocal() if scale is not None and self.modelopt else scale
        groups = Groups(grid, codes, codes.new_empty(tokens, columns // grid.group), scale)
        kernels_for(values).encode(values, groups, None)
        return kernels_for(values).decode(groups)


@dataclass(frozen=True)
class Reciprocal(Encoding):
    """A float32 that is stored as its reciprocal."""

    @property
    def label(self) -> str:
        return "reciprocal"

    @property
    def value_dtype(self) -> str:
        return "F32"

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {"stored": Part("F32", shape)}

    def decode(self, band: Band) -> Tensor:
        return band.parts["stored"].reciprocal()
