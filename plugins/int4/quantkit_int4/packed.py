"""The encoding of compressed-tensors' `pack-quantized` format. Each part's key is its tensor's name there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantkit.api import FLOATS, ArrayBand, Band, Encoding, Lattice, Part, Statistics
from quantkit_int4.grouped import MIDDLE, Grouped, Unpacked, pack_columns, pack_rows, unpack_columns, unpack_rows

if TYPE_CHECKING:
    from torch import Tensor

CODES, SCALES, ZEROS, SHAPE, G_IDX = (f"weight_{each}" for each in ("packed", "scale", "zero_point", "shape", "g_idx"))


@dataclass(frozen=True)
class Packed(Grouped):
    shape_dtype: str = "I64"

    @property
    def multiples(self) -> tuple[int, int]:
        return 1 if self.symmetric else 8, self.group or 8

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        (rows, columns), groups = shape, self.groups(shape[1])
        parts = {
            CODES: Part("I32", (rows, columns // 8)),
            SCALES: Part(self.scale_dtype, (rows, groups)),
            SHAPE: Part(self.shape_dtype, (2,), None),
        }
        if not self.symmetric:
            parts[ZEROS] = Part("I32", (rows // 8, groups), 8)
        if self.act_order:
            parts[G_IDX] = Part("I32", (columns,), None)
        return parts

    def unpack(self, band: Band) -> Unpacked:
        codes, scales = unpack_columns(band.parts[CODES]), band.parts[SCALES]
        zeros = codes.new_full(scales.shape, MIDDLE) if self.symmetric else unpack_rows(band.parts[ZEROS])
        return Unpacked(codes, zeros, scales, band.parts.get(G_IDX))

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        from quantkit_int4.search import encode

        zeros = encode(rows, out.parts[CODES], out.parts[SCALES], self.symmetric, statistics.importance)
        self._store_shape_and_zeros(out, zeros, statistics)

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        size = self.group or shape[1]
        return (
            size % 16 == shape[1] % size == 0 and self.scale_dtype in FLOATS and self.bits == 4 and not self.act_order
        )

    def decode_arrays(self, band: ArrayBand) -> Any:
        from quantkit_int4 import cpu_kernels

        return cpu_kernels.decode(band.parts[CODES], band.parts[SCALES], band.parts.get(ZEROS))

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        return 2e8 if self.decodes_arrays(shape) else 0

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: Any
    ) -> tuple[float, float]:
        from quantkit_int4 import cpu_kernels

        out.parts[SHAPE][:] = statistics.shape
        parts = out.parts[CODES], out.parts[SCALES], out.parts.get(ZEROS)
        return cpu_kernels.encode(source.decode(), *parts, self.scale_dtype, importance)

    def holds(self, source: Encoding) -> bool:
        """Whether `source` repacks exactly: wide groups split, and symmetric ones get the middle code as zero point."""
        return (
            isinstance(source, Grouped)
            and (source.bits, source.act_order, self.act_order) == (self.bits, False, False)
            and (source.group is None or (self.group is not None and source.group % self.group == 0))
            and (source.symmetric or not self.symmetric)
            and self.scale_dtype in (source.scale_dtype, "F32")
        )

    def repack(self, source: Band, out: Band, statistics: Statistics) -> None:
        import torch

        assert isinstance(source.encoding, Grouped)
        codes, zeros, scales, _ = source.encoding.unpack(source)
        columns = out.shape[1]
        starts = torch.arange(0, columns, self.group or columns, device=codes.device)
        groups = starts // (source.encoding.group or columns)
        out.parts[CODES].copy_(pack_columns(codes))
        out.parts[SCALES].copy_(scales[:, groups])
        self._store_shape_and_zeros(out, zeros[:, groups], statistics)

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice:
        self.encode(rows, out, statistics)
        _, zeros, scales, _ = self.unpack(out)
        size = self.group or out.shape[1]
        steps = scales.float().repeat_interleave(size, 1)
        offsets = None if self.symmetric else (zeros.float() - MIDDLE).repeat_interleave(size, 1).mul_(steps)

        def store(indices: Tensor) -> None:
            out.parts[CODES].copy_(pack_columns(indices))

        return Lattice(rows.new_tensor(range(-MIDDLE, MIDDLE)), steps, offsets, store)

    def _store_shape_and_zeros(self, out: Band, zeros: Tensor, statistics: Statistics) -> None:
        for axis, size in enumerate(statistics.shape):
            out.parts[SHAPE][axis].fill_(size)
        if not self.symmetric:
            out.parts[ZEROS].copy_(pack_rows(zeros.contiguous()))
