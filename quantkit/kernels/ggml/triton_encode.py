"""Search, rounding and packing fused in one kernel, since a launch from Python takes as long as one step runs."""

import triton
import triton.language as tl

from quantkit.kernels.ggml.triton_blocks import pack, round_codes
from quantkit.kernels.ggml.triton_search import legacy_scales, search


@triton.jit(do_not_specialize=["blocks", "row_blocks"])
def encode(
    values: tl.tensor,
    importance: tl.tensor,
    candidates: tl.tensor,
    dm: tl.tensor,
    scales_mins: tl.tensor,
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
    scale_table: tl.tensor,
    LAYOUT: tl.constexpr,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Without `candidates`, use the legacy rule. Each step reads only what this program stored in the step before."""
    if candidates is None:
        legacy_scales(values, dm, scales_mins, blocks, GRID, TILE)
    else:
        search(
            values, importance, candidates, dm, scales_mins, blocks, row_blocks, GRID, EFFORT, EMPHASIS, NATIVE, TILE
        )
    tl.debug_barrier()
    round_codes(values, dm, scales_mins, codes, sums, blocks, GRID, candidates is None, TILE)
    tl.debug_barrier()
    pack(codes, dm, scales_mins, out, code_table, scale_table, blocks, GRID, LAYOUT, CODES, SCALES, TILE)
