"""GPTQ's inner loop in Triton. A program keeps the targets of its rows in registers for the whole block."""

import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.gptq.reference import BLOCK_SIZE

_ROWS = 32  # a warp's width, and few enough that a matrix of 4,096 rows has a program for each multiprocessor


@triton.jit(do_not_specialize=["columns", "rows", "updates_stride", "edge_count"])
def quantize_block(
    targets: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    updates: tl.tensor,
    levels: tl.tensor,
    edges: tl.tensor,
    indices: tl.tensor,
    columns: int,
    rows: int,
    updates_stride: int,
    edge_count: int,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK_SIZE)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    mask = row < rows
    tile = tl.load(targets + column[:, None] * rows + row, (column[:, None] < columns) & mask, other=0.0)
    for k in range(BLOCK_SIZE):
        offset = k * rows + row
        active = tl.where(mask, k, BLOCK_SIZE) < columns
        scale = tl.load(scales + offset, active, other=0.0)
        target = tl.sum(tl.where(column[:, None] == k, tile, 0.0), 0)
        scaled = target * tl.where(scale == 0, 0.0, tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale)))
        nearest = tl.zeros([ROWS], tl.int32)  # becomes the number of edges below `scaled`
        for bit in tl.static_range(SEARCH_STEPS - 1, -1, -1):
            probe = nearest + (1 << bit)
            edge = tl.load(edges + probe - 1, probe <= edge_count, other=float("inf"))
            nearest = tl.where(edge < scaled, probe, nearest)
        error = tl.load(weights + offset, active, other=0.0) - scale * tl.load(levels + nearest)
        update = tl.load(updates + column * updates_stride + k, tl.maximum(column, k) < columns, other=0.0)
        tile += update[:, None] * error[None, :]
        tl.debug_barrier()  # several threads hold each weight, and all must have read it
        tl.store(weights + offset, error, active)
        tl.store(indices + offset, nearest.to(tl.uint8), active)


def launch(
    targets: Tensor, weights: Tensor, scales: Tensor, updates: Tensor, levels: Tensor, edges: Tensor, indices: Tensor
) -> None:
    columns, rows = targets.shape
    sizes = columns, rows, updates.stride(0), len(edges), BLOCK_SIZE, _ROWS, len(edges).bit_length()
    quantize_block[(triton.cdiv(rows, _ROWS),)](targets, weights, scales, updates, levels, edges, indices, *sizes)
