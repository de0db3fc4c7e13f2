"""Launches the Triton kernels. Settings are fixed functions of the shapes: nothing is tuned at run time."""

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

_ADDRESSED_AS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.uint8, torch.float8_e8m0fnu: torch.uint8}


class Walk(NamedTuple):
    """How each program covers its region of height × width: in `steps` tiles of runs × lanes.

    Kernels are compiled per walk. Fixing the columns turns most address arithmetic into constants.
    """

    columns: int
    ragged_rows: bool
    height: int
    width: int
    steps: int
    unroll: int
    runs: int
    lanes: int
    source_rows: int
    source_columns: int
    """The source's block, with 0 for all rows or columns."""
    warps: int

    def programs(self, rows: int) -> int:
        return -(-rows // self.height) * -(-self.columns // self.width)


def start() -> None:
    """Load Triton's driver module, which it builds on first use. Raises if that cannot be done."""
    triton.runtime.driver.active.get_current_target()


@cache
def has_fp8_instructions(device: torch.device) -> bool:
    """sm_89 has them too, but takes the portable branch: the native one has been checked only on sm_90."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


def transcode(source: Operand, out: Operand, amax: float | None) -> Tensor:
    if source.values.dtype == torch.float8_e8m0fnu:  # scales being widened; as uint8 they would pass for codes
        source = Operand(source.values.float())
    walk = _plan_walk(source, out.block)
    sums = source.values.new_empty(walk.programs(source.shape[0]), 2, dtype=torch.float32)
    if out.scales is None:
        _launch(triton_kernels.decode, walk, source, out.values, sums)
    else:
        tensor_amax = amax if out.block == TENSOR else None
        rule = out.max_code, out.min_amax, out.power_of_two, out.keeps_scales_of(source)
        _launch(triton_kernels.encode, walk, source, out.values, out.scales, sums, tensor_amax, *rule)
    return sums


def decode(source: Operand) -> Tensor:
    out = Operand(torch.empty_like(source.values, dtype=torch.float32))
    transcode(source, out, None)
    return out.values


def amax(source: Operand) -> Tensor:
    out = source.values.new_empty(source.shape[0], dtype=torch.float32)
    _launch(triton_kernels.amax, _plan_walk(source, CHANNEL), source, out)
    return out


def _tile(source: Operand, block: Block) -> tuple[int, int]:
    """Elements per tile, and warps: the best of a sweep on an H200.

    Too many small programs at once push a region out of L1 before its second reading, which hurts wide
    sources most. Large programs run short of registers, which hurts 8-bit sources, with more work per byte.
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


def _plan_walk(source: Operand, block: Block) -> Walk:
    """A region is one of the blocks, or one row where scales span whole rows."""
    rows, columns = source.shape
    elements, warps = _tile(source, block)
    if block in (CHANNEL, TENSOR):
        height, width = 1, columns + -columns % elements
    elif block.rows and block.columns and (block.rows * block.columns).bit_count() == 1:
        height, width = block.rows, block.columns
    else:
        raise ValueError(f"the GPU encodes blocks whose sides are powers of two, not {block}")
    steps = height * width // elements
    lanes = gcd(16, width, source.block.columns or 0)
    return Walk(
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


def _launch(kernel: Any, walk: Walk, source: Operand, *arguments: Any) -> None:
    operands = map(addressed, (source.values, source.scales, source.shape[0], *arguments))
    constants = Walk(*map(triton.language.constexpr, walk))  # Triton 3.6 needs each field marked
    launch(kernel, walk.programs(source.shape[0]), *operands, WALK=constants, num_warps=walk.warps)


def addressed(item: Any) -> Any:
    """A tensor under the type that the kernels take it as. Other arguments pass."""
    return item.view(_ADDRESSED_AS[item.dtype]) if isinstance(item, Tensor) and item.dtype in _ADDRESSED_AS else item


def launch(kernel: Any, programs: int, *arguments: Any, **settings: Any) -> None:
    """Run one of the kernels that have a NATIVE branch."""
    native = has_fp8_instructions(arguments[0].device)
    run_kernel(kernel, programs, *arguments, NATIVE=native, enable_fp_fusion=native, **settings)
