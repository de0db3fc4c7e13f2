"""The GPU backend. See `reference` for what each function computes."""

from typing import Any

import torch
from torch import Tensor

from quantkit.kernels.layers import triton_kernels
from quantkit.kernels.scaled import triton_launch

_TILE_ELEMENTS = 2048


def _launch(kernel: Any, out: Tensor, columns: int, *arguments: Any, whole_rows: bool = False, **more: int) -> Tensor:
    rows, block_n = out.numel() // out.shape[-1], 1 << (columns - 1).bit_length()
    block_n = block_n if whole_rows else min(block_n, 256)
    block_m = max(1, _TILE_ELEMENTS // block_n)
    triton_launch.launch(
        kernel,
        -(-rows // block_m) * -(-columns // block_n),
        *map(triton_launch.as_pointer_type, (out, *arguments, rows)),
        COLUMNS=columns,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=min(block_m * block_n // 512, 16),
        **more,
    )
    return out


def rms_norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    values = values.contiguous()
    out = torch.empty_like(values)
    return _launch(triton_kernels.rms_norm, out, values.shape[-1], values, weight, epsilon, whole_rows=True)


def rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    values = values.transpose(1, 2).contiguous()  # no copy: this is how a projection leaves them
    heads, width = values.shape[2:]
    arguments = values, cos.contiguous(), sin.contiguous(), heads, cos.numel() // width
    return _launch(triton_kernels.rotate, torch.empty_like(values), width // 2, *arguments).transpose(1, 2)


def swiglu(gate_up: Tensor) -> Tensor:
    rows, inner = gate_up.shape[0], gate_up.shape[1] // 2
    return _launch(triton_kernels.swiglu, gate_up.new_empty(rows, inner), inner, gate_up.contiguous())


def sum_experts(outputs: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), hidden = slots.shape, outputs.shape[1]
    arguments = outputs.contiguous(), slots.contiguous(), weights.contiguous()
    return _launch(triton_kernels.sum_experts, outputs.new_empty(tokens, hidden), hidden, *arguments, TOP_K=top_k)
