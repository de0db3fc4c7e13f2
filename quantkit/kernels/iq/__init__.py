"""Encode and decode ggml's codebook types, IQ1 to IQ3. This module picks the backend for a device.

The search minimizes Σ w·(x − x̂)² over a super-block, with the weights w of ggml's other types, in four stages:

1. Each sub-block's step is estimated from its weighted 8-norm, and d from the largest estimate.
2. Each weight takes its own sign. Where the count of negative weights must be even, the least w·|x| gives way.
3. Each sub-block tries a window of values of s. For each, every group searches the whole codebook.
4. d is refitted to the chosen entries. Least squares shrinks the weights by their relative error, in every layer alike,
   so a part of that is given back.

The CPU backend is numba and the GPU backend is Triton, which searches by a matmul in float16. They decode alike, and
may break a near tie differently. A block that holds NaN or infinity, or whose d overflows, gets a d that is not finite.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from quantkit.kernels.iq.block_types import BLOCK, IQ_TYPES, STRIP

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = ["BLOCK", "IQ_TYPES", "STRIP", "backend_for"]


class Backend(Protocol):
    """All tensors are contiguous. `records` are uint8 and have the shape of `values`, and `importance` is float32."""

    def encode(self, name: str, values: Tensor, importance: Tensor | None, out: Tensor) -> Tensor:
        """Encode into uint8 [rows, row bytes]. Return float32 [n, 2] partial sums of squared errors and values."""

    def choose_d(self, name: str, values: Tensor, importance: Tensor | None) -> Tensor:
        """Return the d of each super-block, as float16 [rows, blocks in a row], with no search for s."""

    def round_strip(self, name: str, values: Tensor, importance: Tensor, d: Tensor, records: Tensor) -> Tensor:
        """Fill the `records` of float32 [rows, STRIP] `values`, given each row's d. Return the rounded values."""

    def pack(self, name: str, records: Tensor, out: Tensor) -> None: ...
    def decode(self, name: str, stored: Tensor, out: Tensor) -> None: ...


def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        from quantkit.kernels.iq import triton_launch

        return triton_launch
    from quantkit.kernels.iq import cpu_launch

    return cpu_launch
