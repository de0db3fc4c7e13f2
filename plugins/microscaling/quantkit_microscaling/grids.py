"""The numeric definitions of MXFP8, MXFP4 and NVFP4, which the reference and the Triton kernels share."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Minifloat(NamedTuple):
    """A small float type: a sign, an exponent and a mantissa, with subnormals and no infinity."""

    bits: int
    mantissa_bits: int
    min_exponent: int
    """The exponent of the smallest normal number."""
    max_exponent: int
    largest: float


E2M1 = Minifloat(4, 1, 0, 2, 6.0)
E4M3 = Minifloat(8, 3, -6, 8, 448.0)


class Grid(NamedTuple):
    name: str
    element: Minifloat
    group: int
    two_level: bool
    """Whether group scales are E4M3, with a float32 global scale for the tensor. Otherwise they are E8M0."""
    offsets: tuple[int, ...]
    """The search's candidates, as offsets to the byte of a group's default (absmax) scale. The first wins a tie."""

    @property
    def largest_scale_byte(self) -> int:
        """The largest finite scale, as a byte. The next byte means NaN."""
        return 126 if self.two_level else 254


MXFP8 = Grid("mxfp8", E4M3, 32, False, (0,))
# Half the default scale would lower the error of some groups, but it clips their largest weight, which costs more KL.
MXFP4 = Grid("mxfp4", E2M1, 32, False, (0,))
# E2M1 has nothing between 4 and 6. The last two offsets put the group's absmax near 4 instead of 6.
NVFP4 = Grid("nvfp4", E2M1, 16, True, (0, -1, 1, 4, 5))

EXPONENT_CARRY = 0x1FFFFF
"""Adding this to the bits of a group's absmax raises the exponent if the significand is above 1.75."""
_MIN_AMAX = 1e-12


def global_scale(amax: float) -> float:
    """Return NVFP4's global scale, a divisor that maps the tensor's absmax to the largest code and group scale."""
    return E4M3.largest * E2M1.largest / max(amax, _MIN_AMAX)


class Groups(NamedTuple):
    """A contiguous matrix in a microscaling format."""

    grid: Grid
    codes: Tensor
    """Uint8 [rows, bytes]. With 4-bit codes, the even column is in the low nibble."""
    scales: Tensor
    """Uint8 [rows, groups]."""
    tensor_scale: Tensor | None = None
    """The global scale, one float32, if the grid has two levels."""
    divides: bool = True
    """Whether a group's scale is divided by `tensor_scale`, or multiplied."""
