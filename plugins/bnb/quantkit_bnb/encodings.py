"""The numbers of bitsandbytes, decoded with the same float32 operations and roundings as in that library."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from quantkit.api import ArrayBand, Band, Encoding, Part

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

CODES, ABSMAX, LEVELS, ROW_ABSMAX = "weight", "weight.absmax", "weight.quant_map", "SCB"
NESTED_ABSMAX, NESTED_LEVELS = "weight.nested_absmax", "weight.nested_quant_map"
DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_ONE_OVER_127 = 7.874015718698502e-3


@dataclass(frozen=True)
class FourBit(Encoding):
    """Each code, high nibble first, picks one of 16 levels, which is multiplied by its block's absmax.

    Blocks run through the flattened matrix, across the ends of rows. With nested scales, each absmax is itself a byte
    that picks one of 256 levels, times the absmax of its own block, plus an offset.
    """

    kind: str
    dtype: str
    """A key of `DTYPES`. The values are rounded to it."""
    block: int
    blocks: int
    """The number of blocks in the whole matrix."""
    rows: Sequence[int]
    """The rows of the whole matrix that a band consists of."""
    nested_block: int = 0
    offset: float = 0.0

    @property
    def label(self) -> str:
        return f"{self.kind} g{self.block}"

    @property
    def multiples(self) -> tuple[int, int]:
        return 1, 2

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        (rows, columns), dtype = shape, "U8" if self.nested_block else "F32"
        absmax = (
            Part(dtype, (self.blocks,), None) if columns % self.block else Part(dtype, (rows, columns // self.block))
        )
        parts = {CODES: Part("U8", (rows, columns // 2)), ABSMAX: absmax, LEVELS: Part("F32", (16,), None)}
        if self.nested_block:
            parts[NESTED_ABSMAX] = Part("F32", (-(-self.blocks // self.nested_block),), None)
            parts[NESTED_LEVELS] = Part("F32", (256,), None)
        return parts

    def scale_keys(self, shape: tuple[int, int]) -> list[str]:
        return [] if self.nested_block or shape[1] % self.block else [ABSMAX]

    def for_rows(self, rows: Sequence[int]) -> FourBit:
        if isinstance(rows, range):
            return replace(self, rows=self.rows[rows.start : rows.stop : rows.step])
        return replace(self, rows=tuple(self.rows[row] for row in rows))

    def decode(self, band: Band) -> Tensor:
        import torch

        parts, (rows, columns) = band.parts, band.shape
        codes, absmax = parts[CODES], parts[ABSMAX]
        run = 1 if columns % self.block else self.block  # the weights of a row that are sure to share a block
        starts = torch.arange(0, columns, run, device=codes.device)
        blocks = (torch.tensor(self.rows, device=codes.device)[:, None] * columns + starts) // self.block
        absmax = absmax[blocks] if columns % self.block else absmax
        if self.nested_block:
            absmax = (
                parts[NESTED_LEVELS][absmax.int()] * parts[NESTED_ABSMAX][blocks // self.nested_block] + self.offset
            )
        levels = parts[LEVELS].index_select(0, torch.stack([codes >> 4, codes & 15], 2).flatten().int())
        values = levels.view(rows, -1, run).mul_(absmax[..., None]).view(band.shape)
        return values.to(getattr(torch, self.dtype)).float()

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        return shape[1] % self.block == 0

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        import numpy as np

        from quantkit.api.simd import SCALE_ROUNDINGS
        from quantkit_bnb import cpu_kernel

        parts, absmax = band.parts, band.parts[ABSMAX]
        if self.nested_block:
            blocks = np.array(self.rows)[:, None] * absmax.shape[1] + np.arange(absmax.shape[1])
            absmax = parts[NESTED_LEVELS][absmax] * parts[NESTED_ABSMAX][blocks // self.nested_block]
            absmax += np.float32(self.offset)
        out, rounding = np.empty(band.shape, np.float32), SCALE_ROUNDINGS[DTYPES[self.dtype]]
        codes, table = parts[CODES].reshape(absmax.size, -1), np.empty(16, np.float32)
        cpu_kernel.decode(codes, absmax.reshape(-1), parts[LEVELS], rounding, table, out.reshape(absmax.size, -1))
        return out


@dataclass(frozen=True)
class EightBit(Encoding):
    """LLM.int8(): INT8 codes, and each row's absmax."""

    @property
    def label(self) -> str:
        return "int8 channel"

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {CODES: Part("I8", shape), ROW_ABSMAX: Part("F32", (shape[0], 1))}

    def scale_keys(self, shape: tuple[int, int]) -> list[str]:
        return [ROW_ABSMAX]

    def decode(self, band: Band) -> Tensor:
        return band.parts[CODES] * band.parts[ROW_ABSMAX] * _ONE_OVER_127

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        return True

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        values: NDArray[Any] = band.parts[CODES] * band.parts[ROW_ABSMAX] * _ONE_OVER_127
        return values
