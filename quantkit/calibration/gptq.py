"""Error feedback, as in GPTQ: each column is rounded so as to make up for the errors of those before it.

With the inputs' covariance H = (I + U) D (I + U)ᵀ and U strictly upper triangular, the squared error of the layer's
output is Σₖ Dₖ ‖eₖ + Σⱼ eⱼ Uⱼₖ‖² over the columns e of the weights' error. Each term is least if column k is rounded
from wₖ + Σⱼ eⱼ Uⱼₖ. That takes one Cholesky factorization and no inverse.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.core.encoding import Band, Lattice, Statistics
from quantkit.kernels import gptq as kernels
from quantkit.kernels.gptq.reference import COLUMNS

_LEAST_DAMPING = 0.1
_DAMPING_PER_COLUMN = 2.0
"""Times columns per token. Correlations that few tokens suggest are mostly chance, and are shrunk towards zero."""
_QUIET = 0.05
"""Of the mean square input, added to each column's: one that this text leaves quiet may be loud in another."""
_CHUNKS = 16


class GptqPlan(NamedTuple):
    order: Tensor
    """The columns, those with the largest inputs first."""
    carry: Tensor
    """Uᵀ, in that order: row k holds what column k takes over of each earlier column's error."""
    costs: Tensor
    """D, in that order: what a unit of squared rounding error in each column costs."""
    importance: Tensor
    """For the choice of scales, in the columns' own order: between D and the mean square input, with a mean of 1."""


def plan_gptq(products: Tensor, tokens: int) -> GptqPlan:
    """From XᵀX, which is overwritten."""
    diagonal = products.diagonal()
    mean = diagonal.mean().clamp_min(torch.finfo(torch.float32).tiny)
    order = diagonal.argsort(descending=True, stable=True)
    sizes = (diagonal / mean + _QUIET).sqrt()
    products.div_(mean).div_(sizes).div_(sizes[:, None])
    diagonal.fill_(1 + _LEAST_DAMPING + _DAMPING_PER_COLUMN * len(products) / tokens)
    backwards = order.flip(0)
    torch.index_select(products[backwards], 1, backwards, out=products)
    upper = torch.linalg.cholesky(products).flip(0, 1).mul_(sizes[order, None])
    roots = upper.diagonal().clone()
    importance = roots[order.argsort()] * sizes
    carry = upper.div_(roots).T.contiguous().tril_(-1)
    return GptqPlan(order, carry, roots.square(), importance / importance.mean())


def encode_with_gptq(values: Tensor, out: Band, statistics: Statistics, feedback: GptqPlan, flipped: bool) -> None:
    """Fill `out` from float32 `values`, whose columns meet the inputs, or whose rows do if `flipped`."""
    importance = feedback.importance[:, None] if flipped else feedback.importance
    statistics = replace(statistics, importance=out.encoding.stored_importance(importance.expand_as(values)))
    if lattice := out.encoding.lattice(values, out, statistics):
        _round_by_column(values, lattice, feedback, flipped)
    else:
        _encode_by_chunk(values, out, statistics, feedback, flipped)


def _in_order(matrix: Tensor, feedback: GptqPlan, flipped: bool) -> Tensor:
    """A row for each input."""
    return (matrix if flipped else matrix.T).contiguous()[feedback.order]


def _as_given(matrix: Tensor, feedback: GptqPlan, flipped: bool) -> Tensor:
    restored = matrix[feedback.order.argsort()]
    return restored if flipped else restored.T.contiguous()


def _round_by_column(values: Tensor, lattice: Lattice, feedback: GptqPlan, flipped: bool) -> None:
    errors, steps = (_in_order(each, feedback, flipped) for each in (values, lattice.steps))
    if lattice.offsets is not None:  # the error is the same if they move to the other side
        errors += _in_order(lattice.offsets, feedback, flipped)
    indices = torch.empty_like(errors, dtype=torch.uint8)
    for start in range(0, len(errors), COLUMNS):
        run = slice(start, start + COLUMNS)
        aims = torch.addmm(errors[run], feedback.carry[run, :start], errors[:start])
        kernels.round_run(aims, errors[run], steps[run], feedback.carry[run, run], lattice.levels, indices[run])
    lattice.store(_as_given(indices, feedback, flipped))


def _encode_by_chunk(values: Tensor, out: Band, statistics: Statistics, feedback: GptqPlan, flipped: bool) -> None:
    """For an encoding that offers only `encode` and `decode`. Errors pass between chunks of columns, not within them.

    Moving later columns may move the scales of earlier ones, so the result stands only if it beats plain rounding.
    """
    weights = _in_order(values, feedback, flipped)

    def errors_from(aims: Tensor) -> Tensor:
        out.encoding.encode(_as_given(aims, feedback, flipped), out, statistics)
        return weights - _in_order(out.decode(), feedback, flipped)

    def cost(errors: Tensor) -> Tensor:
        return torch.addmm(errors, feedback.carry, errors).square_().sum(1).dot(feedback.costs)

    aims, width = weights.clone(), -(-len(weights) // _CHUNKS)
    plain_cost = cost(errors := errors_from(aims))
    for start in range(width, len(weights), width):
        run = slice(start, start + width)
        carried = feedback.carry[run, :start] @ errors[:start]
        aims[run] += torch.linalg.solve_triangular(feedback.carry[run, run], carried, upper=False, unitriangular=True)
        errors = errors_from(aims)
    if not cost(errors) < plain_cost:
        errors_from(weights)
