"""The inner loop of error feedback: rounding a run of columns one after another, for all rows at once."""

import torch
from torch import Tensor

COLUMNS = 64
"""In a run. Errors pass from one run to the next in a matrix product."""


def round_run(aims: Tensor, weights: Tensor, steps: Tensor, carry: Tensor, levels: Tensor, indices: Tensor) -> None:
    """All but the last two are float32, and all but `carry` and `levels` contiguous [columns of the run, rows].

    For each column k in turn, `indices[k]` gets the level nearest to aims[k] / steps[k], the lower of two that tie.
    `weights[k]` becomes its error, weight − step × level, and `carry[j, k]` times that is added to each later aim.
    """
    edges = (levels[1:] + levels[:-1]) / 2
    if aims.is_cuda:
        from quantkit.kernels.gptq.triton_kernel import launch

        launch(aims, weights, steps, carry, levels, edges, indices)
    else:
        twin(aims, weights, steps, carry, levels, edges, indices)


def twin(
    aims: Tensor, weights: Tensor, steps: Tensor, carry: Tensor, levels: Tensor, edges: Tensor, indices: Tensor
) -> None:
    inverses = torch.where(steps == 0, 0.0, steps.reciprocal())
    for k, (aim, weight, step, inverse, index) in enumerate(zip(aims, weights, steps, inverses, indices, strict=True)):
        nearest = torch.bucketize(aim.addmv_(weights[:k].T, carry[k, :k]).mul_(inverse), edges, out_int32=True)
        weight.addcmul_(levels.index_select(0, nearest), step, value=-1)
        index.copy_(nearest)
