"""Kernels for dense floats and for FP8 or INT8 codes with scales. This module picks the backend for a device.

`reference` defines every result and runs on the CPU; `triton_launch` gives the same bytes on a GPU. Both are
imported on first use, so commands that read only headers do not import torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from quantkit.kernels.operand import Operand

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Backend(Protocol):
    NAME: str

    def transcode(self, source: Operand, out: Operand, amax: float | None) -> Tensor: ...
    def amax(self, source: Operand) -> Tensor: ...
    def decode(self, source: Operand) -> Tensor: ...


def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        from quantkit.kernels.scaled import triton_launch

        return triton_launch
    from quantkit.kernels.scaled import reference

    return reference


def transcode(source: Operand, out: Operand, amax: float | None = None) -> Tensor:
    """Encode, decode or requantize `source` into `out`. A per-tensor `out` takes its scale from `amax`.

    Returns float32 [n, 2] partial sums of the squared error and of the squared source values.
    """
    return backend_for(source.values.device).transcode(source, out, amax)


def amax(source: Operand) -> Tensor:
    """Return each row's absmax."""
    return backend_for(source.values.device).amax(source)


def decode(source: Operand) -> Tensor:
    """Decode to float32: each value is one float32 multiplication of code and scale."""
    return backend_for(source.values.device).decode(source)
