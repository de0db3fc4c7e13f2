"""What a validation is asked to cover."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.core.stored_tensor import StoredTensor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

VLLM, SGLANG, TRANSFORMERS, LLAMA_CPP = "vllm", "sglang", "transformers", "llama.cpp"
ENGINES = {VLLM: "vLLM", SGLANG: "SGLang", TRANSFORMERS: "transformers", LLAMA_CPP: "llama.cpp"}
"""As `--engine` spells them, and as messages do."""
SERVERS = (VLLM, SGLANG)
"""Those that fuse modules at load and split them over GPUs."""
FOLDER_ENGINES = (*SERVERS, TRANSFORMERS)


@dataclass(frozen=True)
class Scope:
    engines: tuple[str, ...] = ()
    """Findings that concern only others are left out, so a check may skip their rules."""
    tp: int | None = None
    values: Callable[[StoredTensor], Iterator[NDArray[np.float32]]] | None = None
    """Under `--deep`, reads a stored tensor of floats in flat pieces."""
    scalar: Callable[[StoredTensor], float] | None = None
    """Reads a stored float. It is set under `--deep`, and when `convert` checks its output."""

    def among(self, *engines: str) -> tuple[str, ...]:
        return tuple(engine for engine in self.engines if engine in engines)


def spell(engines: Iterable[str]) -> str:
    """As in "vLLM, SGLang and transformers", for messages."""
    *others, last = (ENGINES.get(engine, engine) for engine in engines)
    return f"{', '.join(others)} and {last}" if others else last
