"""Launches the Triton kernels. Each is compiled once per block type, whatever the shape of the matrix."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from quantkit.kernels.ggml import triton_blocks, triton_encode, triton_search
from quantkit.kernels.ggml.grids import BLOCK_TYPES, Field, Grid, Scales
from quantkit.kernels.ggml.search_settings import search_for
from quantkit.kernels.launch import run_kernel
from quantkit.kernels.scaled import triton_launch

_WARPS = 4
_TILE = 2048  # weights, in the kernels that do not search


class BlockShape(NamedTuple):
    nbytes: int
    d_at: int


class FieldShape(NamedTuple):
    first_byte: int
    nbytes: int
    padded_bytes: int
    bias: int
    depth: int
    """Rows in its table."""


def encode(values: Tensor, importance: Tensor | None, scales: Scales, codes: Tensor, out: Tensor) -> Tensor:
    blocks, (tables, layout) = len(scales.factors), _layout(scales.type, True, values.device)
    tile = _search_tile(scales.grid)
    sums = scales.factors.new_empty(-(-blocks // tile), 2)
    arguments = *_search_arguments(values, importance, scales), codes, sums, out, *tables, *layout[1:]
    _launch(triton_encode.encode, blocks, tile, *arguments, fuse=not scales.plain)
    return sums


def choose_scales(values: Tensor, importance: Tensor | None, out: Scales) -> None:
    blocks, tile = len(out.factors), _search_tile(out.grid)
    if out.plain:
        arguments = triton_launch.addressed(values), out.factors, out.multipliers, blocks, _constants(out.grid)
        _launch(triton_search.plain_factors, blocks, tile, *arguments)
    else:
        _launch(triton_search.search, blocks, tile, *_search_arguments(values, importance, out), fuse=True)


def pack(scales: Scales, codes: Tensor, out: Tensor) -> None:
    blocks, (tables, layout) = len(scales.factors), _layout(scales.type, True, codes.device)
    arguments = codes, scales.factors, scales.multipliers, out, *tables, blocks, *layout
    _launch(triton_blocks.pack, blocks, _TILE // scales.grid.size, *arguments)


def decode(name: str, stored: Tensor, out: Tensor) -> None:
    size, (tables, layout) = BLOCK_TYPES[name].grid.size, _layout(name, False, stored.device)
    blocks = out.numel() // size
    _launch(triton_blocks.decode, blocks, _TILE // size, stored, out, *tables, blocks, *layout)


def _search_tile(grid: Grid) -> int:
    """A group for each thread."""
    return 32 * _WARPS // grid.groups


def _search_arguments(values: Tensor, importance: Tensor | None, scales: Scales) -> tuple[Any, ...]:
    grid, weighted = scales.grid, importance is not None
    effort, emphasis, _ = search_for(scales.type, weighted, on_gpu=True)
    tries = None if scales.plain else _tries(scales.type, weighted, values.device)
    tensors = triton_launch.addressed(values), importance, tries, scales.factors, scales.multipliers
    counts = len(scales.factors), values.shape[1] // grid.size
    native = triton_launch.has_fp8_instructions(values.device)
    return *tensors, *counts, _constants(grid), _constants(effort), emphasis, native


def _launch(kernel: Any, blocks: int, tile: int, *arguments: Any, fuse: bool = False) -> None:
    """Only the search may fuse products with sums: the plain rule has to round each of them as ggml does."""
    run_kernel(kernel, -(-blocks // tile), *arguments, tile, num_warps=_WARPS, enable_fp_fusion=fuse)


@cache
def _constants(fields: Any) -> Any:
    """Triton 3.6 needs each field of a named tuple marked."""
    return type(fields)(*map(triton.language.constexpr, fields))


@cache
def _tries(name: str, weighted: bool, device: torch.device) -> Tensor:
    """float32 [tries, 3]: `Search.tries`, and the reciprocal of each step as float16 holds it."""
    tries = torch.tensor(search_for(name, weighted, on_gpu=True).tries, dtype=torch.float32)
    return torch.cat([tries, tries[:, :1].reciprocal().half().float()], 1).to(device)


@cache
def _layout(name: str, packing: bool, device: torch.device) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
    """The tables of the two fields, and the constants that follow them among a kernel's arguments."""
    kind = BLOCK_TYPES[name]
    tables, shapes = zip(*(_table(field, packing) for field in (kind.codes, kind.multipliers)), strict=True)
    constants = tuple(map(_constants, (kind.grid, BlockShape(kind.nbytes, kind.d_at), *shapes)))
    return tuple(table.to(device) for table in tables), constants


def _table(field: Field, packing: bool) -> tuple[Tensor, FieldShape]:
    """int32 [depth, 256]. Columns with fewer pieces than the fullest end in zeros, whose mask takes nothing."""
    columns: list[list[tuple[int, ...]]] = [[] for _ in range(triton_blocks.TABLE_WIDTH.value)]
    for item, item_shift, byte, byte_shift, mask in field.pieces:
        if packing:
            columns[byte].append((item, item_shift, byte_shift, mask))
        else:
            columns[item].append((byte, byte_shift, item_shift, mask))
    depth = max(1, *map(len, columns))
    entries = torch.tensor([each + [(0, 0, 0, 0)] * (depth - len(each)) for each in columns], dtype=torch.uint8)
    used = {piece.byte for piece in field.pieces} or {0}
    shape = FieldShape(min(used), len(used), triton.next_power_of_2(len(used)), field.bias, depth)
    return entries.view(torch.int32)[:, :, 0].T.contiguous(), shape
