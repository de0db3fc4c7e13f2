"""Matrices and encodings that the kernel tests share."""

from typing import NamedTuple

import torch

from quantkit.kernels.operand import CHANNEL, TENSOR, Block, Operand
from quantkit.kernels.scaled import reference

FP8, INT8, E8M0 = torch.float8_e4m3fn, torch.int8, torch.float8_e8m0fnu
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


class Kind(NamedTuple):
    dtype: torch.dtype
    block: Block = TENSOR
    scale_dtype: torch.dtype | None = None
    power_of_two: bool = False

    def empty(self, shape, device="cpu"):
        """Return an operand filled with a pattern that shows any element that a kernel fails to write."""

        def poisoned(shape, dtype):
            return torch.full((shape[0], shape[1] * dtype.itemsize), 0x55, dtype=torch.uint8, device=device).view(dtype)

        scales = poisoned(self.block.grid(shape), self.scale_dtype) if self.scale_dtype else None
        return Operand(poisoned(shape, self.dtype), scales, self.block, self.power_of_two)

    def holding(self, values):
        out = self.empty(values.shape)
        reference.transcode(Operand(values), out, values.abs().max().item())
        return out


KINDS = {
    "bf16": Kind(BF16),
    "fp16": Kind(F16),
    "fp32": Kind(F32),
    "block128": Kind(FP8, Block(128, 128), F32),
    "block64": Kind(FP8, Block(64, 64), BF16),
    "block32": Kind(FP8, Block(32, 32), F16),
    "ue8m0": Kind(FP8, Block(128, 128), F32, True),
    "e8m0": Kind(FP8, Block(128, 128), E8M0, True),
    "group32": Kind(FP8, Block(1, 32), F32),
    "channel": Kind(FP8, CHANNEL, BF16),
    "tensor": Kind(FP8, TENSOR, BF16),
    "int8": Kind(INT8, CHANNEL, BF16),
    "int8-f16": Kind(INT8, CHANNEL, F16),
    # Only ever read:
    "block96": Kind(FP8, Block(96, 48), F32),
    "column": Kind(FP8, Block(None, 1), F32),
}
TARGETS = [name for name in KINDS if name not in ("block96", "column")]
# Every target from bf16, and every source through each of the kernels.
PAIRS = sorted(
    {("bf16", target) for target in TARGETS}
    | {(source, target) for source in KINDS for target in ("ue8m0", "int8", "bf16")}
    | {("block128", target) for target in TARGETS}
)


def random(shape, seed=0):
    """Return Gaussian rows of very different magnitudes."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 10 ** (torch.rand(shape[0], 1, generator=generator) * 3 - 3)
    return torch.randn(shape, generator=generator) * sizes


def awkward():
    """Return a ragged matrix with blocks of zeros, ties, FP8 subnormals, float32 subnormals and negative zeros."""
    values = random((200, 400))
    values[:128, :128] = 0
    values[130] = 0
    magnitudes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = torch.cat([(magnitudes[1:] + magnitudes[:-1]) / 2, torch.tensor([448.0, 0.0])])
    values[:64, 128:256] = ties / 1024  # the scale is exactly 2^-10
    values[64:128, 128:256] = -ties / 1024
    values[:128, 256:384] = random((128, 128), 1) * 2.0**-14
    values[0, 256] = 7.0
    values[128:, :128] = random((72, 128), 2) * 1e-38
    values[131] = (torch.arange(400) % 254 - 126.5) / 64  # INT8 ties under a scale of 2^-6
    values[131, 0] = 127 / 64
    values[132] = -0.0
    values[133] = 1e-38
    return values


def same_bytes(ours, theirs):
    packed = (torch.empty(each.shape, dtype=each.dtype).copy_(each).view(torch.uint8) for each in (ours, theirs))
    return torch.equal(*packed)


def on(device, operand):
    scales = None if operand.scales is None else operand.scales.to(device)
    return operand._replace(values=operand.values.to(device), scales=scales)
