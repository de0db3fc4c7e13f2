"""The kernels' operand types, and the constants that the reference and Triton implementations share."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Block(NamedTuple):
    """The number of rows and columns that share one scale. None means all rows, or all columns."""

    rows: int | None
    columns: int | None

    def grid(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Return the shape of the scales for a matrix of this shape."""
        rows, columns = shape
        return -(-rows // self.rows) if self.rows else 1, -(-columns // self.columns) if self.columns else 1


TENSOR = Block(None, None)
CHANNEL = Block(1, None)

LANES = 16
"""The float32 values in a vector of the CPU kernels."""

FP8_MAX = 448.0
INT8_MAX = 127.0
MIN_INPUT_AMAX = 1e-10


def min_amax(block: Block, is_fp8: bool) -> float:
    """Return the lower bound on a block's absmax, which keeps scales and their reciprocals finite.

    Engines requantize FP8 blocks at load with a bound of 1e-4, so smaller scales would lose bits there.
    """
    return 1e-4 if block.columns and is_fp8 else 1e-12


class Operand(NamedTuple):
    """A contiguous matrix: plain floats, or FP8 or INT8 codes with their grid of scales.

    The scales of weights are row-major. The scales of activations are float32 and column-major.
    """

    values: Tensor
    scales: Tensor | None = None
    block: Block = TENSOR
    power_of_two: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def max_code(self) -> float:
        return FP8_MAX if self.values.is_floating_point() else INT8_MAX

    @property
    def min_amax(self) -> float:
        return min_amax(self.block, self.values.is_floating_point())

    def keeps_scales_of(self, source: Operand) -> bool:
        """Whether a source block that already has a power-of-two scale keeps it, and so keeps its codes."""
        return self.power_of_two and (source.block, source.values.dtype) == (self.block, self.values.dtype)


class MatmulResult(NamedTuple):
    """The output of a matmul, and the name of the kernel that computed it, for reports."""

    values: Tensor
    kernel: str
