"""The reference implementations, which define the results."""

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalize the last axis in float32, round, and multiply by `weight`."""
    wide = values.float()
    return weight * (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(values.dtype)


def rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to [windows, heads, tokens, width], pairing its halves. Angles are [windows or 1, tokens, width]."""
    first, second = values.chunk(2, -1)
    return values * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up


def sum_experts(outputs: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    """Return each token's sum of outputs[slot] × weight, in float32. `slots` and `weights` are [tokens, top k]."""
    sums = outputs.new_zeros(len(slots), outputs.shape[1], dtype=torch.float32)
    for slot, weight in zip(slots.T, weights.T, strict=True):
        sums.addcmul_(outputs[slot], weight[:, None])
    return sums.to(outputs.dtype)
