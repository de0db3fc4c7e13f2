"""ggml's MXFP4. A block is a power-of-two scale in one byte, and 32 codes of four bits, the first 16 in low nibbles."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from quantkit.core.encoding import Band, Encoding, Statistics
from quantkit.encodings.ggml import BLOCKS, Ggml

if TYPE_CHECKING:
    from torch import Tensor

MXFP4 = "MXFP4"
_SIZE = 32
_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12)  # twice the FP4 values, so each scale is half the usual one
_SCALES = [2.0 ** (byte - 128) for byte in range(256)]
# The nearest level's code, by twice the scaled magnitude rounded up. Ties go towards zero, as in ggml.
_CODES = [sum(doubled > low + high for low, high in pairwise(_LEVELS)) for doubled in range(33)]


@dataclass(frozen=True)
class GgmlMxfp4(Ggml):
    """Encodes as llama-quantize does. Values that were MXFP4 already, in any layout, stay exactly as they are."""

    type: str = MXFP4

    transcode = Encoding.transcode
    lattice = Encoding.lattice  # type: ignore[assignment]

    @property
    def cpu_kernels(self) -> str:
        return "torch"

    def decode(self, band: Band) -> Tensor:
        import torch

        blocks = band.parts[BLOCKS].reshape(-1, 1 + _SIZE // 2)
        levels = torch.tensor([*_LEVELS, *(-each for each in _LEVELS)], dtype=torch.float32, device=blocks.device)
        codes = torch.cat([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], 1)
        values = levels.index_select(0, codes.flatten().int()).view(-1, _SIZE)
        return values.mul_(levels.new_tensor(_SCALES)[blocks[:, :1].long()]).view(band.shape)

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        import torch

        values, blocks = rows.view(-1, _SIZE), out.parts[BLOCKS].view(-1, 1 + _SIZE // 2)
        magnitudes = values.abs()
        exponents = ((magnitudes.amax(1, keepdim=True).view(torch.int32) >> 23) - 2).clamp_(0, 254)
        halves = values.new_tensor(_SCALES)[exponents.long()] / 2
        doubled = magnitudes.div_(halves).ceil_().int().clamp_(0, len(_CODES) - 1)
        codes = blocks.new_tensor(_CODES).index_select(0, doubled.flatten()).view(-1, _SIZE)
        codes |= ((values < 0) & (codes > 0)).view(torch.uint8) << 3
        blocks[:, :1] = exponents
        blocks[:, 1:] = codes[:, : _SIZE // 2] | codes[:, _SIZE // 2 :] << 4


def ggml_encoding(type: str) -> Ggml:
    return GgmlMxfp4() if type == MXFP4 else Ggml(type)
