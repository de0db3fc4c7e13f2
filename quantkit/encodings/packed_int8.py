"""INT8 weights as compressed-tensors' `pack-quantized` format stores them. Each part's key is its tensor's name there.

An int32 holds four codes, each plus 128, lowest byte first. So the bytes are those of the plain INT8 matrix with their
top bits flipped, and the kernels of `Scaled` do the arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.core.encoding import Band, Encoding, Lattice, Part, Statistics
from quantkit.encodings.scaled import CODES, INT8, SCALES, Scaled
from quantkit.kernels.operand import Block

if TYPE_CHECKING:
    from torch import Tensor

PACKED, PACKED_SCALES, SHAPE = "weight_packed", "weight_scale", "weight_shape"
CODES_PER_WORD = 4
_TOP_BIT = -128


@dataclass(frozen=True)
class PackedInt8(Encoding):
    block: Block
    scale_dtype: str
    shape_dtype: str = "I64"

    @property
    def unpacked(self) -> Scaled:
        return Scaled(INT8, self.block, self.scale_dtype)

    @property
    def label(self) -> str:
        return f"{self.unpacked.label} packed"

    @property
    def multiples(self) -> tuple[int, int]:
        return 1, self.block.columns or CODES_PER_WORD

    def depends_on_device(self, weighted: bool) -> bool:
        return False

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {
            PACKED: Part("I32", (shape[0], shape[1] // CODES_PER_WORD)),
            PACKED_SCALES: self.unpacked.parts(shape)[SCALES],
            SHAPE: Part(self.shape_dtype, (2,), None),
        }

    def decode(self, band: Band) -> Tensor:
        return self._with_codes(band, _bytes(band) ^ _TOP_BIT).decode()

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        self.unpacked.encode(rows, self._with_codes(out, _bytes(out)), statistics)
        _pack(out, statistics)

    def transcode(self, source: Band, out: Band, statistics: Statistics) -> Tensor:
        if self.holds(source.encoding):
            return super().transcode(source, out, statistics)
        sums = self.unpacked.transcode(source, self._with_codes(out, _bytes(out)), statistics)
        _pack(out, statistics)
        return sums

    def holds(self, source: Encoding) -> bool:
        return source == self.unpacked

    def repack(self, source: Band, out: Band, statistics: Statistics) -> None:
        _bytes(out).copy_(source.parts[CODES])
        out.parts[PACKED_SCALES].copy_(source.parts[SCALES])
        _pack(out, statistics)

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice:
        lattice = self.unpacked.lattice(rows, self._with_codes(out, _bytes(out)), statistics)

        def store(indices: Tensor) -> None:
            lattice.store(indices)
            _pack(out, statistics)

        return lattice._replace(store=store)

    def _with_codes(self, band: Band, codes: Tensor) -> Band:
        return Band(self.unpacked, band.shape, {CODES: codes, SCALES: band.parts[PACKED_SCALES]})


def _bytes(band: Band) -> Tensor:
    import torch

    return band.parts[PACKED].view(torch.int8)


def _pack(band: Band, statistics: Statistics) -> None:
    """Finish a band whose bytes are plain INT8 codes."""
    _bytes(band).bitwise_xor_(_TOP_BIT)
    for axis, size in enumerate(statistics.shape):
        band.parts[SHAPE][axis].fill_(size)
