"""Choose one type for each unit, with the least total cost in a budget of bytes: the multiple-choice knapsack."""

from collections.abc import Sequence

import numpy as np

from quantkit.core.units import Costs, Unit

_STATES = 4096
"""The most partial choices that are kept. They are spread evenly over the budget, and their sizes stay exact."""
_UNMEASURED_QUANTILE = 0.9
"""A unit that was not measured is taken to be as sensitive, for each weight, as this quantile of the others."""


def bytes_of(units: Sequence[Unit], types: Sequence[str]) -> int:
    return sum(unit.candidates[type].nbytes for unit, type in zip(units, types, strict=True))


def with_estimates(units: Sequence[Unit], measured: Sequence[Costs | None]) -> list[Costs]:
    """Fill in the costs that were not measured, on the rule that each bit quarters the squared error."""

    def estimate(unit: Unit, scale: float) -> Costs:
        return {
            type: 0.0 if is_exact else scale * unit.parameters * 4 ** (-8 * nbytes / unit.parameters)
            for type, (_, nbytes, is_exact) in unit.candidates.items()
        }

    pairs = list(zip(units, measured, strict=True))
    scales = [
        max(costs.values()) / max(estimate(unit, 1).values()) for unit, costs in pairs if costs and any(costs.values())
    ]
    scale = float(np.quantile(scales, _UNMEASURED_QUANTILE)) if scales else 1.0
    return [costs or estimate(unit, scale) for unit, costs in pairs]


def best_types(units: Sequence[Unit], costs: Sequence[Costs], budget_bytes: int) -> list[str]:
    """Extend the Pareto front of (bytes, cost) one unit at a time. The smallest types always count as fitting."""
    spare = max(budget_bytes - bytes_of(units, [unit.smallest_type for unit in units]), 0)
    sizes, totals, steps = np.zeros(1, np.int64), np.zeros(1), []
    # Small units come first: once large ones have widened the buckets, a small one's upgrades would be pruned.
    order = sorted(range(len(units)), key=lambda index: units[index].candidates[units[index].largest_type].nbytes)
    for unit, cost in ((units[index], costs[index]) for index in order):
        extra = np.array([candidate.nbytes for candidate in unit.candidates.values()])
        sizes = np.add.outer(extra - extra.min(), sizes).ravel()
        totals = np.add.outer([cost[type] for type in unit.candidates], totals).ravel()
        kept = np.lexsort((totals, sizes))[: np.count_nonzero(sizes <= spare)]
        kept = kept[np.r_[True, totals[kept[1:]] < np.minimum.accumulate(totals[kept])[:-1]]]
        if len(kept) > _STATES:  # the first of each bucket, since the last would drift past the best choice's size
            buckets = sizes[kept] * _STATES // (sizes[kept[-1]] + 1)
            kept = kept[np.r_[True, np.diff(buckets) > 0] | (kept == kept[-1])]
        steps.append(np.divmod(kept.astype(np.int32), len(sizes) // len(extra)))
        sizes, totals = sizes[kept], totals[kept]
    state, types = len(sizes) - 1, [""] * len(units)
    for index, (choices, parents) in zip(reversed(order), reversed(steps), strict=True):
        types[index], state = list(units[index].candidates)[choices[state]], parents[state]
    return types
