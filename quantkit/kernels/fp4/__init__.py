"""Encode ggml's MXFP4 and NVFP4, in numba on a CPU and in Triton on a GPU.

A group of weights has a scale in one byte and an E2M1 code for each weight. Each candidate scale is the group's absmax
times a factor, rounded down to a power of two in MXFP4 and to the nearest E4M3 in NVFP4. The candidate with the least
weighted squared error wins, and the first wins a tie. A group that holds NaN or infinity makes the sums NaN.
"""

from typing import NamedTuple


class Fp4Type(NamedTuple):
    """A block has its groups' scales and then their codes. The first half of a group is in the low nibbles."""

    group_size: int
    groups: int  # in a block
    is_e4m3: bool


FP4_TYPES = {"MXFP4": Fp4Type(32, 1, False), "NVFP4": Fp4Type(16, 4, True)}

FACTORS = {
    # ggml's rule, which clips an absmax between 6 and 8 steps, and the next power of two, which does not.
    "MXFP4": (1 / 4, 1 / 2),
    # E2M1 has nothing between 4 and 6, so an absmax near 4 steps often does better than one near 6.
    "NVFP4": (1 / 6, 1 / 6.5, 1 / 5.5, 1 / 4, 1 / 4.3),
}
EXACT_FACTORS = tuple(1 / level for level in (6, 4, 3, 2, 1.5, 1, 0.5))
"""One of these finds the scale of a group that was NVFP4 already, whatever its largest code."""
