"""The settings of the affine search, which the CPU's and the GPU's kernels share.

Each group tries the grids of `STRETCHES` around the middle of its range. For each it refits the scale to the codes by
weighted least squares, and it keeps the best. Every grid has a level at zero, so the bias is a multiple of the scale.
A free bias gives less squared error but a higher KL.
"""

from dataclasses import dataclass

STRETCHES = (-0.9, -0.6, -0.3, 0.0, 0.3, 0.6, 0.9, 1.5)
"""Each candidate divides the group's range into this many more steps than the codes span. Above zero, it clips."""
EMPHASIS = 0.3
"""An error weighs importance × (1 + EMPHASIS × x² / mean x²), since clipping a large weight costs more."""


@dataclass(frozen=True)
class Grid:
    bits: int
    group: int
    dtype: str
    """The dtype of the scales and biases."""
