"""8-bit linear layers: quantizing activations, and the scaled matmul."""

from __future__ import annotations

from typing import TYPE_CHECKING

from quantkit.kernels.operand import MIN_INPUT_AMAX, Block, MatmulResult, Operand

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def quantize_inputs(
    values: Tensor, dtype: torch.dtype, group_size: int | None, power_of_two: bool, given: Tensor | None = None
) -> Operand:
    """Contiguous [tokens, columns] as codes of `dtype`, with a scale per token or per group of its columns.

    Float32 scales that are `given` each serve an equal run of the tokens. A group that holds NaN or infinity gets
    a scale of NaN.
    """
    import torch

    if values.is_cuda:
        from quantkit.kernels.matmul.triton_launch import quantize_inputs
    else:
        from quantkit.kernels.matmul.reference import quantize_inputs

    block = Block(1, group_size)
    scales = values.new_empty(block.grid((values.shape[0], values.shape[1]))[::-1], dtype=torch.float32).T
    out = Operand(torch.empty_like(values, dtype=dtype), scales, block, power_of_two)
    quantize_inputs(values, out, given)
    return out


def window_scales(values: Tensor, windows: int, dtype: torch.dtype) -> Tensor:
    """For each of so many equal runs of tokens, the one float32 scale that covers it with codes of `dtype`."""
    import torch

    largest: Tensor = torch.linalg.vector_norm(values, torch.inf, dim=1).view(windows, -1).amax(1).float()
    return largest.clamp_min(MIN_INPUT_AMAX) / Operand(values.new_empty(0, dtype=dtype)).max_code


def scaled_matmul(inputs: Operand, weights: Operand, dtype: torch.dtype) -> MatmulResult | None:
    """inputs × weightsᵀ from the codes themselves. None on a CPU, and for pairs that no kernel takes."""
    if not inputs.values.is_cuda:
        return None
    from quantkit.kernels.matmul import triton_launch

    return triton_launch.matmul(inputs, weights, dtype)
