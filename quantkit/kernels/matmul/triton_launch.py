"""Matmuls on a GPU: `torch._scaled_mm` where it applies, else a Triton kernel with fixed launch settings."""

from functools import cache
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit.kernels.matmul import triton_kernels
from quantkit.kernels.matmul.groups import Groups
from quantkit.kernels.operand import CHANNEL, MIN_INPUT_AMAX, TENSOR, Block, MatmulResult, Operand
from quantkit.kernels.scaled import triton_launch

_MIN_BLOCK_K = 32  # the inner dimension of one 8-bit tensor-core instruction
_LABELS = {
    torch.float8_e4m3fn: "fp8",
    torch.int8: "int8",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
}


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


def quantize_inputs(values: Tensor, out: Operand, static: Tensor | None) -> None:
    tokens, columns = out.shape
    group = min(out.block.columns or columns, columns)
    block_n = 1 << (group - 1).bit_length()
    block_m = max(1, 4096 // block_n)
    triton_launch.launch(
        triton_kernels.quantize_inputs,
        -(-tokens // block_m) * -(-columns // group),
        *map(triton_launch.as_pointer_type, (values, out.values, out.scales, static, tokens)),
        tokens if static is None else tokens // static.numel(),
        COLUMNS=columns,
        GROUP=group,
        MAX_CODE=out.max_code,
        MIN_AMAX=MIN_INPUT_AMAX,
        POWER_OF_TWO=out.power_of_two,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=min(block_m * block_n // 1024, 32),
    )


def matmul(inputs: Operand, weights: Operand, dtype: torch.dtype) -> MatmulResult | None:
    if inputs.values.dtype != weights.values.dtype:
        return None
    kind = "fp8" if inputs.values.is_floating_point() else "int8"
    if (values := torch_matmul(inputs, weights, dtype)) is not None:
        return MatmulResult(values, f"torch {kind}")
    if (values := triton_matmul(inputs, weights, dtype)) is not None:
        return MatmulResult(values, f"triton {kind}")
    return None


@cache
def _is_hopper(device: torch.device) -> bool:
    return triton_launch.has_fp8_instructions(device) and torch.cuda.get_device_capability(device)[0] == 9


@cache
def _has_block_scaling() -> bool:
    return tuple(map(int, str(torch.version.cuda).split(".")[:2])) >= (12, 9)


def torch_matmul(inputs: Operand, weights: Operand, dtype: torch.dtype) -> Tensor | None:
    """Use torch for FP8 on Hopper, else return None. Its INT8 matmul takes no scales, and would need another pass."""
    assert inputs.scales is not None and weights.scales is not None
    (tokens, columns), rows = inputs.shape, weights.shape[0]
    if not (inputs.values.is_floating_point() and dtype == torch.bfloat16 and _is_hopper(inputs.values.device)):
        return None
    if inputs.block == CHANNEL and weights.block in (CHANNEL, TENSOR):
        if rows % 16 or columns % 16:
            return None
        scales = inputs.scales.view(-1).view(tokens, 1), weights.scales.float().view(1, -1).expand(1, rows).contiguous()
    elif (inputs.block, weights.block) == (Block(1, 128), Block(128, 128)) and _has_block_scaling():
        if tokens % 4 or rows % 128 or columns % 512:  # cuBLAS reads both kinds of scale four at a time
            return None
        scales = inputs.scales, weights.scales.float().T
    else:
        return None
    return torch._scaled_mm(inputs.values, weights.values.T, *scales, out_dtype=dtype)


def _tile(inputs: Operand, weights: Operand) -> Tile:
    """Choose the tile, from a sweep on an H200. Small batches take narrow tiles, so that there are enough programs."""
    if inputs.shape[0] <= 64:
        return Tile(64, 32, 4, 4)
    if not inputs.values.is_floating_point():
        return Tile(128, 128, 8, 3)
    return Tile(128, 64, 4, 4) if (weights.block.columns or 128) < 128 else Tile(64, 128, 4, 3)


def _grouped_tile(weights: Operand, slots_per_expert: int) -> Tile:
    """Choose the tile, from a sweep on an H100. Other GPUs have too little shared memory for the widest."""
    if slots_per_expert <= 16 or weights.values.dtype == torch.float32:
        return Tile(64, 32, 4, 3)
    if not weights.values.is_floating_point() or weights.scales is None:
        return (
            Tile(128, 256, 8, 4)
            if _is_hopper(weights.values.device) and not weights.block.columns
            else Tile(128, 128, 8, 3)
        )
    return Tile(128, 64, 4, 4) if (weights.block.columns or 128) < 128 else Tile(64, 128, 4, 3)


def _block_k(inputs: Operand, weights: Operand) -> int:
    """Return the columns in one step: 128 bytes, or fewer if a scale changes sooner."""
    return gcd(128 // inputs.values.itemsize, inputs.block.columns or 0, weights.block.columns or 0)


def _launch(
    kernel: Any, programs: int, inputs: Operand, weights: Operand, tile: Tile, *others: Any, **more: int
) -> None:
    columns, operands = inputs.shape[1], (inputs.values, inputs.scales, weights.values, weights.scales)
    pointers = [triton_launch.as_pointer_type(each) for each in (*operands, *others)]
    if inputs.scales is None or triton_launch.has_fp8_instructions(inputs.values.device):
        pointers[0], pointers[2] = inputs.values, weights.values  # they must reach the tensor cores in their own type
    triton_launch.launch(
        kernel,
        programs,
        *pointers,
        COLUMNS=columns,
        GROUP=inputs.block.columns or columns,
        SCALE_ROWS=weights.block.rows or 1 << 30,
        SCALE_COLUMNS=weights.block.columns or columns,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=_block_k(inputs, weights),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **more,
    )


def triton_matmul(inputs: Operand, weights: Operand, dtype: torch.dtype) -> Tensor | None:
    if _block_k(inputs, weights) < _MIN_BLOCK_K:
        return None
    tokens, rows, tile = inputs.shape[0], weights.shape[0], _tile(inputs, weights)
    out = inputs.values.new_empty(tokens, rows, dtype=dtype)
    programs = -(-tokens // tile.block_m) * -(-rows // tile.block_n)
    _launch(triton_kernels.matmul, programs, inputs, weights, tile, out, tokens, rows)
    return out


def grouped_matmul(inputs: Operand, weights: Operand, groups: Groups, out: Tensor) -> str | None:
    if inputs.values.dtype != weights.values.dtype or _block_k(inputs, weights) < _MIN_BLOCK_K:
        return None
    (experts, rows), slots = weights.shape, out.shape[0]
    tile = _grouped_tile(weights, slots // experts)
    programs = (slots // tile.block_m + experts) * -(-rows // tile.block_n)
    others = out, groups.sources, groups.offsets, inputs.shape[0], experts, *out.stride()
    block_e = max(128, 1 << (experts - 1).bit_length())
    _launch(triton_kernels.grouped_matmul, programs, inputs, weights, tile, *others, ROWS=rows, BLOCK_E=block_e)
    return f"triton grouped {_LABELS[inputs.values.dtype]}"
