"""What choosing scales hands to rounding and packing."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from quantkit.kernels.ggml.grids import BLOCK_TYPES, Grid

if TYPE_CHECKING:
    from torch import Tensor


class Scales(NamedTuple):
    """Everything in the blocks of a matrix but their codes. `grids` says what the numbers mean."""

    type: str
    factors: Tensor
    """d and dmin, float32 [rows × blocks in a row, 2]. Packing rounds them to float16."""
    multipliers: Tensor
    """s and m, int8 [rows × blocks in a row, 2, groups]."""
    plain: bool = False
    """Whether they come from ggml's rule without a search, whose way of rounding then applies too."""

    @property
    def grid(self) -> Grid:
        return BLOCK_TYPES[self.type].grid

    def steps_and_offsets(self, rows: int) -> tuple[Tensor, Tensor]:
        """Float32 [rows, groups in a row], twice: a weight decodes to exactly step × level − offset."""
        products = self.factors.half().float()[:, :, None] * self.multipliers
        return products[:, 0].reshape(rows, -1), products[:, 1].reshape(rows, -1)
