"""The CPU backend for torch's tensors, which shares their memory with `cpu_arrays`."""

import torch
from torch import Tensor

from quantkit.kernels.ggml import cpu_arrays
from quantkit.kernels.ggml.cpu_arrays import Array
from quantkit.kernels.ggml.grids import Scales


def encode(values: Tensor, importance: Tensor | None, scales: Scales, codes: Tensor, out: Tensor) -> Tensor:
    sums = cpu_arrays.encode(scales.type, *as_arrays(values, importance), scales.legacy_rule, out.numpy())
    return torch.from_numpy(sums).T


def choose_scales(values: Tensor, importance: Tensor | None, out: Scales) -> None:
    parts = out.dm.numpy(), out.scales_mins.numpy()
    cpu_arrays.choose_scales(out.type, *as_arrays(values, importance), out.legacy_rule, *parts)


def pack(scales: Scales, codes: Tensor, out: Tensor) -> None:
    cpu_arrays.pack(scales.type, scales.dm.numpy(), scales.scales_mins.numpy(), codes.numpy(), out.numpy())


def decode(name: str, stored: Tensor, out: Tensor) -> None:
    cpu_arrays.decode(name, stored.numpy(), out.numpy())


def as_arrays(values: Tensor, importance: Tensor | None) -> tuple[Array, Array | None]:
    return values.detach().float().numpy(), None if importance is None else importance.numpy()
