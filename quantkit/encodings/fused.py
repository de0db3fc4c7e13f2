"""Encodings that the built-in kernels convert between in one pass, with no float32 copy in memory."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from quantkit import kernels
from quantkit.encoding import Band, Encoding, Statistics

if TYPE_CHECKING:
    from torch import Tensor


class FusedEncoding(Encoding):
    @abstractmethod
    def operand(self, band: Band) -> kernels.Operand:
        """The band as the kernels take it."""

    def depends_on_device(self, weighted: bool) -> bool:
        return False

    def decode(self, band: Band) -> Tensor:
        return kernels.decode(self.operand(band))

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        kernels.transcode(kernels.Operand(rows.contiguous()), self.operand(out), statistics.amax)

    def amax(self, band: Band) -> Tensor:
        return kernels.amax(self.operand(band))

    def transcode(self, source: Band, out: Band, statistics: Statistics) -> Tensor:
        if isinstance(source.encoding, FusedEncoding):
            operand = source.encoding.operand(source)
        else:
            operand = kernels.Operand(source.decode().contiguous())
        return kernels.transcode(operand, self.operand(out), statistics.amax)
