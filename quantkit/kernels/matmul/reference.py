"""The reference implementation of activation quantization. It defines the result, and it is the CPU path.

The reference for the matmul itself is a float32 matmul of the decoded operands.
"""

import torch
from torch import Tensor

from quantkit.kernels.operand import MIN_INPUT_AMAX, Operand
from quantkit.kernels.scaled import reference


def quantize_inputs(values: Tensor, out: Operand, static: Tensor | None) -> None:
    assert out.scales is not None
    values = values.float()
    absmax = reference.block_max(values.abs(), 1, out.block.columns)
    if static is None:
        scales = reference.round_scales(absmax.clamp_min(MIN_INPUT_AMAX) / absmax.new_tensor(out.max_code), out)
    else:
        scales = static.reshape(-1).repeat_interleave(len(values) // static.numel())[:, None].expand_as(absmax)
    quotients = reference.multiply(values, scales.reciprocal(), out.block, torch.empty_like(values))
    quotients.clamp_(-out.max_code, out.max_code)
    out.values.copy_(quotients if out.values.is_floating_point() else quotients.round_())
    out.scales.copy_(scales + absmax * 0.0)
