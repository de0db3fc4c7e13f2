"""All three steps of encoding in one kernel. Python takes as long to launch one as the GPU to run it."""

import triton
import triton.language as tl

from quantkit.kernels.ggml.triton_blocks import pack, round_codes
from quantkit.kernels.ggml.triton_search import plain_factors, search


@triton.jit(do_not_specialize=["blocks", "row_blocks"])
def encode(
    values: tl.tensor,
    importance: tl.tensor,
    tries: tl.tensor,
    factors: tl.tensor,
    multipliers: tl.tensor,
    blocks: tl.tensor,
    row_blocks: tl.tensor,
    GRID: tl.constexpr,
    EFFORT: tl.constexpr,
    EMPHASIS: tl.constexpr,
    NATIVE: tl.constexpr,
    codes: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    code_table: tl.tensor,
    multiplier_table: tl.tensor,
    LAYOUT: tl.constexpr,
    CODES: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Without `tries`, by the plain rule. Each step reads only what this program stored in the one before."""
    if tries is None:
        plain_factors(values, factors, multipliers, blocks, GRID, TILE)
    else:
        search(
            values, importance, tries, factors, multipliers, blocks, row_blocks, GRID, EFFORT, EMPHASIS, NATIVE, TILE
        )
    tl.debug_barrier()
    round_codes(values, factors, multipliers, codes, sums, blocks, GRID, tries is None, TILE)
    tl.debug_barrier()
    pack(codes, factors, multipliers, out, code_table, multiplier_table, blocks, GRID, LAYOUT, CODES, MULTIPLIERS, TILE)
