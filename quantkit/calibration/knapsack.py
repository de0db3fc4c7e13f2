"""Choose one type for each unit, with the least total cost in a budget of bytes: the multiple-choice knapsack."""

from collections.abc import Sequence

import numpy as np

from quantkit.core.units import Costs, Unit

_STATES = 4096
"""The most partial choices that are kept. They are spread evenly over the budget, and their sizes stay exact."""
_SEARCHED_UNITS = 1024
"""The most units that are searched. With more, one unit's upgrade would be lost between two of the partial choices."""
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
    """The smallest types always count as fitting."""
    types = _clear_choices(units, costs, budget_bytes) if len(units) > _SEARCHED_UNITS else {}
    budget_bytes -= sum(units[index].candidates[type].nbytes for index, type in types.items())
    rest = [index for index in range(len(units)) if index not in types]
    found = _search([units[index] for index in rest], [costs[index] for index in rest], budget_bytes)
    types.update(zip(rest, found, strict=True))
    return [types[index] for index in range(len(units))]


def _clear_choices(units: Sequence[Unit], costs: Sequence[Costs], budget_bytes: int) -> dict[int, str]:
    """Find the price of a byte at which the types of least cost + price × bytes fit: the Lagrangian relaxation.

    Return those types by the unit's index, without the `_SEARCHED_UNITS` that the least change of price would alter.
    """
    shape, indices = (len(units), max(len(unit.candidates) for unit in units)), np.arange(len(units))
    sizes, totals = np.zeros(shape), np.full(shape, np.inf)
    for index, (unit, cost) in enumerate(zip(units, costs, strict=True)):
        sizes[index, : len(unit.candidates)] = [candidate.nbytes for candidate in unit.candidates.values()]
        totals[index, : len(unit.candidates)] = [cost[type] for type in unit.candidates]
    charged = sizes * (1 + 1e-9 * indices[:, None])  # so that equal units do not all change their type at one price
    low, high = -300.0, 300.0
    for _ in range(64):  # bisect the price's logarithm
        middle = (low + high) / 2
        fits = int(sizes[indices, (totals + 2**middle * charged).argmin(1)].sum()) <= budget_bytes
        low, high = (low, middle) if fits else (middle, high)
    chosen = (priced := totals + 2**high * charged).argmin(1)
    gaps = np.abs(sizes - sizes[indices, chosen, None])
    margins = np.divide(priced - priced[indices, chosen, None], gaps, np.full(shape, np.inf), where=gaps > 0).min(1)
    clear = np.argsort(margins, kind="stable")[_SEARCHED_UNITS:]
    return {index: list(units[index].candidates)[chosen[index]] for index in clear.tolist()}


def _search(units: Sequence[Unit], costs: Sequence[Costs], budget_bytes: int) -> list[str]:
    """Extend the Pareto front of (bytes, cost) one unit at a time."""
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
