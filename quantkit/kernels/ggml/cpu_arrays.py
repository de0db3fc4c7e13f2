"""Run the numba kernels on numpy arrays, without torch. They take the block type as an argument, so each is compiled
once for all types. `values` are contiguous float32 or bf16, and `dm` and `scales_mins` are as in `Scales`."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.ggml import cpu_blocks, cpu_search
from quantkit.kernels.ggml.grids import BLOCK_TYPES, Field
from quantkit.kernels.ggml.search_settings import search_for
from quantkit.kernels.simd import LANES

Array = NDArray[Any]
_CACHE_LINE = 64


def encode(name: str, values: Array, importance: Array | None, legacy_rule: bool, out: Array) -> Array:
    """Encode into uint8 `out`. Return float32 [2, lanes] partial sums of squared errors and squared values."""
    grid = BLOCK_TYPES[name].grid
    blocks, sums = values.reshape(-1, grid.size), np.empty((2, LANES), np.float32)
    if name == "Q8_0":
        stored = out.reshape(len(blocks), BLOCK_TYPES[name].nbytes)
        cpu_blocks.encode_q8_0(blocks, stored.view(np.int8), stored.view(np.int16), scratch(3), sums)
        return sums
    dm, scales_mins = np.empty((len(blocks), 2), np.float32), np.empty((len(blocks), 2, grid.sub_blocks), np.int8)
    choose_scales(name, values, importance, legacy_rule, dm, scales_mins)
    cpu_blocks.round_codes(blocks, grid, dm, scales_mins, legacy_rule, codes := np.empty(blocks.shape, np.int8), sums)
    pack(name, dm, scales_mins, codes, out)
    return sums


def choose_scales(
    name: str, values: Array, importance: Array | None, legacy_rule: bool, dm: Array, scales_mins: Array
) -> None:
    grid = BLOCK_TYPES[name].grid
    blocks = values.reshape(-1, grid.size)
    if legacy_rule:
        cpu_search.legacy_scales(blocks, grid, dm)
        scales_mins.fill(1)
        return
    x, w, state = scratch(grid.size), scratch(grid.size), scratch(cpu_search.STATE_ROWS)
    effort, emphasis, candidates = search_for(name, importance is not None, on_gpu=False)
    columns = None if importance is None else importance.reshape(-1, grid.size)
    table = np.array(candidates, np.float32)
    cpu_search.search(blocks, columns, grid, effort, emphasis, table, x, w, state, dm, scales_mins)


def pack(name: str, dm: Array, scales_mins: Array, codes: Array, out: Array) -> None:
    kind = BLOCK_TYPES[name]
    blocks = out.reshape(-1, kind.nbytes)
    blocks.fill(0)
    code_runs, scale_runs = _runs(name)
    cpu_blocks.pack_field(codes.reshape(-1, kind.grid.size), code_runs, kind.codes.bias, blocks)
    if len(scale_runs):
        cpu_blocks.pack_field(scales_mins.reshape(len(blocks), -1), scale_runs, kind.scales_mins.bias, blocks)
    halves = blocks.view(np.float16)
    with np.errstate(over="ignore", invalid="ignore"):
        halves[:, kind.d_offset // 2] = dm[:, 0]
        if kind.grid.affine:
            halves[:, kind.d_offset // 2 + 1] = dm[:, 1] if kind.grid.sub_blocks > 1 else -dm[:, 1]


def decode(name: str, stored: Array, out: Array) -> None:
    kind = BLOCK_TYPES[name]
    grid, blocks = kind.grid, stored.reshape(-1, kind.nbytes)
    codes = np.empty((len(blocks), grid.size), np.int8)
    scales_mins = np.ones((len(blocks), 2, grid.sub_blocks), np.int8)
    dm, halves = np.zeros((len(blocks), 2), np.float32), blocks.view(np.float16)
    code_runs, scale_runs = _runs(name)
    cpu_blocks.unpack_field(blocks, code_runs, kind.codes.bias, codes)
    if grid.sub_blocks > 1:
        cpu_blocks.unpack_field(blocks, scale_runs, kind.scales_mins.bias, scales_mins.reshape(-1, 2 * grid.sub_blocks))
    dm[:, 0] = halves[:, kind.d_offset // 2]
    if grid.affine:
        dm[:, 1] = halves[:, kind.d_offset // 2 + 1] if grid.sub_blocks > 1 else -halves[:, kind.d_offset // 2 + 1]
    cpu_blocks.dequantize(codes, grid, dm, scales_mins, out)


def scratch(rows: int) -> Array:
    """Allocate [rows, lanes], aligned to a cache line."""
    memory = np.zeros((rows + 1) * LANES, np.float32)
    return memory[-memory.ctypes.data % _CACHE_LINE // 4 :][: rows * LANES].reshape(rows, LANES)


@cache
def _runs(name: str) -> tuple[Array, Array]:
    return field_runs(BLOCK_TYPES[name].codes), field_runs(BLOCK_TYPES[name].scales_mins)


@cache
def field_runs(field: Field) -> Array:
    """Join each 16 pieces that put neighbouring items into neighbouring bytes."""
    runs, rest = [], field.pieces
    while rest:
        first = rest[0]
        joins = rest[:LANES] == tuple(first._replace(item=first.item + i, byte=first.byte + i) for i in range(LANES))
        runs.append((*first, LANES if joins else 1))
        rest = rest[runs[-1][-1] :]
    return np.array(runs, np.uint8).reshape(-1, 6)
