"""`feedback.round_run` in Triton. A program keeps the aims of its rows in registers for the whole run."""

import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.gptq.reference import COLUMNS

_ROWS = 32  # a warp's width, and few enough that a matrix of 4,096 rows has a program for each multiprocessor


@triton.jit(do_not_specialize=["columns", "rows", "carry_stride", "edge_count"])
def round_run(
    aims: tl.tensor,
    weights: tl.tensor,
    steps: tl.tensor,
    carry: tl.tensor,
    levels: tl.tensor,
    edges: tl.tensor,
    indices: tl.tensor,
    columns: int,
    rows: int,
    carry_stride: int,
    edge_count: int,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = row < rows
    tile = tl.load(aims + column[:, None] * rows + row, (column[:, None] < columns) & inside, other=0.0)
    for k in range(COLUMNS):
        here = k * rows + row
        live = tl.where(inside, k, COLUMNS) < columns
        step = tl.load(steps + here, live, other=0.0)
        aim = tl.sum(tl.where(column[:, None] == k, tile, 0.0), 0)
        scaled = aim * tl.where(step == 0, 0.0, tl.div_rn(1.0, tl.where(step == 0, 1.0, step)))
        nearest = tl.zeros([ROWS], tl.int32)  # becomes the number of edges below it
        for bit in tl.static_range(SEARCH_STEPS - 1, -1, -1):
            probe = nearest + (1 << bit)
            edge = tl.load(edges + probe - 1, probe <= edge_count, other=float("inf"))
            nearest = tl.where(edge < scaled, probe, nearest)
        error = tl.load(weights + here, live, other=0.0) - step * tl.load(levels + nearest)
        shares = tl.load(carry + column * carry_stride + k, tl.maximum(column, k) < columns, other=0.0)
        tile += shares[:, None] * error[None, :]
        tl.debug_barrier()  # several threads hold each weight, and all must have read it
        tl.store(weights + here, error, live)
        tl.store(indices + here, nearest.to(tl.uint8), live)


def launch(
    aims: Tensor, weights: Tensor, steps: Tensor, carry: Tensor, levels: Tensor, edges: Tensor, indices: Tensor
) -> None:
    columns, rows = aims.shape
    sizes = columns, rows, carry.stride(0), len(edges)
    round_run[(triton.cdiv(rows, _ROWS),)](
        aims, weights, steps, carry, levels, edges, indices, *sizes, COLUMNS, _ROWS, len(edges).bit_length()
    )
