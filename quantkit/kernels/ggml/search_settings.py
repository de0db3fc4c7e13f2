"""The objective of the scale search, and how many candidates it tries on each device.

The search minimizes Σ w·(x − x̂)² over a block, where w = importance × (1 + emphasis·x²/mean x²), in four stages:

1. Each sub-block tries candidate grids that span its values. For each grid it rounds the weights, then refits the
   step and offset to those codes by least squares. The best candidate is refined by rounding and refitting again.
2. d, then dmin, is the candidate whose integer multiples add the least error if the codes stay as they are.
3. Each sub-block tries the integers around its ideal scale and min, rounding the weights again for each.
4. d and dmin are refitted to the codes of the whole super-block. Stages 3 and 4 may repeat.

Types with blocks of 32 need only stage 1. Every loop has a fixed length, whatever the values.
"""

from functools import cache
from typing import NamedTuple

from quantkit.kernels.ggml.grids import BLOCK_TYPES, LEVELS

IMPORTANCE_FLOOR = 1e-7
"""As a fraction of the block's largest importance, so that columns that calibration never activated still count."""
SMALLEST_DIVISOR = 1e-30
SMALLEST_HALF = 2.0**-24
ROUNDER = 1.5 * 2**23
"""Adding this constant rounds a float32 to an integer."""
SINGULAR = 1e-6
"""A determinant below this fraction of its first term is rounding noise."""
DM_SPREAD = 0.2
"""Stage 2's candidates for d or dmin span this fraction of the value that just covers the largest sub-block."""


class Effort(NamedTuple):
    """The loop counts of the search."""

    candidates: int  # grids that stage 1 tries
    refinements: int  # further refits of the best grid
    dm_candidates: int = 0  # values of d, and of dmin, that stage 2 tries
    scale_window: int = 0  # neighbouring values of s that stage 3 tries
    min_window: int = 1  # neighbouring values of m that it tries for each s
    rounds: int = 0  # of stages 3 and 4; several need odd windows, as an even one may miss its own centre


class SearchRange(NamedTuple):
    inside: float  # how many levels inside the outermost level a sub-block's extreme value may be placed
    outside: float  # how many levels outside it, where the value is clipped
    emphasis: float
    """The emphasis on large weights when there is no importance. Too little lets a coarse grid clip them: Q2_K's KL
    on SmolLM2-1.7B then exceeds ggml's although its squared error is a quarter lower."""


_RANGES = {
    "Q8_0": SearchRange(12, 0.4, 0.0),
    "Q4_0": SearchRange(1.5, 1.2, 0.1),
    "Q4_1": SearchRange(0.8, 0.8, 0.1),
    "Q5_0": SearchRange(3, 1, 0.1),
    "Q5_1": SearchRange(1.2, 0.8, 0.1),
    "Q2_K": SearchRange(0.35, 0.8, 0.25),
    "Q3_K": SearchRange(0.8, 1, 0.1),
    "Q4_K": SearchRange(0.8, 0.8, 0.0),
    "Q5_K": SearchRange(1.2, 0.8, 0.1),
    "Q6_K": SearchRange(6.5, 0.8, 0.1),
    "IQ4_NL": SearchRange(30, 20, 0.1),
    "IQ4_XS": SearchRange(30, 20, 0.1),
}

_WEIGHTED_WIDENING = 1.5  # where a few columns dominate, the grid that suits them may lie further out
_WEIGHTED_EMPHASIS = 0.05  # importance already says which weights matter

_EFFORTS = {  # (CPU, GPU)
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
    candidates: tuple[tuple[float, float], ...]
    """Stage 1's grids, as (a, b). The step is a × the extent, and the lowest value lies at level b.

    A sub-block's extent is its range in affine types, and otherwise its signed value of largest magnitude.
    """


@cache
def search_for(name: str, weighted: bool, on_gpu: bool) -> Search:
    grid, limits, effort = BLOCK_TYPES[name].grid, _RANGES[name], _EFFORTS[name][on_gpu]
    widening = _WEIGHTED_WIDENING if weighted else 1.0
    inside, width = widening * limits.inside, widening * (limits.inside + limits.outside)
    candidates = []
    if grid.affine:
        for k in range(effort.candidates):
            below, above = ((inside + k * stride * width) % width - inside for stride in _STRIDES)
            candidates.append((1 / (grid.high + below + above), -below))
    else:
        # The levels are asymmetric, so try mapping the extreme value to each end.
        ends = (LEVELS[0], LEVELS[-1]) if grid.nonlinear else (grid.low, grid.high)
        for k in range(effort.candidates):
            end, beyond = ends[k % 2], (inside + k // 2 * 2 / effort.candidates * width) % width - inside
            candidates.append((1 / (end + beyond if end > 0 else end - beyond), 0.0))
    return Search(effort, _WEIGHTED_EMPHASIS if weighted else limits.emphasis, tuple(candidates))
