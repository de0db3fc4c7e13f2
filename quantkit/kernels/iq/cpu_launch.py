"""The CPU backend for torch's tensors, which shares their memory with `cpu_arrays`."""

import torch
from torch import Tensor

from quantkit.kernels.ggml.cpu_launch import as_arrays
from quantkit.kernels.iq import cpu_arrays
from quantkit.kernels.iq.block_types import BLOCK, IQ_TYPES


def encode(name: str, values: Tensor, importance: Tensor | None, out: Tensor) -> Tensor:
    return torch.tensor([cpu_arrays.encode(name, *as_arrays(values, importance), out.numpy())])


def choose_d(name: str, values: Tensor, importance: Tensor | None) -> Tensor:
    records = torch.empty(values.shape, dtype=torch.uint8)
    cpu_arrays.search(name, IQ_TYPES[name]._replace(window=0), *as_arrays(values, importance), None, records.numpy())
    return records.view(torch.float16)[:, 3 :: BLOCK // 2]


def round_strip(name: str, values: Tensor, importance: Tensor, d: Tensor, records: Tensor) -> Tensor:
    cpu_arrays.search(name, IQ_TYPES[name], *as_arrays(values, importance), d.numpy(), records.numpy())
    cpu_arrays.dequantize(name, records.numpy(), (rounded := torch.empty_like(values)).numpy())
    return rounded


def pack(name: str, records: Tensor, out: Tensor) -> None:
    cpu_arrays.pack(name, records.numpy(), out.numpy())


def decode(name: str, stored: Tensor, out: Tensor) -> None:
    cpu_arrays.decode(name, stored.numpy(), out.numpy())
