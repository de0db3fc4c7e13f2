"""Launches the Triton kernels. Settings are fixed functions of the shapes: nothing is tuned at run time."""

import threading
from functools import cache
from math import gcd
from typing import Any

import torch
import triton
from torch import Tensor

from quantkit.kernels import triton_kernels
from quantkit.kernels.operand import CHANNEL, TENSOR, Operand

NAME = "triton"

_ADDRESSED_AS = {
    torch.bfloat16: torch.int16,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e8m0fnu: torch.uint8,
}
_launching = threading.Lock()  # so that threads which miss Triton's cache together compile a kernel once


@cache
def has_fp8_instructions(device: torch.device) -> bool:
    """sm_89 has them too, but some Triton releases round through float16 there, which changes codes."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


def transcode(source: Operand, out: Operand, amax: float | None) -> Tensor:
    if source.values.dtype == torch.float8_e8m0fnu:  # scales being widened; as uint8 they would pass for codes
        source = Operand(source.values.float())
    if out.scales is None:
        return _decode_rows(source, out)
    if out.block in (CHANNEL, TENSOR):
        return _encode_rows(source, out, amax if out.block == TENSOR else None)
    return _encode_blocks(source, out)


def decode(source: Operand) -> Tensor:
    out = Operand(torch.empty_like(source.values, dtype=torch.float32))
    transcode(source, out, None)
    return out.values


def amax(source: Operand) -> Tensor:
    rows, columns = source.shape
    out = source.values.new_empty(rows, dtype=torch.float32)
    launch(triton_kernels.amax_rows, rows, source, out, columns, **row_settings(source, False))
    return out


def _decode_rows(source: Operand, out: Operand) -> Tensor:
    rows, columns = source.shape
    sums = source.values.new_empty(rows, 2, dtype=torch.float32)
    # Fused into the subtraction, the product's own rounding would be reported as error.
    settings = {**row_settings(source, False), "enable_fp_fusion": False}
    launch(triton_kernels.decode_rows, rows, source, out.values, sums, columns, **settings)
    return sums


def _encode_rows(source: Operand, out: Operand, amax: float | None) -> Tensor:
    rows, columns = source.shape
    sums = source.values.new_empty(rows, 2, dtype=torch.float32)
    settings = {**row_settings(source, amax is None), **_scale_rule(out)}
    launch(triton_kernels.encode_rows, rows, source, out.values, out.scales, sums, amax, columns, **settings)
    return sums


def _encode_blocks(source: Operand, out: Operand) -> Tensor:
    rows, columns = source.shape
    settings = {**block_settings(source, out), **_scale_rule(out), "KEEP_SCALES": out.keeps_scales_of(source)}
    grid_rows, grid_columns = out.block.grid(source.shape)
    programs = grid_rows * -(-grid_columns // settings["GROUPS"])
    sums = source.values.new_empty(programs, 2, dtype=torch.float32)
    launch(
        triton_kernels.encode_blocks,
        programs,
        source,
        out.values,
        out.scales,
        sums,
        rows,
        columns,
        **settings,
    )
    return sums


def _scale_rule(out: Operand) -> dict[str, Any]:
    return {"MAX_CODE": out.max_code, "MIN_AMAX": out.min_amax, "POWER_OF_TWO": out.power_of_two}


def block_settings(source: Operand, out: Operand) -> dict[str, Any]:
    height, lanes = out.block
    if not height or not lanes or (height * lanes).bit_count() != 1:
        raise ValueError(f"the GPU encodes blocks whose sides are powers of two, not {out.block}")
    groups = max(1, 4096 // (height * lanes))
    return {"GROUPS": groups, "HEIGHT": height, "LANES": lanes, "num_warps": max(4, height * lanes // 2048)}


def row_settings(source: Operand, own_scale: bool) -> dict[str, Any]:
    columns = source.shape[1]
    width = min(max(triton.next_power_of_2(columns), 128), 2048)
    return chunked(source, width, max(1, width // 512))


def chunked(source: Operand, width: int, warps: int) -> dict[str, Any]:
    lanes = gcd(source.block.columns or 0, width)
    chunks = -(-source.shape[1] // width)
    return {"CHUNKS": chunks, "GROUPS": width // lanes, "LANES": lanes, "num_warps": warps}


def launch(kernel: Any, programs: int, source: Operand, *arguments: Any, **settings: Any) -> None:
    """Run a kernel on the current stream of the source's device."""
    device = source.values.device
    addressed = [
        item.view(_ADDRESSED_AS[item.dtype]) if isinstance(item, Tensor) and item.dtype in _ADDRESSED_AS else item
        for item in (source.values, source.scales, *arguments)
    ]
    with _launching, torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[(programs,)](
            *addressed,
            SOURCE_ROWS=source.block.rows or 0,
            SOURCE_COLUMNS=source.block.columns or 0,
            NATIVE=has_fp8_instructions(device),
            **settings,
        )


def start() -> None:
    """Load Triton's driver module, which it builds on first use. Raises if that cannot be done."""
    triton.runtime.driver.active.get_current_target()
