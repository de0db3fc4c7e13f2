"""Unquantized weights, stored as plain numbers of one dtype."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.core.checkpoint import Weight, as_matrix_shape
from quantkit.core.encoding import Band, Part
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.fused import FusedEncoding
from quantkit.kernels.operand import Operand

if TYPE_CHECKING:
    import torch
    from torch import Tensor

VALUES = "values"
_LABELS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}


@dataclass(frozen=True)
class Dense(FusedEncoding):
    """Plain values of `dtype`. Encoding rounds to nearest, ties to even."""

    dtype: str

    @property
    def label(self) -> str:
        return _LABELS.get(self.dtype, self.dtype.lower())

    @property
    def quantized(self) -> bool:
        return False

    @property
    def value_dtype(self) -> str:
        return self.dtype

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {VALUES: Part(self.dtype, shape)}

    def transposed(self) -> Dense:
        return self

    def operand(self, band: Band) -> Operand:
        return Operand(band.parts[VALUES])


def is_plain(weight: Weight | Band) -> bool:
    """Whether the values are stored as they are. An unquantized weight that is `Rearranged` does not count."""
    return isinstance(weight.encoding, Dense)


def as_values(band: Band, dtype: torch.dtype) -> Tensor:
    """Return the band's values in `dtype`, without a copy if they are already stored that way."""
    return (band.parts[VALUES] if is_plain(band) else band.decode()).to(dtype)


def as_matrix(weight: Weight) -> Weight:
    """View an unquantized weight of any rank as the matrix that its encoding works on."""
    shape = as_matrix_shape(weight.shape)
    if is_plain(weight):
        return dense_weight(weight.name, weight.parts[VALUES].reshaped(shape))
    return weight._replace(shape=shape)


def dense_weight(name: str, tensor: StoredTensor) -> Weight:
    return Weight(name, tensor.shape, Dense(tensor.dtype), {VALUES: tensor})
