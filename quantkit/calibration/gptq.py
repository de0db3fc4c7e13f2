"""GPTQ: round each column of a weight so as to compensate for the rounding errors of the columns before it.

Factor the Hessian XᵀX as H = (I + U) D (I + U)ᵀ, with U strictly upper triangular. The squared error of the layer's
output is then Σₖ Dₖ ‖eₖ + Σⱼ eⱼ Uⱼₖ‖², where eₖ is column k of the weight's error. Each term is smallest if
column k is rounded from wₖ + Σⱼ eⱼ Uⱼₖ. This form takes one Cholesky factorization, and no inverse of the Hessian.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.core.encoding import Band, Lattice, Statistics
from quantkit.kernels import gptq as kernels
from quantkit.kernels.gptq.reference import BLOCK_SIZE

_MIN_DAMPING = 0.1
_DAMPING_PER_COLUMN = 2.0
"""Extra damping, multiplied by columns / tokens: correlations estimated from few tokens are mostly noise."""
_DIAGONAL_FLOOR = 0.05
"""Added to the Hessian's diagonal, as a fraction of its mean, since other text may use channels that were near zero."""
_CHUNKS = 16


class GptqPlan(NamedTuple):
    order: Tensor
    """Act-order: the column indices, sorted by descending Hessian diagonal."""
    propagation: Tensor
    """Uᵀ in act-order. Row k holds the share of each earlier column's error that is added to column k."""
    costs: Tensor
    """D in act-order: the output error that one unit of squared rounding error in each column causes."""
    importance: Tensor
    """Each column's weight in the scale search: √(D × H's diagonal), in the original order, with a mean of 1."""


def plan_gptq(hessian: Tensor, tokens: int) -> GptqPlan:
    """Damp the Hessian XᵀX, sort it into act-order, and factorize it. `hessian` is overwritten."""
    diagonal = hessian.diagonal()
    mean = diagonal.mean().clamp_min(torch.finfo(torch.float32).tiny)
    order = diagonal.argsort(descending=True, stable=True)
    rms = (diagonal / mean + _DIAGONAL_FLOOR).sqrt()
    hessian.div_(mean).div_(rms).div_(rms[:, None])
    diagonal.fill_(1 + _MIN_DAMPING + _DAMPING_PER_COLUMN * len(hessian) / tokens)
    reverse_order = order.flip(0)
    torch.index_select(hessian[reverse_order], 1, reverse_order, out=hessian)
    upper = torch.linalg.cholesky(hessian).flip(0, 1).mul_(rms[order, None])
    roots = upper.diagonal().clone()
    importance = roots[order.argsort()] * rms
    propagation = upper.div_(roots).T.contiguous().tril_(-1)
    return GptqPlan(order, propagation, roots.square(), importance / importance.mean())


def encode_with_gptq(values: Tensor, out: Band, statistics: Statistics, plan: GptqPlan, transposed: bool) -> None:
    """Encode float32 `values` into `out`. The input channels are the columns, or the rows if `transposed`."""
    importance = plan.importance[:, None] if transposed else plan.importance
    statistics = replace(statistics, importance=out.encoding.stored_importance(importance.expand_as(values)))
    if lattice := out.encoding.lattice(values, out, statistics):
        _round_by_column(values, lattice, plan, transposed)
    else:
        _encode_by_chunk(values, out, statistics, plan, transposed)


def _to_act_order(matrix: Tensor, plan: GptqPlan, transposed: bool) -> Tensor:
    """Return the matrix with one row for each input channel, in act-order."""
    return (matrix if transposed else matrix.T).contiguous()[plan.order]


def _from_act_order(matrix: Tensor, plan: GptqPlan, transposed: bool) -> Tensor:
    restored = matrix[plan.order.argsort()]
    return restored if transposed else restored.T.contiguous()


def _round_by_column(values: Tensor, lattice: Lattice, plan: GptqPlan, transposed: bool) -> None:
    errors, steps = (_to_act_order(each, plan, transposed) for each in (values, lattice.steps))
    if lattice.offsets is not None:  # adding the offsets to the weights leaves the rounding errors unchanged
        errors += _to_act_order(lattice.offsets, plan, transposed)
    indices = torch.empty_like(errors, dtype=torch.uint8)
    for start in range(0, len(errors), BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        targets = torch.addmm(errors[block], plan.propagation[block, :start], errors[:start])
        within_block = plan.propagation[block, block]
        kernels.quantize_block(targets, errors[block], steps[block], within_block, lattice.levels, indices[block])
    lattice.store(_from_act_order(indices, plan, transposed))


def _encode_by_chunk(values: Tensor, out: Band, statistics: Statistics, plan: GptqPlan, transposed: bool) -> None:
    """Approximate GPTQ for an encoding without a lattice. Errors propagate between chunks of columns, not within them.

    Changing later columns may change the scales of earlier ones, so the result is kept only if it beats plain rounding.
    """
    weights = _to_act_order(values, plan, transposed)

    def encode_errors(targets: Tensor) -> Tensor:
        out.encoding.encode(_from_act_order(targets, plan, transposed), out, statistics)
        return weights - _to_act_order(out.decode(), plan, transposed)

    def cost(errors: Tensor) -> Tensor:
        return torch.addmm(errors, plan.propagation, errors).square_().sum(1).dot(plan.costs)

    targets, width = weights.clone(), -(-len(weights) // _CHUNKS)
    plain_cost = cost(errors := encode_errors(targets))
    for start in range(width, len(weights), width):
        block = slice(start, start + width)
        propagated = plan.propagation[block, :start] @ errors[:start]
        within_block = plan.propagation[block, block]
        targets[block] += torch.linalg.solve_triangular(within_block, propagated, upper=False, unitriangular=True)
        errors = encode_errors(targets)
    if not cost(errors) < plain_cost:
        encode_errors(weights)
