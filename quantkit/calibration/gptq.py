"""GPTQ: round each column of a weight so as to compensate for the rounding errors of the columns before it.

Factor the Hessian XᵀX as H = (I + U) D (I + U)ᵀ, with U strictly upper triangular. The squared error of the layer's
output is then Σₖ Dₖ ‖eₖ + Σⱼ eⱼ Uⱼₖ‖², where eₖ is column k of the weight's error. Each term is smallest if
column k is rounded from wₖ + Σⱼ eⱼ Uⱼₖ. This form takes one Cholesky factorization, and no inverse of the Hessian.

A codebook rounds a strip of neighbouring columns at once. The factorization is then by blocks (QuIP#'s BlockLDLQ): U is
zero within a strip, and D has a block for each strip, whose diagonal weights the search of the codebook.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.core.encoding import Band, Lattice, Statistics, Strips
from quantkit.kernels import gptq as kernels
from quantkit.kernels.gptq.reference import BLOCK_SIZE

_MIN_DAMPING = 0.05
_DAMPING_PER_COLUMN = 0.5
"""Extra damping, multiplied by columns / tokens: correlations estimated from few tokens are mostly noise."""
_PRIOR_TOKENS, _PRIOR_SHARES = 8192, (0.1, 0.5)
"""Other text may use channels that were near zero. So the diagonal gains what this many tokens would add to its median,
within these shares of the median. The mean would not do: one massive activation can raise it a thousandfold."""
_QEP_STRENGTH = 0.7
"""The share of QEP's correction that is applied. The whole of it overfits."""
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
    correction: Tensor | None = None
    """QEP's correction: the weights W are replaced by W + W × correction before they are rounded."""
    width: int = 1
    """The columns in a strip, which stay together in `order`."""


def plan_gptq(
    hessian: Tensor, tokens: int, drift: Tensor | None = None, dtype: torch.dtype = torch.float32, width: int = 1
) -> GptqPlan:
    """Damp the Hessian XᵀX, sort it into act-order, and factorize it. `hessian` is overwritten.

    `drift` is QEP's (X − X̂)ᵀX̂. The errors will be propagated by matmuls in `dtype`.
    """
    diagonal = hessian.diagonal()
    median = diagonal.where(diagonal > 0, torch.nan).nanmedian().nan_to_num(1.0)
    width = 1 if len(hessian) % width else width
    strips = diagonal.view(-1, width).sum(1).argsort(descending=True, stable=True)
    order = (strips[:, None] * width + torch.arange(width, device=strips.device)).flatten()
    least, most = _PRIOR_SHARES
    rms = (diagonal / median + min(max(_PRIOR_TOKENS / tokens, least), most)).sqrt()
    norms = rms * median.sqrt()
    hessian.div_(norms).div_(norms[:, None])
    diagonal.fill_(1 + _MIN_DAMPING + _DAMPING_PER_COLUMN * len(hessian) / tokens)
    correction = None
    if drift is not None:
        correction = torch.linalg.solve(hessian, drift / norms, left=False).mul_(_QEP_STRENGTH / norms)
    reverse_order = order.flip(0)
    # Two buffers take turns, since fresh memory of this size costs a CPU as much as the factorization.
    other = hessian[reverse_order]
    torch.index_select(other, 1, reverse_order, out=hessian)
    torch.linalg.cholesky(hessian.T, out=other.T)
    roots = other.mul_(rms[reverse_order]).diagonal().clone()
    importance = roots[reverse_order.argsort()] * rms
    factor, costs = other.div_(roots[:, None]), roots.square()
    if width > 1:
        factor, costs = _by_strips(factor, costs, width, out=hessian)
    propagation = factor.to(dtype).flip(0, 1).tril_(-1)
    return GptqPlan(order, propagation, costs.flip(0), importance / importance.mean(), correction, width)


def _by_strips(factor: Tensor, costs: Tensor, width: int, out: Tensor) -> tuple[Tensor, Tensor]:
    """Move the diagonal blocks of the unit upper triangular `factor` into D. Return the rest, and D's diagonal."""
    rows = factor.view(-1, width, len(factor))
    blocks = rows.view(len(rows), width, -1, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    identity = torch.eye(width, device=factor.device)
    inverses = torch.linalg.solve_triangular(blocks, identity, upper=True, unitriangular=True)
    torch.bmm(inverses, rows, out=out.view(rows.shape))
    return out, (blocks.square() * costs.view(-1, width, 1)).sum(1).flatten()


def encode_with_gptq(values: Tensor, out: Band, statistics: Statistics, plan: GptqPlan, transposed: bool) -> None:
    """Encode float32 `values` into `out`. The input channels are the columns, or the rows if `transposed`."""
    if plan.correction is not None:
        values = values + (plan.correction.T @ values if transposed else values @ plan.correction)
        if statistics.amax is not None:  # a scale for the whole weight has been chosen already
            values.clamp_(-statistics.amax, statistics.amax)
    importance = plan.importance[:, None] if transposed else plan.importance
    statistics = replace(statistics, importance=out.encoding.stored_importance(importance.expand_as(values)))
    if plan.width > 1:
        channels = torch.arange(len(plan.order), dtype=torch.int32, device=values.device)
        channels = (channels[:, None] if transposed else channels).expand_as(values)
        if _round_by_strip(out.encoding.strips(values, channels, out, statistics), plan):
            return
    if lattice := out.encoding.lattice(values, out, statistics):
        _round_by_column(values, lattice, plan, transposed)
    else:
        _encode_by_chunk(values, out, statistics, plan, transposed)


def _to_act_order(matrix: Tensor, plan: GptqPlan, transposed: bool) -> Tensor:
    """Return the matrix with one row for each input channel, in act-order."""
    return (matrix if transposed else matrix.T).index_select(0, plan.order).contiguous()


def _from_act_order(matrix: Tensor, plan: GptqPlan, transposed: bool) -> Tensor:
    restored = matrix[plan.order.argsort()]
    return restored if transposed else restored.T.contiguous()


def _round_by_column(values: Tensor, lattice: Lattice, plan: GptqPlan, transposed: bool) -> None:
    errors, steps = (_to_act_order(each, plan, transposed) for each in (values, lattice.steps))
    if lattice.offsets is not None:  # adding the offsets to the weights leaves the rounding errors unchanged
        errors += _to_act_order(lattice.offsets, plan, transposed)
    indices = torch.empty_like(errors, dtype=torch.uint8)
    propagated = (
        errors if plan.propagation.dtype == errors.dtype else torch.empty_like(errors, dtype=plan.propagation.dtype)
    )
    for start in range(0, len(errors), BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        targets = errors[block] + plan.propagation[block, :start] @ propagated[:start]
        within_block = plan.propagation[block, block].float()
        kernels.quantize_block(targets, errors[block], steps[block], within_block, lattice.levels, indices[block])
        propagated[block] = errors[block]
    lattice.store(_from_act_order(indices, plan, transposed))


def _round_by_strip(strips: Strips, plan: GptqPlan) -> bool:
    """Return False, and round nothing, unless each stored strip holds the channels of one of the plan's strips."""
    channels, width = strips.channels, plan.width
    if channels.shape[1] != len(plan.order) or not (channels[0] == channels[-1]).all():
        return False
    columns = channels[0].argsort()[plan.order].view(-1, width)
    if not (columns == columns[:, :1] // width * width + torch.arange(width, device=columns.device)).all():
        return False
    weights = strips.values.index_select(1, columns.flatten())
    errors = torch.empty_like(weights, dtype=plan.propagation.dtype)
    for index, number in enumerate((columns[:, 0] // width).tolist()):
        strip = slice(start := index * width, start + width)
        targets = weights[:, strip] + errors[:, :start] @ plan.propagation[strip, :start].T
        torch.sub(weights[:, strip], strips.round(number, targets, plan.costs[strip]), out=errors[:, strip])
    strips.store()
    return True


def _encode_by_chunk(values: Tensor, out: Band, statistics: Statistics, plan: GptqPlan, transposed: bool) -> None:
    """Approximate GPTQ for an encoding without a lattice. Errors propagate between chunks of columns, not within them.

    Changing later columns may change the scales of earlier ones, so the result is kept only if it beats plain rounding.
    """
    weights, propagation = _to_act_order(values, plan, transposed), plan.propagation.float()

    def encode_errors(targets: Tensor) -> Tensor:
        out.encoding.encode(_from_act_order(targets, plan, transposed), out, statistics)
        return weights - _to_act_order(out.decode(), plan, transposed)

    def cost(errors: Tensor) -> Tensor:
        return torch.addmm(errors, propagation, errors).square_().sum(1).dot(plan.costs)

    targets, width = weights.clone(), -(-len(weights) // _CHUNKS)
    plain_cost = cost(errors := encode_errors(targets))
    for start in range(width, len(weights), width):
        block = slice(start, start + width)
        propagated = propagation[block, :start] @ errors[:start]
        within_block = propagation[block, block]
        targets[block] += torch.linalg.solve_triangular(within_block, propagated, upper=False, unitriangular=True)
        errors = encode_errors(targets)
    if not cost(errors) < plain_cost:
        encode_errors(weights)
