"""The CPU backend. Its numba kernels take the block type as an argument, so each is compiled once for all types."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from quantkit.kernels.ggml import cpu_blocks, cpu_search
from quantkit.kernels.ggml.cpu_simd import LANES, Array
from quantkit.kernels.ggml.grids import BLOCK_TYPES, Scales
from quantkit.kernels.ggml.search_settings import search_for


def encode(values: Tensor, importance: Tensor | None, scales: Scales, codes: Tensor, out: Tensor) -> Tensor:
    choose_scales(values, importance, scales)
    grid, sums = scales.grid, torch.empty(2, LANES, dtype=torch.float32)
    parts = scales.dm.numpy(), scales.dm.half().float().numpy(), scales.scales_mins.numpy()
    blocks = _as_blocks(values, grid.size)
    cpu_blocks.round_codes(blocks, grid, *parts, scales.legacy_rule, codes.view(blocks.shape).numpy(), sums.numpy())
    pack(scales, codes, out)
    return sums.T


def choose_scales(values: Tensor, importance: Tensor | None, out: Scales) -> None:
    grid, dm = out.grid, out.dm.numpy()
    x, w, state = _scratch(grid.size), _scratch(grid.size), _scratch(cpu_search.STATE_ROWS)
    blocks = _as_blocks(values, grid.size)
    if out.legacy_rule:
        cpu_search.legacy_scales(blocks, grid, x, state, dm)
        out.scales_mins.fill_(1)
        return
    effort, emphasis, candidates = search_for(out.type, importance is not None, on_gpu=False)
    columns = blocks[:0] if importance is None else _as_blocks(importance, grid.size)
    table = np.array(candidates, np.float32)
    cpu_search.search(blocks, columns, grid, effort, emphasis, table, x, w, state, dm, out.scales_mins.numpy())


def pack(scales: Scales, codes: Tensor, out: Tensor) -> None:
    kind = BLOCK_TYPES[scales.type]
    blocks = out.view(-1, kind.nbytes).zero_()
    code_pieces, scale_pieces = _pieces(scales.type)
    cpu_blocks.pack_field(codes.view(-1, kind.grid.size).numpy(), code_pieces, kind.codes.bias, blocks.numpy())
    scales_mins = scales.scales_mins.flatten(1).numpy()
    cpu_blocks.pack_field(scales_mins, scale_pieces, kind.scales_mins.bias, blocks.numpy())
    halves = blocks.view(torch.float16)
    halves[:, kind.d_offset // 2] = scales.dm[:, 0]
    if kind.grid.affine:
        halves[:, kind.d_offset // 2 + 1] = scales.dm[:, 1] if kind.grid.sub_blocks > 1 else -scales.dm[:, 1]


def decode(name: str, stored: Tensor, out: Tensor) -> None:
    kind = BLOCK_TYPES[name]
    grid, blocks = kind.grid, stored.view(-1, kind.nbytes).numpy()
    codes = np.empty((len(blocks), grid.size), np.int8)
    scales_mins = np.ones((len(blocks), 2, grid.sub_blocks), np.int8)
    dm, halves = np.zeros((len(blocks), 2), np.float32), blocks.view(np.float16)
    code_pieces, scale_pieces = _pieces(name)
    cpu_blocks.unpack_field(blocks, code_pieces, kind.codes.bias, codes)
    if grid.sub_blocks > 1:
        items = scales_mins.reshape(-1, 2 * grid.sub_blocks)
        cpu_blocks.unpack_field(blocks, scale_pieces, kind.scales_mins.bias, items)
    dm[:, 0] = halves[:, kind.d_offset // 2]
    if grid.affine:
        dm[:, 1] = halves[:, kind.d_offset // 2 + 1] if grid.sub_blocks > 1 else -halves[:, kind.d_offset // 2 + 1]
    cpu_blocks.dequantize(codes, grid, dm, scales_mins, out.numpy())


def _as_blocks(values: Tensor, size: int) -> Array:
    return values.detach().float().view(-1, size).numpy()


def _scratch(rows: int) -> Array:
    """Allocate [rows, lanes] through torch, which aligns memory to a cache line."""
    return torch.zeros(rows, LANES, dtype=torch.float32).numpy()


@cache
def _pieces(name: str) -> tuple[Array, ...]:
    kind = BLOCK_TYPES[name]
    return tuple(np.array(field.pieces, np.uint8).reshape(-1, 5) for field in (kind.codes, kind.scales_mins))
