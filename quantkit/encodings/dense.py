"""Plain numbers of one dtype."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit import kernels
from quantkit.checkpoint import Weight
from quantkit.encoding import Band, Part
from quantkit.encodings.fused import FusedEncoding
from quantkit.stored import StoredTensor

if TYPE_CHECKING:
    from quantkit.kernels import Operand

VALUES = "values"
_LABELS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}


@dataclass(frozen=True)
class Dense(FusedEncoding):
    """Encoding rounds to nearest, ties to even."""

    dtype: str

    @property
    def label(self) -> str:
        return _LABELS.get(self.dtype, self.dtype.lower())

    @property
    def quantized(self) -> bool:
        return False

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {VALUES: Part(self.dtype, shape)}

    def transposed(self) -> Dense:
        return self

    def operand(self, band: Band) -> Operand:
        return kernels.Operand(band.parts[VALUES])


def dense_weight(name: str, tensor: StoredTensor) -> Weight:
    return Weight(name, tensor.shape, Dense(tensor.dtype), {VALUES: tensor})
