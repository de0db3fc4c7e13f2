"""The arithmetic of the dense and scaled encodings, and the one place that chooses who does it.

`torch_twins` defines every result and serves the CPU; `triton_launch` gives the same bytes on a GPU.
`product_twins` and `product_launch` are the same pair for running a linear layer. All are imported on
first use, so that this package costs nothing to commands that read only headers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from quantkit.kernels.operand import CHANNEL, MIN_INPUT_AMAX, TENSOR, Block, Operand, Product

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = [
    "CHANNEL",
    "TENSOR",
    "Block",
    "Operand",
    "Product",
    "amax",
    "backend_for",
    "decode",
    "product",
    "quantize_inputs",
    "run_kernel",
    "transcode",
    "window_scales",
]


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
    """The largest magnitude of each row."""
    return backend_for(source.values.device).amax(source)


def decode(source: Operand) -> Tensor:
    """The values as float32: one float32 product of code and scale."""
    return backend_for(source.values.device).decode(source)


def quantize_inputs(
    values: Tensor, dtype: torch.dtype, group_size: int | None, power_of_two: bool, given: Tensor | None = None
) -> Operand:
    """Contiguous [tokens, columns] as codes of `dtype`, with a scale per token or per group of its columns.

    Float32 scales that are `given` each serve an equal run of the tokens. A group that holds NaN or infinity gets
    a scale of NaN.
    """
    import torch

    if values.is_cuda:
        from quantkit.kernels.matmul.triton_launch import quantize_inputs
    else:
        from quantkit.kernels.matmul.reference import quantize_inputs

    block = Block(1, group_size)
    scales = values.new_empty(block.grid((values.shape[0], values.shape[1]))[::-1], dtype=torch.float32).T
    out = Operand(torch.empty_like(values, dtype=dtype), scales, block, power_of_two)
    quantize_inputs(values, out, given)
    return out


def window_scales(values: Tensor, windows: int, dtype: torch.dtype) -> Tensor:
    """For each of so many equal runs of tokens, the one float32 scale that covers it with codes of `dtype`."""
    import torch

    largest: Tensor = torch.linalg.vector_norm(values, torch.inf, dim=1).view(windows, -1).amax(1).float()
    return largest.clamp_min(MIN_INPUT_AMAX) / Operand(values.new_empty(0, dtype=dtype)).max_code


def product(inputs: Operand, weights: Operand, dtype: torch.dtype) -> Product | None:
    """inputs × weightsᵀ from the codes themselves. None on a CPU, and for pairs that no kernel takes."""
    if not inputs.values.is_cuda:
        return None
    from quantkit.kernels.matmul import triton_launch as product_launch

    return product_launch.product(inputs, weights, dtype)


def run_kernel(kernel: Any, programs: int, *arguments: Any, **settings: Any) -> None:
    """Launch any Triton kernel on the current stream of its first argument's device. Threads may call it together."""
    from quantkit.kernels.scaled import triton_launch

    triton_launch.run(kernel, programs, *arguments, **settings)
