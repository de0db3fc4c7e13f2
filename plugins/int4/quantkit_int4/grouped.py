"""What the three layouts share: value = (code − zero) × scale, with a zero and a scale for each group of a row."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from quantkit.api import Band, CheckpointError, Encoding

if TYPE_CHECKING:
    from torch import Tensor


class Unpacked(NamedTuple):
    codes: Tensor
    """Uint8 [rows, columns]."""
    zeros: Tensor
    """Uint8 [rows, groups]."""
    scales: Tensor
    """[rows, groups]."""
    group_of: Tensor | None = None
    """The group of each column, where the checkpoint lists them."""


@dataclass(frozen=True)
class Grouped(Encoding):
    group: int | None
    """Columns in a group. None stands for all of them."""
    scale_dtype: str
    symmetric: bool
    """Whether every zero is the middle code."""
    shuffled: bool = False
    """Whether a group's columns lie anywhere in the row, as they do after GPTQ with activation order."""
    bits: int = 4

    @property
    def label(self) -> str:
        span = f"g{self.group}" if self.group else "channel"
        return f"int{self.bits} {span}{' asym' * (not self.symmetric)}{' g_idx' * self.shuffled}"

    def groups(self, columns: int) -> int:
        return -(-columns // self.group) if self.group else 1

    @abstractmethod
    def unpack(self, band: Band) -> Unpacked: ...

    def decode(self, band: Band) -> Tensor:
        import torch

        codes, zeros, scales, group_of = self.unpack(band)
        rows, columns = band.shape
        size = self.group or columns
        in_order = torch.arange(columns, dtype=torch.int32, device=codes.device) // size
        if group_of is None or group_of.equal(in_order):
            if columns % size == 0:
                values = codes.view(rows, -1, size).float().sub_(zeros[..., None].float())
                return values.mul_(scales[..., None].float()).flatten(1)
            group_of = in_order
        elif ((group_of < 0) | (group_of >= scales.shape[1])).any():
            raise CheckpointError("A g_idx tensor names groups that have no scale. Fetch or export the model again.")
        return (
            codes.float().sub_(zeros.float().index_select(1, group_of)).mul_(scales.float().index_select(1, group_of))
        )


def unpack_across(words: Tensor, bits: int = 4) -> Tensor:
    """Int32 [rows, n] to uint8 [rows, n × 32 / bits]. A word's lowest bits come first."""
    import torch

    data = words.contiguous().view(torch.uint8)
    if bits == 4:  # twice as fast as the general way
        pairs = data.to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def unpack_down(words: Tensor, bits: int = 4, order: tuple[int, ...] | None = None) -> Tensor:
    """Int32 [n, columns] to uint8 [n × 32 / bits, columns]. `order` gives each row's place in its word."""
    fields = unpack_across(words, bits).view(*words.shape, -1).transpose(1, 2)
    return (fields[:, list(order)] if order else fields).reshape(-1, words.shape[1]).contiguous()


def pack_across(codes: Tensor) -> Tensor:
    """The inverse of `unpack_across`, for four bits."""
    import torch

    pairs = codes.contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8).view(torch.int32)


def pack_down(codes: Tensor) -> Tensor:
    return pack_across(codes.view(-1, 8, codes.shape[1]).transpose(1, 2).reshape(len(codes) // 8, -1))
