"""Grouped integer weights: value = (code − zero point) × scale, with a zero point and a scale per group of columns."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from quantkit.api import Band, CheckpointError, Encoding

if TYPE_CHECKING:
    from torch import Tensor

MIDDLE = 8
FACTORS = (1.0, 1.07, 0.965, 0.93, 0.895, 0.86, 0.82, 0.78)
"""The search's multiples of the default scale, which spreads a group's range over 15 steps. 1.07 clips nothing."""


def smallest_scale(is_float16: bool) -> float:
    return 2.0**-24 if is_float16 else 1e-30


class Unpacked(NamedTuple):
    codes: Tensor
    """Uint8 [rows, columns]."""
    zeros: Tensor
    """Uint8 [rows, groups]."""
    scales: Tensor
    """[rows, groups]."""
    g_idx: Tensor | None = None
    """The group of each column, if the checkpoint stores it."""


@dataclass(frozen=True)
class Grouped(Encoding):
    group: int | None
    """Columns in a group. None means the whole row."""
    scale_dtype: str
    symmetric: bool
    """Whether every zero point is the middle code."""
    act_order: bool = False
    """Whether a group's columns are scattered over the row, as they are after GPTQ with activation order."""
    bits: int = 4

    @property
    def label(self) -> str:
        span = f"g{self.group}" if self.group else "channel"
        return f"int{self.bits} {span}{' asym' * (not self.symmetric)}{' g_idx' * self.act_order}"

    def groups(self, columns: int) -> int:
        return -(-columns // self.group) if self.group else 1

    @abstractmethod
    def unpack(self, band: Band) -> Unpacked: ...

    def decode(self, band: Band) -> Tensor:
        import torch

        codes, zeros, scales, g_idx = self.unpack(band)
        rows, columns = band.shape
        size = self.group or columns
        in_order = torch.arange(columns, dtype=torch.int32, device=codes.device) // size
        if g_idx is None or g_idx.equal(in_order):
            if columns % size == 0:
                values = codes.view(rows, -1, size).float().sub_(zeros[..., None].float())
                return values.mul_(scales[..., None].float()).flatten(1)
            g_idx = in_order
        elif ((g_idx < 0) | (g_idx >= scales.shape[1])).any():
            raise CheckpointError("A g_idx tensor names groups that have no scale. Fetch or export the model again.")
        return codes.float().sub_(zeros.float().index_select(1, g_idx)).mul_(scales.float().index_select(1, g_idx))


def unpack_columns(words: Tensor, bits: int = 4) -> Tensor:
    """Unpack int32 [rows, n] to uint8 [rows, n × 32 / bits], lowest bits first."""
    import torch

    data = words.contiguous().view(torch.uint8)
    if bits == 4:  # twice as fast as the general case
        pairs = data.to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def unpack_rows(words: Tensor, bits: int = 4, order: tuple[int, ...] | None = None) -> Tensor:
    """Unpack int32 [n, columns] to uint8 [n × 32 / bits, columns]. `order` gives each row's position in its int32."""
    fields = unpack_columns(words, bits).view(*words.shape, -1).transpose(1, 2)
    return (fields[:, list(order)] if order else fields).reshape(-1, words.shape[1]).contiguous()


def pack_columns(codes: Tensor) -> Tensor:
    """Pack 4-bit codes: the inverse of `unpack_columns`."""
    import torch

    pairs = codes.contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8).view(torch.int32)


def pack_rows(codes: Tensor) -> Tensor:
    return pack_columns(codes.view(-1, 8, codes.shape[1]).transpose(1, 2).reshape(len(codes) // 8, -1))
