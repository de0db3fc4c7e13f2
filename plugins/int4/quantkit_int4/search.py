"""Choose each group's scale from a few candidates, and round. `reference` defines the result.

Each squared error is weighted by the square of its weight. With plain squared error, the search would clip the largest
weights, which matter most to the model.
"""

import torch
from torch import Tensor

from quantkit_int4.grouped import FACTORS, pack_columns, smallest_scale

_CHUNK_ELEMENTS = 1 << 17  # so that the search's temporaries stay in a core's cache


def encode(rows: Tensor, words: Tensor, scales: Tensor, symmetric: bool, importance: Tensor | None) -> Tensor:
    """Fill `words` with the packed codes and `scales` with the scales. Return each group's zero point as uint8."""
    groups = rows.view(*scales.shape, -1)
    steps, zeros = candidates(groups, scales.dtype, symmetric)
    if rows.is_cuda:
        from quantkit_int4.triton_kernel import choose
    else:
        choose = reference
    chosen = choose(groups, steps, zeros, importance, words)[None]
    scales.copy_(steps.gather(0, chosen)[0])
    return zeros.gather(0, chosen)[0].to(torch.uint8)


def candidates(groups: Tensor, dtype: torch.dtype, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Return scales that `dtype` holds exactly, and their zero points. Both are float32 [candidates, rows, groups]."""
    low, high = groups.amin(2).clamp_max_(0), groups.amax(2).clamp_min_(0)
    radius = high.maximum(-low) if symmetric else high / 2 - low / 2
    factors = torch.tensor([factor / 7.5 for factor in FACTORS]).to(groups.device, non_blocking=True)
    steps = (radius * factors[:, None, None]).clamp_min_(smallest_scale(dtype == torch.float16)).to(dtype).float()
    if symmetric:
        return steps, torch.full_like(steps, 8.0)
    return steps, (7.5 - (high / 2 + low / 2) / steps).round_().clamp_(0, 15)


def reference(groups: Tensor, steps: Tensor, zeros: Tensor, importance: Tensor | None, words: Tensor) -> Tensor:
    """Round each group into `words` with its best candidate, and return the indices. The first wins a tie."""
    chosen = torch.zeros_like(steps[0], dtype=torch.long)
    height = max(1, _CHUNK_ELEMENTS // groups[0].numel())
    for top in range(0, len(groups), height):
        rows = slice(top, top + height)
        step, zero = steps[:, rows, :, None], zeros[:, rows, :, None]
        values = groups[rows] * step[0].reciprocal()  # in units of the default scale, so that nothing overflows
        weights = values.square()
        if importance is not None:
            weights.mul_(importance.view(groups.shape[1:]))
        costs = []
        for ratio, offset in zip(step / step[0], zero, strict=True):
            rounded = (values * ratio.reciprocal()).round_().clamp_min_(-offset).clamp_max_(15 - offset)
            costs.append(rounded.mul_(ratio).sub_(values).square_().mul_(weights).sum(2))
        best = chosen[rows].copy_(torch.stack(costs, 2).argmin(2))[None, :, :, None]
        codes = (groups[rows] * step.gather(0, best)[0].reciprocal()).round_().add_(zero.gather(0, best)[0])
        words[rows] = pack_columns(codes.clamp_(0, 15).to(torch.uint8).flatten(1))
    return chosen
