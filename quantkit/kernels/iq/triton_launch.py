"""The GPU backend. Each Triton kernel is compiled once per type, whatever the shape of the matrix."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from quantkit.kernels.ggml.triton_launch import bit_table, constants
from quantkit.kernels.iq import block_types, triton_kernels
from quantkit.kernels.iq.block_types import BLOCK, GROUP, IQ_TYPES, STRIP, codebook, layout, step_factor
from quantkit.kernels.launch import run_kernel
from quantkit.kernels.scaled.triton_launch import as_pointer_type

_SEARCH_TILE, _CHUNK = 128, 64  # groups in a program, and codebook entries in a matmul: the fastest on an H100
_TILE = 8  # blocks per program, in the kernels that do not search


def encode(name: str, values: Tensor, importance: Tensor | None, out: Tensor) -> Tensor:
    records, sums = _search_blocks(name, values, importance, IQ_TYPES[name].window)
    pack(name, records, out)
    return sums


def choose_d(name: str, values: Tensor, importance: Tensor | None) -> Tensor:
    return _search_blocks(name, values, importance, 0)[0].view(torch.float16)[:, 3 :: BLOCK // 2]


def round_strip(name: str, values: Tensor, importance: Tensor, d: Tensor, records: Tensor) -> Tensor:
    _search(name, values, importance, d, records, rounded := torch.empty_like(values), IQ_TYPES[name].window)
    return rounded


def pack(name: str, records: Tensor, out: Tensor) -> None:
    blocks, (table, shape) = records.numel() // BLOCK, _layout(name, True, out.device)
    run_kernel(triton_kernels.pack, -(-blocks // _TILE), records, table, out, blocks, shape, _TILE)


def decode(name: str, stored: Tensor, out: Tensor) -> None:
    groups, tile, (table, shape) = out.numel() // GROUP, _TILE * BLOCK // GROUP, _layout(name, False, out.device)
    arguments = stored, out, table, _tables(name, out.device)[1], groups, constants(IQ_TYPES[name]), shape, tile
    run_kernel(triton_kernels.decode, -(-groups // tile), *arguments)


def _search_blocks(name: str, values: Tensor, importance: Tensor | None, window: int) -> tuple[Tensor, Tensor]:
    records = values.new_empty(values.shape, dtype=torch.uint8)
    sums = values.new_empty(-(-values.numel() // GROUP // _SEARCH_TILE), 2, dtype=torch.float32)
    _search(name, values, importance, None, records, sums, window)
    return records, sums


def _search(
    name: str, values: Tensor, importance: Tensor | None, d: Tensor | None, records: Tensor, out: Tensor, window: int
) -> None:
    columns = values.new_ones(GROUP, dtype=torch.float32) if importance is None else importance
    groups, (table, entries) = values.numel() // GROUP, _tables(name, values.device)
    tensors = as_pointer_type(values), columns, d, records.view(torch.int16), out, table, entries
    numbers = window, step_factor(name), block_types.EMPHASIS[importance is not None], block_types.GAIN
    sizes = constants(IQ_TYPES[name]), BLOCK if d is None else STRIP, len(entries), _CHUNK, _SEARCH_TILE
    arguments = *tensors, groups, len(columns) // GROUP, *numbers, *sizes
    run_kernel(triton_kernels.search, -(-groups // _SEARCH_TILE), *arguments)


@cache
def _tables(name: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the matmul's right side and the codebook. The first has g and g² in turn, for each entry of a group."""
    entries = torch.from_numpy(codebook(name))
    pairs = torch.stack([entries, entries.square()], 2).flatten(1)
    return torch.kron(torch.eye(GROUP // entries.shape[1]), pairs).half().to(device), entries.to(device)


@cache
def _layout(name: str, packing: bool, device: torch.device) -> tuple[Tensor, Any]:
    table, shape = bit_table(layout(name), packing)
    return table.to(device), constants(shape)
