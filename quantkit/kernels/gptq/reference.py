"""The reference implementation of GPTQ's inner loop. It defines the result of the CPU and the GPU kernel."""

import torch
from torch import Tensor

BLOCK_SIZE = 64
"""GPTQ's block size. Errors pass from one block of columns to the next in a matmul (the lazy batch update)."""


def quantize_block(
    targets: Tensor, weights: Tensor, scales: Tensor, updates: Tensor, levels: Tensor, edges: Tensor, indices: Tensor
) -> None:
    inverses = torch.where(scales == 0, 0.0, scales.reciprocal())
    columns = zip(targets, weights, scales, inverses, indices, strict=True)
    for k, (target, weight, scale, inverse, index) in enumerate(columns):
        nearest = torch.bucketize(target.addmv_(weights[:k].T, updates[k, :k]).mul_(inverse), edges, out_int32=True)
        weight.addcmul_(levels.index_select(0, nearest), scale, value=-1)
        index.copy_(nearest)
