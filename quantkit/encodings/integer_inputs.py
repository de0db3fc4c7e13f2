"""Dynamic rounding of activations to integers that have a zero point, or fewer than 8 bits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.core.encoding import InputRounding

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class IntegerInputs(InputRounding):
    """Each token has a scale of its own, which is chosen as compressed-tensors chooses it."""

    bits: int
    symmetric: bool

    @property
    def label(self) -> str:
        return f"int{self.bits} per token{', asymmetric' * (not self.symmetric)}"

    def round(self, values: Tensor, scale: Tensor | None) -> Tensor:
        half = 1 << self.bits - 1
        low, high = values.amin(1, keepdim=True).clamp(max=0), values.amax(1, keepdim=True).clamp(min=0)
        step = (2 * high.maximum(-low) if self.symmetric else high - low) / (2 * half - 1)
        step = step.where(step > 0, 1)
        zero = 0 if self.symmetric else (-half - low / step).round()
        return ((values / step + zero).round().clamp(-half, half - 1) - zero) * step
