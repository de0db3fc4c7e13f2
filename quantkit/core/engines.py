"""The inference engines that quantkit knows, and the scope of a validation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.core.stored_tensor import StoredTensor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

VLLM, SGLANG, TRANSFORMERS, LLAMA_CPP = "vllm", "sglang", "transformers", "llama.cpp"
MLX_LM = "mlx-lm"
ENGINES = {VLLM: "vLLM", SGLANG: "SGLang", TRANSFORMERS: "transformers", LLAMA_CPP: "llama.cpp"}
"""Each engine's `--engine` value, mapped to its name in messages."""
SERVERS = (VLLM, SGLANG)
"""The engines that fuse modules at load time and split them for tensor parallelism."""
FOLDER_ENGINES = (*SERVERS, TRANSFORMERS)


@dataclass(frozen=True)
class Scope:
    engines: tuple[str, ...] = ()
    """The engines to validate for. Findings about other engines are discarded, so a check may skip their rules."""
    tp: int | None = None
    values: Callable[[StoredTensor], Iterator[NDArray[np.float32]]] | None = None
    """Reads a stored float tensor in flat float32 chunks. Set only under `--deep`."""
    scalar: Callable[[StoredTensor], float] | None = None
    """Reads a stored float scalar. Set under `--deep`, and when `convert` validates its output."""
    planned: bool = False
    """Set when `convert` checks its plan: no file exists yet, and each layer's first expert stands for the others."""

    def among(self, *engines: str) -> tuple[str, ...]:
        return tuple(engine for engine in self.engines if engine in engines)


def engine_names(engines: Iterable[str]) -> str:
    """Join engine names for a message, as in "vLLM, SGLang and transformers"."""
    *others, last = (ENGINES.get(engine, engine) for engine in engines)
    return f"{', '.join(others)} and {last}" if others else last
