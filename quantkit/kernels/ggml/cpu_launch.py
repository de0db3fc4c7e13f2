"""Calls the CPU kernels. They take the block type as an argument, so each is compiled once for all types."""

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
    sums = _round_codes(values, scales, codes)
    pack(scales, codes, out)
    return sums


def choose_scales(values: Tensor, importance: Tensor | None, out: Scales) -> None:
    grid, factors = out.grid, out.factors.numpy()
    x, w, kept = _scratch(grid.size), _scratch(grid.size), _scratch(cpu_search.KEPT_ROWS)
    blocks = _as_blocks(values, grid.size)
    if out.plain:
        cpu_search.plain_factors(blocks, grid, x, kept, factors)
        out.multipliers.fill_(1)
        return
    effort, emphasis, tries = search_for(out.type, importance is not None, on_gpu=False)
    columns = blocks[:0] if importance is None else _as_blocks(importance, grid.size)
    table = np.array(tries, np.float32)
    cpu_search.search(blocks, columns, grid, effort, emphasis, table, x, w, kept, factors, out.multipliers.numpy())


def _round_codes(values: Tensor, scales: Scales, codes: Tensor) -> Tensor:
    sums = torch.empty(2, LANES, dtype=torch.float32)
    parts = scales.factors.numpy(), scales.factors.half().float().numpy(), scales.multipliers.numpy()
    blocks = _as_blocks(values, scales.grid.size)
    cpu_blocks.round_codes(blocks, scales.grid, *parts, scales.plain, codes.view(blocks.shape).numpy(), sums.numpy())
    return sums.T


def pack(scales: Scales, codes: Tensor, out: Tensor) -> None:
    kind = BLOCK_TYPES[scales.type]
    blocks = out.view(-1, kind.nbytes).zero_()
    code_pieces, multiplier_pieces = _pieces(scales.type)
    cpu_blocks.pack_field(codes.view(-1, kind.grid.size).numpy(), code_pieces, kind.codes.bias, blocks.numpy())
    multipliers = scales.multipliers.flatten(1).numpy()
    cpu_blocks.pack_field(multipliers, multiplier_pieces, kind.multipliers.bias, blocks.numpy())
    halves = blocks.view(torch.float16)
    halves[:, kind.d_at // 2] = scales.factors[:, 0]
    if kind.grid.affine:
        halves[:, kind.d_at // 2 + 1] = scales.factors[:, 1] if kind.grid.groups > 1 else -scales.factors[:, 1]


def decode(name: str, stored: Tensor, out: Tensor) -> None:
    kind = BLOCK_TYPES[name]
    grid, blocks = kind.grid, stored.view(-1, kind.nbytes).numpy()
    codes, multipliers = np.empty((len(blocks), grid.size), np.int8), np.ones((len(blocks), 2, grid.groups), np.int8)
    factors, halves = np.zeros((len(blocks), 2), np.float32), blocks.view(np.float16)
    code_pieces, multiplier_pieces = _pieces(name)
    cpu_blocks.unpack_field(blocks, code_pieces, kind.codes.bias, codes)
    if grid.groups > 1:
        items = multipliers.reshape(-1, 2 * grid.groups)
        cpu_blocks.unpack_field(blocks, multiplier_pieces, kind.multipliers.bias, items)
    factors[:, 0] = halves[:, kind.d_at // 2]
    if grid.affine:
        factors[:, 1] = halves[:, kind.d_at // 2 + 1] if grid.groups > 1 else -halves[:, kind.d_at // 2 + 1]
    cpu_blocks.expand(codes, grid, factors, multipliers, out.numpy())


def _as_blocks(values: Tensor, size: int) -> Array:
    return values.detach().float().view(-1, size).numpy()


def _scratch(rows: int) -> Array:
    """From torch, which aligns it to a cache line."""
    return torch.zeros(rows, LANES, dtype=torch.float32).numpy()


@cache
def _pieces(name: str) -> tuple[Array, ...]:
    kind = BLOCK_TYPES[name]
    return tuple(np.array(field.pieces, np.uint8).reshape(-1, 5) for field in (kind.codes, kind.multipliers))
