"""Tensors that an output needs and the source lacks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.core.checkpoint import Weight, as_matrix_shape
from quantkit.core.encoding import Band, Encoding, Part
from quantkit.core.stored_tensor import StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

_LIKE = "like"


@dataclass(frozen=True)
class Ones(Encoding):
    """Decodes to ones, in the shape and dtype of a stored tensor whose values it ignores."""

    dtype: str

    @property
    def label(self) -> str:
        return "ones"

    @property
    def quantized(self) -> bool:
        return False

    @property
    def value_dtype(self) -> str:
        return self.dtype

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {_LIKE: Part(self.dtype, shape)}

    def decode(self, band: Band) -> Tensor:
        like = band.parts[_LIKE].float()
        return like.new_ones(like.shape)


def ones_like(name: str, like: StoredTensor) -> Weight:
    return Weight(name, like.shape, Ones(like.dtype), {_LIKE: like.reshaped(as_matrix_shape(like.shape))})
