"""`--size`: a limit on the total of an output's files, and the search for the best types that keep it."""

import re
from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import NamedTuple

from quantkit.core.errors import CheckpointError, UsageError
from quantkit.core.layout import Layout
from quantkit.core.sizes import parse_size
from quantkit.core.units import Costs, Unit, named_types

_BITS_PER_WEIGHT = re.compile(r"(\d{1,30}(?:\.\d{1,30})?)bpw", re.IGNORECASE)
_LEAST_SHARE = 0.98
_HEADER_SLACK = 256  # an output records its --size, so another spelling of it can take a few more bytes


class Size(NamedTuple):
    text: str
    """As it was typed, without spaces."""
    nbytes: int = 0
    bits_per_weight: float = 0.0

    def limit_bytes(self, layout: Layout) -> int:
        return self.nbytes or int(self.bits_per_weight * _parameters(layout) / 8)


def parse_target_size(size: float | str) -> Size:
    text = "".join(str(size).split())
    if (match := _BITS_PER_WEIGHT.fullmatch(text)) and float(match[1]):
        return Size(text.lower(), bits_per_weight=float(match[1]))
    try:
        return Size(text, parse_size(str(size) if isinstance(size, float) else size, "--size"))
    except UsageError as error:
        raise UsageError(f"{error} It takes bits per weight too, as in 4.5bpw.") from None


def fit(
    to: str,
    size: Size,
    units: Sequence[Unit],
    measured: Sequence[Costs | None],
    lay_out: Callable[[Mapping[str, str]], Layout],
) -> dict[str, str]:
    """Return the types of least cost whose layout fits `size`. Refuse a size that even the smallest types exceed."""
    from quantkit.calibration import knapsack  # imports numpy

    smallest = [unit.smallest_type for unit in units]
    least = lay_out(named_types(units, smallest))
    if least.size > (limit := size.limit_bytes(least)):
        raise CheckpointError(f"--size {size.text} cannot be met in {to}. {_describe_least(least)}")
    costs = knapsack.with_estimates(units, measured)
    budget = knapsack.bytes_of(units, smallest) + limit - least.size
    while True:  # headers, configs and padding depend a little on the types
        types = knapsack.best_types(units, costs, budget)
        if (excess := lay_out(named := named_types(units, types)).size - limit) <= 0:
            return named
        budget = knapsack.bytes_of(units, types) - excess


def describe_shortfall(size: Size, units: Sequence[Unit], layout: Layout) -> str | None:
    """Say why an output is more than 2% smaller than `size`, if it is."""
    if (share := layout.size / size.limit_bytes(layout)) >= _LEAST_SHARE:
        return None
    is_best = all(layout.types.get(unit.names[0]) == unit.largest_type for unit in units)
    cause = "every tensor that is not pinned has its best type" if is_best else "no better mix of types fits"
    return f"The output takes {share:.1%} of --size {size.text}, since {cause}."


def _parameters(layout: Layout) -> int:
    return sum(transfer.target.parameters for transfer in layout.transfers)


def _describe_least(layout: Layout) -> str:
    nbytes = layout.size + _HEADER_SLACK
    bits = ceil(800 * nbytes / _parameters(layout)) / 100
    return f"The smallest size that can is {ceil(nbytes / 1e4) / 100:.2f}MB, or {bits:.2f}bpw."
