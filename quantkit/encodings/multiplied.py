"""A matrix in any encoding, times one float32 that is stored beside it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.core.encoding import Band, Encoding, Packing, Part

if TYPE_CHECKING:
    from torch import Tensor

TENSOR_SCALE = "tensor_scale"


@dataclass(frozen=True)
class Multiplied(Encoding):
    inner: Encoding

    @property
    def label(self) -> str:
        return f"{self.inner.label} scaled"

    @property
    def cpu_kernels(self) -> str:
        return self.inner.cpu_kernels

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return self.inner.parts(shape) | {TENSOR_SCALE: Part("F32", (1,), None)}

    def packing(self, key: str) -> Packing | None:
        return None if key == TENSOR_SCALE else self.inner.packing(key)

    def scale_keys(self, shape: tuple[int, int]) -> list[str]:
        return self.inner.scale_keys(shape)

    def decode(self, band: Band) -> Tensor:
        parts = {key: part for key, part in band.parts.items() if key != TENSOR_SCALE}
        return Band(self.inner, band.shape, parts).decode() * band.parts[TENSOR_SCALE]
