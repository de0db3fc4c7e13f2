"""The three formats as numbers. The torch and the Triton kernels are both written against these."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Minifloat(NamedTuple):
    """A sign, an exponent and a mantissa, with subnormals and no infinity."""

    bits: int
    mantissa_bits: int
    min_exponent: int
    """Of a normal number."""
    max_exponent: int
    largest: float


E2M1 = Minifloat(4, 1, 0, 2, 6.0)
E4M3 = Minifloat(8, 3, -6, 8, 448.0)


class Grid(NamedTuple):
    name: str
    element: Minifloat
    group: int
    two_level: bool
    """Whether a group's scale is E4M3 under a float32 one for the tensor. Otherwise it is a power of two, as E8M0."""
    offsets: tuple[int, ...]
    """What the search adds to the byte of a group's usual scale. The first that gives the least error wins."""

    @property
    def largest_scale_byte(self) -> int:
        """The next is NaN."""
        return 126 if self.two_level else 254


MXFP8 = Grid("mxfp8", E4M3, 32, False, (0,))
# Half the usual scale would lower the error of some groups, but it clips their largest weight, which costs more KL.
MXFP4 = Grid("mxfp4", E2M1, 32, False, (0,))
# E2M1 has nothing between 4 and 6. The last two offsets put the group's largest magnitude near 4 instead of 6.
NVFP4 = Grid("nvfp4", E2M1, 16, True, (0, -1, 1, 4, 5))

CARRY = 0x1FFFFF
"""Added to the bits of a group's largest magnitude, it raises the exponent if the significand is above 1.75."""
_LEAST_AMAX = 1e-12


def global_scale(amax: float) -> float:
    """NVFP4's divisor for a tensor, which gives its largest magnitude the largest code and the largest scale."""
    return E4M3.largest * E2M1.largest / max(amax, _LEAST_AMAX)


class Groups(NamedTuple):
    """A contiguous matrix in a microscaling format."""

    grid: Grid
    codes: Tensor
    """Uint8 [rows, bytes]. Of two codes in a byte, the even column has the low half."""
    scales: Tensor
    """Uint8 [rows, groups]."""
    tensor_scale: Tensor | None = None
    """One float32, if the grid has two levels."""
    divides: bool = True
    """Whether a group's scale is divided by `tensor_scale`, or multiplied."""
