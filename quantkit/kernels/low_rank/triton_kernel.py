"""The low-rank update on a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.launch import run_kernel
from quantkit.kernels.scaled.triton_launch import as_pointer_type
from quantkit.kernels.triton_numbers import widen

_TILE = 64


def add_low_rank(weights: Tensor, left: Tensor, right: Tensor, scaling: float) -> Tensor:
    """All tensors are contiguous. The factors and the result are float32."""
    (rows, columns), out = weights.shape, torch.empty_like(weights, dtype=torch.float32)
    programs = triton.cdiv(rows, _TILE) * triton.cdiv(columns, _TILE)
    run_kernel(_add, programs, as_pointer_type(weights), left, right, out, rows, columns, len(right), scaling, _TILE)
    return out


@triton.jit(do_not_specialize=["rows"])
def _add(
    weights: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ranks: tl.tensor,
    scaling: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, TILE)
    row = (tl.program_id(0) // across * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * TILE + tl.arange(0, TILE))[None, :]
    update = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, ranks, 16):
        rank = start + tl.arange(0, 16)
        lefts = tl.load(left + row * ranks + rank[None, :], (row < rows) & (rank[None, :] < ranks), 0.0)
        rights = tl.load(right + rank[:, None] * columns + column, (rank[:, None] < ranks) & (column < columns), 0.0)
        update = tl.dot(lefts, rights, update, input_precision="ieee")
    offsets, is_inside = row * columns + column, (row < rows) & (column < columns)
    tl.store(out + offsets, widen(tl.load(weights + offsets, is_inside), False) + update * scaling, is_inside)
