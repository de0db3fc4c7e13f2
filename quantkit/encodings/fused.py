"""The base class of the encodings that one fused kernel converts between, with no float32 copy in memory."""

from __future__ import annotations

from abc import abstractmethod
from math import gcd, lcm
from typing import TYPE_CHECKING

from quantkit.core.encoding import CPU_BAND_ELEMENTS, Band, Encoding, Statistics, band_height
from quantkit.kernels import scaled as kernels
from quantkit.kernels.operand import TENSOR, Operand

if TYPE_CHECKING:
    from torch import Tensor


class FusedEncoding(Encoding):
    @abstractmethod
    def operand(self, band: Band) -> Operand:
        """Wrap the band's tensors as a kernel argument."""

    def depends_on_device(self, weighted: bool) -> bool:
        return False

    def decode(self, band: Band) -> Tensor:
        return kernels.decode(self.operand(band))

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        kernels.transcode(Operand(rows.contiguous()), self.operand(out), statistics.amax)

    def amax(self, band: Band) -> Tensor:
        import torch

        operand = self.operand(band)
        return torch.cat([kernels.amax(piece) for piece, _ in _split_for_cache(operand, Operand(operand.values))])

    def transcode(self, source: Band, out: Band, statistics: Statistics) -> Tensor:
        import torch

        if isinstance(source.encoding, FusedEncoding):
            operand = source.encoding.operand(source)
        else:
            operand = Operand(source.decode().contiguous())
        sums = [kernels.transcode(*pair, statistics.amax) for pair in _split_for_cache(operand, self.operand(out))]
        return torch.cat(sums) if len(sums) > 1 else sums[0]


def _split_for_cache(source: Operand, out: Operand) -> list[tuple[Operand, Operand]]:
    """Split a large band on the CPU, so that float32 scratch memory does not grow with the matrix's width.

    A band holds at least one full row of blocks. No piece splits a block of `out`, and each piece either consists of
    whole blocks of `source` or lies within one.
    """
    rows, columns = source.shape
    if source.values.is_cuda or rows * columns <= 2 * CPU_BAND_ELEMENTS:
        return [(source, out)]
    if (out.block.rows or 1) > 1 and out.block.columns:
        axis, unit = 1, lcm(source.block.columns or 1, out.block.columns)
        step = band_height(CPU_BAND_ELEMENTS, rows, unit)
    elif out.block.rows == 1 or out.block == TENSOR:
        axis, step = 0, 1 << max(0, (CPU_BAND_ELEMENTS // columns).bit_length() - 1)
        if step % (height := source.block.rows or 1):
            step = gcd(step, height)
    else:
        return [(source, out)]
    length = source.shape[axis]
    spans = [(start, min(start + step, length)) for start in range(0, length, step)]
    return [(_narrow(source, axis, *span), _narrow(out, axis, *span)) for span in spans]


def _narrow(operand: Operand, axis: int, start: int, stop: int) -> Operand:
    scales = operand.scales
    if scales is not None and (size := operand.block[axis]):
        scales = scales.narrow(axis, start // size, -(-stop // size) - start // size)
    return operand._replace(values=operand.values.narrow(axis, start, stop - start), scales=scales)
