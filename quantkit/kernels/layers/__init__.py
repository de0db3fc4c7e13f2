"""The steps between a layer's matmuls, each in one pass over memory: RMSNorm, RoPE, SwiGLU and the sum over experts.

`reference` and `triton_launch` have the same functions. They round where transformers' own code does.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def kernels_for(device: torch.device) -> Any:
    return import_module(f"{__name__}.{'triton_launch' if uses_triton(device) else 'reference'}")
