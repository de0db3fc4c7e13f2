"""A layer's inputs quantized in plain torch. This defines the result, and it is the CPU path.

The reference for the product itself is the float32 product of the decoded operands.
"""

import torch
from torch import Tensor

from quantkit.kernels.operand import MIN_INPUT_AMAX, Operand
from quantkit.kernels.scaled import reference


def quantize_inputs(values: Tensor, out: Operand, given: Tensor | None) -> None:
    assert out.scales is not None
    values = values.float()
    largest = reference.block_max(values.abs(), 1, out.block.columns)
    if given is None:
        scales = reference.round_scales(largest.clamp_min(MIN_INPUT_AMAX) / largest.new_tensor(out.max_code), out)
    else:
        scales = given.reshape(-1).repeat_interleave(len(values) // given.numel())[:, None].expand_as(largest)
    quotients = reference.multiply(values, scales.reciprocal(), out.block, torch.empty_like(values))
    quotients.clamp_(-out.max_code, out.max_code)
    out.values.copy_(quotients if out.values.is_floating_point() else quotients.round_())
    out.scales.copy_(scales + largest * 0.0)
