"""The rows that each expert of a grouped matmul multiplies."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Groups(NamedTuple):
    """A slot is one token's visit to one expert. Slots are sorted by expert."""

    offsets: Tensor
    """int32 [experts + 1]: expert e has the slots from offsets[e] up to offsets[e + 1]."""
    sources: Tensor | None = None
    """For each slot, its row of the inputs. None if the inputs have a row for each slot."""
