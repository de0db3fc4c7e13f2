"""Launches the Triton kernels. Settings are fixed functions of the shapes: nothing is tuned at run time."""

import threading
from functools import cache
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from quantkit.kernels import triton_kernels
from quantkit.kernels.operand import CHANNEL, TENSOR, Block, Operand

NAME = "triton"

_ADDRESSED_AS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.uint8, torch.float8_e8m0fnu: torch.uint8}
_launching = threading.Lock()  # so that threads which miss Triton's cache together compile a kernel once


class Walk(NamedTuple):
    """How a program covers its region of height × width: in `steps` tiles of rows × (groups × lanes)."""

    height: int
    width: int
    steps: int
    rows: int
    groups: int
    lanes: int
    source_rows: int
    source_columns: int
    """The source's block, with 0 for all rows or columns."""
    warps: int

    def programs(self, shape: tuple[int, int]) -> int:
        return -(-shape[0] // self.height) * -(-shape[1] // self.width)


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
    walk = plan_walk(source, out.block)
    sums = source.values.new_empty(walk.programs(source.shape), 2, dtype=torch.float32)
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
    _launch(triton_kernels.amax, plan_walk(source, CHANNEL), source, out)
    return out


def tile_settings(source: Operand, block: Block) -> tuple[int, int]:
    """Elements per tile, and warps."""
    if block.columns and block.rows:
        return min(block.rows * block.columns, 4096), max(1, min(block.rows * block.columns // 1024, 8))
    elements = min(max(triton.next_power_of_2(source.shape[1]), 128), 2048)
    return elements, max(1, elements // 512)


def plan_walk(source: Operand, block: Block) -> Walk:
    """A region is one of the blocks, or one row where scales span whole rows."""
    elements, warps = tile_settings(source, block)
    if block in (CHANNEL, TENSOR):
        steps = -(-source.shape[1] // elements)
        height, width, rows, tile_width = 1, steps * elements, 1, elements
    elif block.rows and block.columns and (block.rows * block.columns).bit_count() == 1:
        height, width, rows, tile_width = block.rows, block.columns, elements // block.columns, block.columns
        steps = height // rows
    else:
        raise ValueError(f"the GPU encodes blocks whose sides are powers of two, not {block}")
    source_rows, source_columns = source.block.rows or 0, source.block.columns or 0
    lanes = gcd(source_columns, tile_width)
    return Walk(height, width, steps, rows, tile_width // lanes, lanes, source_rows, source_columns, warps)


def _launch(kernel: Any, walk: Walk, source: Operand, *arguments: Any) -> None:
    """Run a kernel on the current stream of the source's device."""
    device = source.values.device
    addressed = [
        item.view(_ADDRESSED_AS[item.dtype]) if isinstance(item, Tensor) and item.dtype in _ADDRESSED_AS else item
        for item in (source.values, source.scales, *source.shape, *arguments)
    ]
    constants = Walk(*map(triton.language.constexpr, walk))  # Triton 3.6 needs each field marked
    with _launching, torch.cuda.device(device.index if device.type == "cuda" else -1):
        # A product fused into the next addition would skip a rounding that the torch twins make.
        kernel[(walk.programs(source.shape),)](
            *addressed,
            WALK=constants,
            NATIVE=has_fp8_instructions(device),
            num_warps=walk.warps,
            enable_fp_fusion=False,
        )
