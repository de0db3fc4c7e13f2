"""The GPU backend. Each Triton kernel is compiled once per block type, whatever the shape of the matrix."""

from functools import cache, lru_cache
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
_TILE = 2048  # weights per program, in the kernels that do not search


class BlockShape(NamedTuple):
    nbytes: int
    d_offset: int


class FieldShape(NamedTuple):
    first_byte: int
    nbytes: int
    padded_bytes: int
    bias: int
    depth: int  # rows in the field's bit table


def encode(values: Tensor, importance: Tensor | None, scales: Scales, codes: Tensor, out: Tensor) -> Tensor:
    blocks, (tables, layout) = len(scales.dm), _layout(scales.type, True, values.device)
    tile = _search_tile(scales.grid)
    sums = scales.dm.new_empty(-(-blocks // tile), 2)
    arguments = *_search_arguments(values, importance, scales), codes, sums, out, *tables, *layout[1:]
    _launch(triton_encode.encode, blocks, tile, *arguments, fuse=not scales.legacy_rule)
    return sums


def choose_scales(values: Tensor, importance: Tensor | None, out: Scales) -> None:
    blocks, tile = len(out.dm), _search_tile(out.grid)
    if out.legacy_rule:
        arguments = triton_launch.as_pointer_type(values), out.dm, out.scales_mins, blocks, constants(out.grid)
        _launch(triton_search.legacy_scales, blocks, tile, *arguments)
    else:
        _launch(triton_search.search, blocks, tile, *_search_arguments(values, importance, out), fuse=True)


def pack(scales: Scales, codes: Tensor, out: Tensor) -> None:
    blocks, (tables, layout) = len(scales.dm), _layout(scales.type, True, codes.device)
    arguments = codes, scales.dm, scales.scales_mins, out, *tables, blocks, *layout
    _launch(triton_blocks.pack, blocks, _TILE // scales.grid.size, *arguments)


def decode(name: str, stored: Tensor, out: Tensor) -> None:
    size, (tables, layout) = BLOCK_TYPES[name].grid.size, _layout(name, False, stored.device)
    blocks = out.numel() // size
    _launch(triton_blocks.decode, blocks, _TILE // size, stored, out, *tables, blocks, *layout)


def _search_tile(grid: Grid) -> int:
    """Return the number of blocks per program that gives each thread one sub-block."""
    return 32 * _WARPS // grid.sub_blocks


def _search_arguments(values: Tensor, importance: Tensor | None, scales: Scales) -> tuple[Any, ...]:
    grid, weighted = scales.grid, importance is not None
    effort, emphasis, _ = search_for(scales.type, weighted, on_gpu=True)
    candidates = None if scales.legacy_rule else _candidates(scales.type, weighted, values.device)
    tensors = triton_launch.as_pointer_type(values), importance, candidates, scales.dm, scales.scales_mins
    counts = len(scales.dm), values.shape[1] // grid.size
    native = triton_launch.has_fp8_instructions(values.device)
    return *tensors, *counts, constants(grid), constants(effort), emphasis, native


def _launch(kernel: Any, blocks: int, tile: int, *arguments: Any, fuse: bool = False) -> None:
    """Launch a kernel. Only the search may `fuse` into FMAs: the legacy rule must round each operation as ggml does."""
    run_kernel(kernel, -(-blocks // tile), *arguments, tile, num_warps=_WARPS, enable_fp_fusion=fuse)


@lru_cache(maxsize=None, typed=True)
def constants(fields: Any) -> Any:
    """Mark each field of a named tuple as constexpr, which Triton 3.6 needs."""
    return type(fields)(*map(triton.language.constexpr, fields))


@cache
def _candidates(name: str, weighted: bool, device: torch.device) -> Tensor:
    """Return float32 [candidates, 3]: `Search.candidates`, and the reciprocal of each step rounded to float16."""
    candidates = torch.tensor(search_for(name, weighted, on_gpu=True).candidates, dtype=torch.float32)
    return torch.cat([candidates, candidates[:, :1].reciprocal().half().float()], 1).to(device)


@cache
def _layout(name: str, packing: bool, device: torch.device) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
    """Return the bit tables of the codes and of the scales, and the constexpr arguments that describe the block."""
    kind = BLOCK_TYPES[name]
    tables, shapes = zip(*(bit_table(field, packing) for field in (kind.codes, kind.scales_mins)), strict=True)
    sizes = tuple(map(constants, (kind.grid, BlockShape(kind.nbytes, kind.d_offset), *shapes)))
    return tuple(table.to(device) for table in tables), sizes


def bit_table(field: Field, packing: bool) -> tuple[Tensor, FieldShape]:
    """Build a bit table, int32 [depth, 256]. Short columns are padded with zeros, whose mask selects no bits."""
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
