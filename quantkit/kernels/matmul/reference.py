"""The reference implementations, which define the results. That of activation quantization is also the CPU path.

The reference for the plain matmul is a float32 matmul of the decoded operands.
"""

from itertools import pairwise

import torch
from torch import Tensor

from quantkit.kernels.matmul.groups import Groups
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


def grouped_matmul(inputs: Operand, weights: Operand, groups: Groups, out: Tensor) -> None:
    floats = reference.decode(inputs)[slice(None) if groups.sources is None else groups.sources]
    for expert, (start, stop) in enumerate(pairwise(groups.offsets.tolist())):
        scales = None if weights.scales is None else weights.scales[expert]
        matrix = reference.decode(weights._replace(values=weights.values[expert], scales=scales))
        out[start:stop] = floats[start:stop] @ matrix.T
