"""8-bit matmuls on a GPU: `torch._scaled_mm` where it applies, else a Triton kernel with fixed launch settings."""

from functools import cache
from math import gcd
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from quantkit.kernels.matmul import triton_kernels
from quantkit.kernels.operand import CHANNEL, MIN_INPUT_AMAX, TENSOR, Block, MatmulResult, Operand
from quantkit.kernels.scaled import triton_launch

_MIN_BLOCK_K = 32  # the inner dimension of one 8-bit tensor-core instruction


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


def quantize_inputs(values: Tensor, out: Operand, static: Tensor | None) -> None:
    tokens, columns = out.shape
    group = min(out.block.columns or columns, columns)
    block_n = triton.next_power_of_2(group)
    block_m = max(1, 4096 // block_n)
    triton_launch.launch(
        triton_kernels.quantize_inputs,
        triton.cdiv(tokens, block_m) * triton.cdiv(columns, group),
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


def triton_matmul(inputs: Operand, weights: Operand, dtype: torch.dtype) -> Tensor | None:
    (tokens, columns), rows = inputs.shape, weights.shape[0]
    block_k = gcd(128, inputs.block.columns or 0, weights.block.columns or 0)
    if block_k < _MIN_BLOCK_K:
        return None
    tile = _tile(inputs, weights)
    out = inputs.values.new_empty(tokens, rows, dtype=dtype)
    operands = [inputs.values, inputs.scales, weights.values, weights.scales, out]
    pointers = [triton_launch.as_pointer_type(each) for each in operands]
    if triton_launch.has_fp8_instructions(out.device):  # codes must reach the tensor cores in their own type
        pointers[0], pointers[2] = inputs.values, weights.values
    triton_launch.launch(
        triton_kernels.matmul,
        triton.cdiv(tokens, tile.block_m) * triton.cdiv(rows, tile.block_n),
        *pointers,
        tokens,
        rows,
        COLUMNS=columns,
        GROUP=inputs.block.columns or columns,
        SCALE_ROWS=weights.block.rows or 1 << 30,
        SCALE_COLUMNS=weights.block.columns or columns,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
