"""Launches the Triton kernels. Each is compiled once per block type, whatever the shape of the matrix."""

import threading
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from quantkit.kernels.ggml import triton_blocks, triton_search
from quantkit.kernels.ggml.effort import search_for
from quantkit.kernels.ggml.grids import BLOCK_TYPES, Field
from quantkit.kernels.ggml.scales import Scales
from quantkit.kernels.triton_launch import addressed

_WARPS = 4
_THREADS = 32 * _WARPS
_TILE = 2048  # weights, in the kernels that do not search
_launching = threading.Lock()  # so that threads which miss Triton's cache together compile a kernel once


class FieldShape(NamedTuple):
    first_byte: int
    nbytes: int
    padded_bytes: int
    bias: int
    depth: int
    """Rows in its table."""


def choose_scales(values: Tensor, importance: Tensor | None, out: Scales) -> None:
    grid, blocks = out.grid, len(out.factors)
    results = out.factors, out.multipliers, blocks
    if out.plain:
        _launch(triton_search.plain_factors, blocks, _TILE // grid.size, addressed(values), *results, _constants(grid))
        return
    effort, emphasis, _ = search_for(out.type, importance is not None, on_gpu=True)
    inputs = addressed(values), importance, _tries(out.type, importance is not None, values.device)
    settings = values.shape[1] // grid.size, emphasis, _constants(grid), _constants(effort)
    _launch(triton_search.search, blocks, _THREADS // grid.groups, *inputs, *results, *settings, fuse=True)


def round_codes(values: Tensor, scales: Scales, codes: Tensor) -> Tensor:
    grid, blocks = scales.grid, len(scales.factors)
    sums = scales.factors.new_empty(-(-values.numel() // _TILE), 2)
    arguments = addressed(values), scales.factors, scales.multipliers, codes, sums, blocks, _constants(grid)
    _launch(triton_blocks.round_codes, blocks * grid.groups, _TILE // grid.group_size, *arguments, scales.plain)
    return sums


def pack(scales: Scales, codes: Tensor, out: Tensor) -> None:
    blocks, (tables, layout) = len(scales.factors), _layout(scales.type, True, codes.device)
    arguments = codes, scales.factors, scales.multipliers, out, *tables, blocks, *layout
    _launch(triton_blocks.pack, blocks, _TILE // scales.grid.size, *arguments)


def decode(name: str, stored: Tensor, out: Tensor) -> None:
    size, (tables, layout) = BLOCK_TYPES[name].grid.size, _layout(name, False, stored.device)
    blocks = out.numel() // size
    _launch(triton_blocks.decode, blocks, _TILE // size, stored, out, *tables, blocks, *layout)


def _launch(kernel: Any, count: int, tile: int, *arguments: Any, fuse: bool = False) -> None:
    """Cover `count` things with programs that take `tile` each, on the current stream of the first argument's device.

    Only the search may fuse products with sums: the plain rule has to round each of them as ggml does.
    """
    device = arguments[0].device
    with _launching, torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[(-(-count // tile),)](*arguments, tile, num_warps=_WARPS, enable_fp_fusion=fuse)


@cache
def _constants(fields: Any) -> Any:
    """Triton 3.6 needs each field of a named tuple marked."""
    return type(fields)(*map(triton.language.constexpr, fields))


@cache
def _tries(name: str, weighted: bool, device: torch.device) -> Tensor:
    return torch.tensor(search_for(name, weighted, on_gpu=True).tries, dtype=torch.float32, device=device)


@cache
def _layout(name: str, packing: bool, device: torch.device) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
    """The tables of the two fields, and the constants that follow them among a kernel's arguments."""
    kind = BLOCK_TYPES[name]
    tables, shapes = zip(*(_table(field, packing) for field in (kind.codes, kind.multipliers)), strict=True)
    constants = _constants(kind.grid), kind.nbytes, kind.d_at, *map(_constants, shapes)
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
