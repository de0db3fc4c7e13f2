"""The inner loop of GPTQ in plain torch. It defines the result, and it is the CPU path."""

import torch
from torch import Tensor

COLUMNS = 64
"""In a run. Errors pass from one run to the next in a matrix product."""


def round_columns(
    aims: Tensor, weights: Tensor, steps: Tensor, carry: Tensor, levels: Tensor, edges: Tensor, indices: Tensor
) -> None:
    inverses = torch.where(steps == 0, 0.0, steps.reciprocal())
    for k, (aim, weight, step, inverse, index) in enumerate(zip(aims, weights, steps, inverses, indices, strict=True)):
        nearest = torch.bucketize(aim.addmv_(weights[:k].T, carry[k, :k]).mul_(inverse), edges, out_int32=True)
        weight.addcmul_(levels.index_select(0, nearest), step, value=-1)
        index.copy_(nearest)
