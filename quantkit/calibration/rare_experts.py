"""Give each expert that the router seldom chose some of the layer's other tokens, so that it has a usable Hessian."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from quantkit.core.checkpoint import Weight
from quantkit.runner.experts import GroupedExperts

TOKENS_PER_EXPERT = 1024


class RareExperts:
    def __init__(self, experts: GroupedExperts, batches: int) -> None:
        self._experts, self._per_batch = experts, -(-TOKENS_PER_EXPERT // batches)
        self._spare: list[Tensor] = []
        self._counts: list[Tensor] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Count each expert's tokens, and keep some tokens of every batch."""
        with self._experts.watch(self._record):
            yield

    @property
    def weights(self) -> list[Weight]:
        """The weights that `top_up` can reach. There are none if no text ran through the experts."""
        return [weight for stack in self._experts.projections for weight in stack] if self._spare else []

    def top_up(self) -> None:
        """Run each expert on as many of the kept tokens as it lacks."""
        spare = torch.cat(self._spare)
        for expert, seen in enumerate(torch.stack(self._counts).sum(0).tolist()):
            if (missing := min(TOKENS_PER_EXPERT - seen, len(spare))) > 0:
                choices = torch.full((missing, 1), expert, device=spare.device)
                self._experts.forward(_evenly_spaced(spare, missing), choices, spare.new_ones(missing, 1))

    def _record(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> None:
        count = self._experts.count
        self._counts.append(torch.bincount(choices.flatten(), minlength=count)[:count])
        self._spare.append(_evenly_spaced(hidden, min(self._per_batch, len(hidden))))


def _evenly_spaced(rows: Tensor, count: int) -> Tensor:
    return rows[(2 * torch.arange(count, device=rows.device) + 1) * len(rows) // (2 * count)]
