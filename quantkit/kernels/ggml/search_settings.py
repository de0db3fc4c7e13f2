"""What the search for scales minimizes, and how widely it looks on each device.

The search lowers Σ w·(x − x̂)² over a block, where w = importance × (1 + emphasis·x²/mean x²), in four stages:

1. Each group tries grids that span its values in different ways. For each it rounds the weights, then refits
   step and offset to those codes by least squares. The best is rounded and refitted again, to polish it.
2. d, then dmin, is the candidate whose integer multiples cost the groups least if their codes stay as they are.
3. Each group tries the integers around its ideal multipliers, rounding the weights anew for each.
4. d and dmin are refitted to the codes of the whole block. Stages 3 and 4 may repeat.

Blocks that are a single group need only the first. Every loop has a fixed length, whatever the values.
"""

from functools import cache
from typing import NamedTuple

from quantkit.kernels.ggml.grids import BLOCK_TYPES, LEVELS

IMPORTANCE_FLOOR = 1e-7
"""Of the block's largest, so that columns which calibration never reached are still rounded with some care."""
SMALLEST_DIVISOR = 1e-30
SMALLEST_HALF = 2.0**-24
ROUNDER = 1.5 * 2**23
"""Adding it rounds a float32 to an integer."""
SINGULAR = 1e-6
"""A determinant below this share of its first term is rounding noise."""
FACTOR_SPREAD = 0.2
"""Stage 2 moves the largest multiplier over this share of its range."""


class Effort(NamedTuple):
    tries: int
    polishes: int
    factor_tries: int = 0
    scale_window: int = 0
    offset_window: int = 1
    """How many neighbouring values of s, and of m for each, stage 3 tries."""
    rounds: int = 0
    """More than one needs odd windows: an even one may miss the multiplier on which it is centred."""


class Aim(NamedTuple):
    inside: float
    outside: float
    """How far inside and outside the outermost level a group's extreme value may be placed, in levels."""
    emphasis: float
    """Without importance. Too little lets a coarse grid clip large weights: Q2_K's KL on SmolLM2-1.7B then passes
    ggml's although its squared error is a quarter lower."""


_AIMS = {
    "Q8_0": Aim(12, 0.4, 0.0),
    "Q4_0": Aim(1.5, 1.2, 0.1),
    "Q4_1": Aim(0.8, 0.8, 0.1),
    "Q5_0": Aim(3, 1, 0.1),
    "Q5_1": Aim(1.2, 0.8, 0.1),
    "Q2_K": Aim(0.35, 0.8, 0.25),
    "Q3_K": Aim(0.8, 1, 0.1),
    "Q4_K": Aim(0.8, 0.8, 0.0),
    "Q5_K": Aim(1.2, 0.8, 0.1),
    "Q6_K": Aim(6.5, 0.8, 0.1),
    "IQ4_NL": Aim(30, 20, 0.1),
    "IQ4_XS": Aim(30, 20, 0.1),
}

_WEIGHTED_REACH = 1.5  # where a few columns dominate, the grid that suits them may lie further out
_WEIGHTED_EMPHASIS = 0.05  # importance already says which weights matter

# On a CPU, then on a GPU.
_EFFORTS = {
    "Q8_0": (Effort(16, 1), Effort(32, 1)),
    "Q4_0": (Effort(24, 1), Effort(48, 2)),
    "Q4_1": (Effort(32, 2), Effort(64, 2)),
    "Q5_0": (Effort(24, 1), Effort(48, 2)),
    "Q5_1": (Effort(32, 2), Effort(64, 2)),
    "Q2_K": (Effort(16, 2, 16, 3, 3, 1), Effort(24, 2, 16, 3, 3, 2)),
    "Q3_K": (Effort(16, 1, 16, 2, 1, 1), Effort(32, 2, 32, 3, 1, 2)),
    "Q4_K": (Effort(20, 2, 16, 2, 2, 1), Effort(32, 2, 32, 3, 3, 1)),
    "Q5_K": (Effort(20, 2, 16, 2, 2, 1), Effort(32, 2, 32, 3, 3, 1)),
    "Q6_K": (Effort(24, 0, 8, 2, 1, 1), Effort(40, 1, 16, 3, 1, 1)),
    "IQ4_NL": (Effort(16, 1), Effort(32, 2)),
    "IQ4_XS": (Effort(16, 1, 16, 2, 1, 1), Effort(32, 2, 32, 3, 1, 1)),
}

# Multiples of these two numbers, modulo 1, cover the unit square evenly however many are taken.
_PLASTIC = 1.324717957244746
_STRIDES = (1 / _PLASTIC, 1 / _PLASTIC**2)


class Search(NamedTuple):
    effort: Effort
    emphasis: float
    tries: tuple[tuple[float, float], ...]
    """Stage 1's grids, as (a, b). The step is a × the extent, and the lowest value lies at level b.

    The extent of an affine group is its range. That of any other is its signed value of largest magnitude.
    """


@cache
def search_for(name: str, weighted: bool, on_gpu: bool) -> Search:
    grid, aim, effort = BLOCK_TYPES[name].grid, _AIMS[name], _EFFORTS[name][on_gpu]
    reach = _WEIGHTED_REACH if weighted else 1.0
    inside, width = reach * aim.inside, reach * (aim.inside + aim.outside)
    tries = []
    if grid.affine:
        for k in range(effort.tries):
            below, above = ((inside + k * stride * width) % width - inside for stride in _STRIDES)
            tries.append((1 / (grid.high + below + above), -below))
    else:
        # The levels are lopsided, so it matters which end the extreme value is sent to.
        ends = (LEVELS[0], LEVELS[-1]) if grid.nonlinear else (grid.low, grid.high)
        for k in range(effort.tries):
            end, beyond = ends[k % 2], (inside + k // 2 * 2 / effort.tries * width) % width - inside
            tries.append((1 / (end + beyond if end > 0 else end - beyond), 0.0))
    return Search(effort, _WEIGHTED_EMPHASIS if weighted else aim.emphasis, tuple(tries))
