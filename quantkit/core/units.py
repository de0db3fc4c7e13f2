"""The choices that `--size` and recipes make: one type for each unit of weights."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import NamedTuple

from quantkit.core.checkpoint import Weight
from quantkit.core.encoding import Encoding

Costs = dict[str, float]
"""The KL divergence, in nats per token, that each of a unit's candidate types would add."""


class Candidate(NamedTuple):
    encoding: Encoding
    nbytes: int
    """The size of the whole unit in this encoding."""
    is_exact: bool = False
    """Whether the source's values are kept: the type is unquantized, or the source's own."""


class Unit(NamedTuple):
    """Weights that share one type: a GGUF tensor, a module, a fused group or a layer's experts."""

    names: tuple[str, ...]
    """The names under which a recipe lists the unit: one, or one for each module of a fused group."""
    weights: tuple[Weight, ...]
    """The source's matrices."""
    candidates: Mapping[str, Candidate]
    """The types that a search may choose, by their names in recipes."""

    @property
    def parameters(self) -> int:
        return sum(weight.parameters for weight in self.weights)

    @property
    def smallest_type(self) -> str:
        return min(self.candidates, key=lambda type: self.candidates[type].nbytes)

    @property
    def largest_type(self) -> str:
        return max(self.candidates, key=lambda type: self.candidates[type].nbytes)


def up_to_exact(candidates: Mapping[str, Candidate]) -> dict[str, Candidate]:
    """Leave out the types that are larger than an exact one, since they can gain nothing."""
    most = min((each.nbytes for each in candidates.values() if each.is_exact), default=inf)
    return {
        type: each
        for type, each in candidates.items()
        if each.nbytes < most or (each.nbytes, each.is_exact) == (most, True)
    }


def named_types(units: Iterable[Unit], types: Iterable[str]) -> dict[str, str]:
    return {name: type for unit, type in zip(units, types, strict=True) for name in unit.names}
