"""Linear layers: quantizing activations, the 8-bit scaled matmul, and the grouped matmul of a layer's experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from quantkit.kernels.matmul.groups import Groups
from quantkit.kernels.operand import MIN_INPUT_AMAX, Block, MatmulResult, Operand

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def quantize_inputs(
    values: Tensor, dtype: torch.dtype, group_size: int | None, power_of_two: bool, static: Tensor | None = None
) -> Operand:
    """Quantize contiguous [tokens, columns] to `dtype`, with a scale per token or per group of a token's columns.

    `static` gives contiguous float32 scales to use instead, each for an equal share of the tokens. A group that holds
    NaN or infinity gets a scale of NaN.
    """
    import torch

    if values.is_cuda:
        from quantkit.kernels.matmul.triton_launch import quantize_inputs
    else:
        from quantkit.kernels.matmul.reference import quantize_inputs

    block = Block(1, group_size)
    scales = values.new_empty(block.grid((values.shape[0], values.shape[1]))[::-1], dtype=torch.float32).T
    out = Operand(torch.empty_like(values, dtype=dtype), scales, block, power_of_two)
    quantize_inputs(values, out, static)
    return out


def window_scales(values: Tensor, windows: int, dtype: torch.dtype) -> Tensor:
    """Split the tokens into `windows` equal parts, and return a float32 per-tensor scale of `dtype` codes for each."""
    import torch

    absmax: Tensor = torch.linalg.vector_norm(values, torch.inf, dim=1).view(windows, -1).amax(1).float()
    return absmax.clamp_min(MIN_INPUT_AMAX) / Operand(values.new_empty(0, dtype=dtype)).max_code


def scaled_matmul(inputs: Operand, weights: Operand, dtype: torch.dtype) -> MatmulResult | None:
    """Compute inputs × weightsᵀ on the 8-bit codes. Return None on a CPU, or if no kernel takes these operands."""
    if not inputs.values.is_cuda:
        return None
    from quantkit.kernels.matmul import triton_launch

    return triton_launch.matmul(inputs, weights, dtype)


def grouped_matmul(inputs: Operand, weights: Operand, groups: Groups, out: Tensor) -> str | None:
    """On a GPU, multiply each group of slots by its expert, into `out` [slots, rows], which may be strided.

    The values and scales of `weights` have a leading axis for the experts. The operands are both 8-bit codes, or both
    floats. Return the kernel's name, or None if no kernel takes these operands.
    """
    from quantkit.kernels.matmul import triton_launch

    return triton_launch.grouped_matmul(inputs, weights, groups, out)
