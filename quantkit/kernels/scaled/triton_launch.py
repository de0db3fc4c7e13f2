"""The GPU backend. Launch settings are fixed functions of the shapes: nothing is autotuned."""

from functools import cache
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from quantkit.kernels.launch import run_kernel
from quantkit.kernels.operand import CHANNEL, TENSOR, Block, Operand
from quantkit.kernels.scaled import triton_kernels

NAME = "triton"

_POINTER_TYPES = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.uint8, torch.float8_e8m0fnu: torch.uint8}


class Tiling(NamedTuple):
    """How each program covers its region of height × width: in `steps` tiles of runs × lanes.

    Kernels are compiled per tiling. Fixing the columns turns most address arithmetic into constants.
    """

    columns: int
    ragged_rows: bool
    height: int
    width: int
    steps: int
    unroll: int
    runs: int
    lanes: int
    source_rows: int  # rows that share a source scale; 0 means all
    source_columns: int  # columns that share a source scale; 0 means all
    warps: int

    def programs(self, rows: int) -> int:
        return -(-rows // self.height) * -(-self.columns // self.width)


def start() -> None:
    """Load Triton's driver module, which it builds on first use. Raises if that cannot be done."""
    triton.runtime.driver.active.get_current_target()


@cache
def has_fp8_instructions(device: torch.device) -> bool:
    """Whether to use the NATIVE branches. sm_89 has FP8 too, but they have been checked only on sm_90."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


def transcode(source: Operand, out: Operand, amax: float | None) -> Tensor:
    if source.values.dtype == torch.float8_e8m0fnu:  # a tensor of scales, which as uint8 would be read as codes
        source = Operand(source.values.float())
    tiling = _plan_tiling(source, out.block)
    sums = source.values.new_empty(tiling.programs(source.shape[0]), 2, dtype=torch.float32)
    if out.scales is None:
        _launch(triton_kernels.decode, tiling, source, out.values, sums)
    else:
        tensor_amax = amax if out.block == TENSOR else None
        rule = out.max_code, out.min_amax, out.power_of_two, out.keeps_scales_of(source)
        _launch(triton_kernels.encode, tiling, source, out.values, out.scales, sums, tensor_amax, *rule)
    return sums


def decode(source: Operand) -> Tensor:
    out = Operand(torch.empty_like(source.values, dtype=torch.float32))
    transcode(source, out, None)
    return out.values


def amax(source: Operand) -> Tensor:
    out = source.values.new_empty(source.shape[0], dtype=torch.float32)
    _launch(triton_kernels.amax, _plan_tiling(source, CHANNEL), source, out)
    return out


def _tile_size(source: Operand, block: Block) -> tuple[int, int]:
    """Return the elements per tile and the number of warps: the best of a sweep on an H200.

    Too many small programs at once evict a region from L1 before its second read, which hurts 16- and 32-bit sources
    most. Large programs run short of registers, which hurts 8-bit sources, since they have more work per byte.
    """
    codes = source.values.itemsize == 1
    if block.rows and block.columns:
        elements = min(block.rows * block.columns, 4096 if codes else 8192)
        return elements, max(1, elements // 1024)
    row = triton.next_power_of_2(source.shape[1])
    if row <= (512 if codes else 2048):
        return max(row, 128), 1
    elements = min(max(row // (8 if codes else 4), 512), 4096)
    return elements, elements // 512


def _plan_tiling(source: Operand, block: Block) -> Tiling:
    """Give each program one scale block, or one row for per-channel and per-tensor scales."""
    rows, columns = source.shape
    elements, warps = _tile_size(source, block)
    if block in (CHANNEL, TENSOR):
        height, width = 1, columns + -columns % elements
    elif block.rows and block.columns and (block.rows * block.columns).bit_count() == 1:
        height, width = block.rows, block.columns
    else:
        raise ValueError(f"the GPU encodes blocks whose sides are powers of two, not {block}")
    steps = height * width // elements
    lanes = gcd(16, width, source.block.columns or 0)
    return Tiling(
        columns=columns,
        ragged_rows=rows % height != 0,
        height=height,
        width=width,
        steps=steps,
        unroll=min(steps, 8),
        runs=elements // lanes,
        lanes=lanes,
        source_rows=source.block.rows or 0,
        source_columns=source.block.columns or 0,
        warps=warps,
    )


def _launch(kernel: Any, tiling: Tiling, source: Operand, *arguments: Any) -> None:
    operands = map(as_pointer_type, (source.values, source.scales, source.shape[0], *arguments))
    constants = Tiling(*map(triton.language.constexpr, tiling))  # Triton 3.6 needs each field marked
    launch(kernel, tiling.programs(source.shape[0]), *operands, TILING=constants, num_warps=tiling.warps)


def as_pointer_type(item: Any) -> Any:
    """View a tensor as the dtype in which the kernels address it. Return any other argument unchanged."""
    return item.view(_POINTER_TYPES[item.dtype]) if isinstance(item, Tensor) and item.dtype in _POINTER_TYPES else item


def launch(kernel: Any, programs: int, *arguments: Any, **settings: Any) -> None:
    """Launch a kernel that has NATIVE branches, selecting them if the device supports them."""
    native = has_fp8_instructions(arguments[0].device)
    run_kernel(kernel, programs, *arguments, NATIVE=native, enable_fp_fusion=native, **settings)
