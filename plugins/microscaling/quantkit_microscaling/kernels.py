"""What the kernels take, and the one place that chooses between Triton and its torch twins."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from quantkit_microscaling.grids import Groups

if TYPE_CHECKING:
    from torch import Tensor


class Kernels(Protocol):
    def encode(self, values: Tensor, out: Groups, importance: Tensor | None) -> None: ...
    def decode(self, source: Groups) -> Tensor: ...


def kernels_for(tensor: Tensor) -> Kernels:
    if tensor.is_cuda:
        from quantkit_microscaling import triton_kernels

        return triton_kernels
    from quantkit_microscaling import reference

    return reference
