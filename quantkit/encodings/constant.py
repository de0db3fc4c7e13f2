"""Tensors of one value, which the source lacks or holds in its metadata."""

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
class Constant(Encoding):
    """Decodes to `value`, in the shape and dtype of a stored tensor whose values it ignores."""

    dtype: str
    value: float

    @property
    def label(self) -> str:
        return "constant"

    @property
    def value_dtype(self) -> str:
        return self.dtype

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {_LIKE: Part(self.dtype, shape)}

    def decode(self, band: Band) -> Tensor:
        like = band.parts[_LIKE].float()
        return like.new_full(like.shape, self.value)


def full_like(name: str, like: StoredTensor, value: float) -> Weight:
    return Weight(name, like.shape, Constant(like.dtype, value), {_LIKE: like.reshaped(as_matrix_shape(like.shape))})
