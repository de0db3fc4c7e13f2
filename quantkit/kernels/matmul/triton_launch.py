"""8-bit matrix products on a GPU: torch's where they fit, else Triton's with fixed launch settings."""

from functools import cache
from math import gcd
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from quantkit.kernels.matmul import triton_kernels
from quantkit.kernels.operand import CHANNEL, MIN_INPUT_AMAX, TENSOR, Block, MatmulResult, Operand
from quantkit.kernels.scaled import triton_launch

_SHALLOWEST = 32  # the inner dimension of one 8-bit tensor-core instruction


class Tile(NamedTuple):
    height: int
    width: int
    warps: int
    stages: int


def quantize_inputs(values: Tensor, out: Operand, given: Tensor | None) -> None:
    tokens, columns = out.shape
    group = min(out.block.columns or columns, columns)
    width = triton.next_power_of_2(group)
    height = max(1, 4096 // width)
    triton_launch.launch(
        triton_kernels.quantize_inputs,
        triton.cdiv(tokens, height) * triton.cdiv(columns, group),
        *map(triton_launch.addressed, (values, out.values, out.scales, given, tokens)),
        tokens if given is None else tokens // given.numel(),
        COLUMNS=columns,
        GROUP=group,
        MAX_CODE=out.max_code,
        MIN_AMAX=MIN_INPUT_AMAX,
        POWER_OF_TWO=out.power_of_two,
        HEIGHT=height,
        WIDTH=width,
        num_warps=min(height * width // 1024, 32),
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
    """FP8 on Hopper. torch's INT8 product takes no scales, and scaling its int32 result costs another pass."""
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
    """The best of a sweep on an H200. A few tokens take narrow tiles, so that the weights fill the chip."""
    if inputs.shape[0] <= 64:
        return Tile(64, 32, 4, 4)
    if not inputs.values.is_floating_point():
        return Tile(128, 128, 8, 3)
    return Tile(128, 64, 4, 4) if (weights.block.columns or 128) < 128 else Tile(64, 128, 4, 3)


def triton_matmul(inputs: Operand, weights: Operand, dtype: torch.dtype) -> Tensor | None:
    (tokens, columns), rows = inputs.shape, weights.shape[0]
    depth = gcd(128, inputs.block.columns or 0, weights.block.columns or 0)
    if depth < _SHALLOWEST:
        return None
    tile = _tile(inputs, weights)
    out = inputs.values.new_empty(tokens, rows, dtype=dtype)
    operands = [inputs.values, inputs.scales, weights.values, weights.scales, out]
    pointers = [triton_launch.addressed(each) for each in operands]
    if triton_launch.has_fp8_instructions(out.device):  # codes must reach the tensor cores in their own type
        pointers[0], pointers[2] = inputs.values, weights.values
    triton_launch.launch(
        triton_kernels.matmul,
        triton.cdiv(tokens, tile.height) * triton.cdiv(rows, tile.width),
        *pointers,
        tokens,
        rows,
        COLUMNS=columns,
        GROUP=inputs.block.columns or columns,
        BLOCK_ROWS=weights.block.rows or 1 << 30,
        BLOCK_COLUMNS=weights.block.columns or columns,
        HEIGHT=tile.height,
        WIDTH=tile.width,
        DEPTH=depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
