"""The arguments of `perplexity` and of `convert --check`, checked before any model is loaded."""

from math import isfinite
from typing import NamedTuple

from quantkit.core.errors import UsageError
from quantkit.runner.text import DEFAULT_CONTEXT, FULL, LLAMA_CPP, Text


class PerplexityArgs(NamedTuple):
    text: Text
    device: str
    max_memory: int | None
    protocol: str = FULL
    context: int | None = None
    windows: int | None = None
    weights_only: bool = False
    max_increase: float | None = None
    max_kl: float | None = None

    @property
    def has_gate(self) -> bool:
        return self.max_increase is not None or self.max_kl is not None

    def checked(self) -> "PerplexityArgs":
        if self.protocol not in DEFAULT_CONTEXT:
            raise UsageError(f"--protocol takes {' or '.join(DEFAULT_CONTEXT)}, not {self.protocol!r}.")
        shortest = 4 if self.protocol == LLAMA_CPP else 2
        if self.context is not None and self.context < shortest:
            raise UsageError(f"--context takes {shortest} tokens or more, not {self.context}.")
        if self.windows is not None and self.windows < 1:
            raise UsageError(f"--windows takes 1 or more, not {self.windows}.")
        if self.max_increase is not None and not (isfinite(self.max_increase) and self.max_increase >= 0):
            raise UsageError(f"--max-increase takes a percentage of 0 or more, not {self.max_increase}.")
        if self.max_kl is not None and not (isfinite(self.max_kl) and self.max_kl >= 0):
            raise UsageError(f"--max-kl takes a number of 0 or more, not {self.max_kl}.")
        return self
