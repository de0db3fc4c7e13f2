"""ggml's MXFP4 and NVFP4: groups of E2M1 codes, each with a scale in one byte."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantkit.core.encoding import ArrayBand, Band, Lattice, Statistics
from quantkit.encodings.ggml import BLOCKS, Ggml
from quantkit.kernels.fp4 import EXACT_FACTORS, FACTORS, FP4_TYPES

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

MXFP4, NVFP4 = FP4_TYPES
# ggml doubles the levels, and halves the scales.
_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_ASCENDING_CODES = (*range(15, 8, -1), *range(8))
_E4M3 = [(byte % 8 + 8 * (byte % 128 > 7)) * 2.0 ** (max(byte // 8 % 16, 1) - 11) for byte in range(256)]
_STEPS = {MXFP4: [2.0 ** (byte - 128) for byte in range(256)], NVFP4: [*_E4M3[:127], 0.0, *_E4M3[128:]]}


@dataclass(frozen=True)
class GgmlFp4(Ggml):
    """MXFP4 or NVFP4. `encode` is lossless for an MXFP4 source in any layout, and `repack` for an NVFP4 one."""

    @property
    def cpu_kernels(self) -> str:
        return "numba"

    def depends_on_device(self, weighted: bool) -> bool:
        return True

    def decode(self, band: Band) -> Tensor:
        import torch

        steps, pairs = self._steps_and_pairs(band)
        codes = torch.cat([pairs & 15, pairs >> 4], 2)
        values = steps.new_tensor(_LEVELS).index_select(0, codes.flatten().int()).view(codes.shape)
        return values.mul_(steps).view(band.shape)

    def repack(self, source: Band, out: Band, statistics: Statistics) -> None:
        self._encode(source.decode(), out, Statistics(), EXACT_FACTORS)

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        return 3e8

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: NDArray[Any] | None
    ) -> tuple[float, float]:
        from quantkit.kernels.fp4 import cpu_kernel

        kind, factors = FP4_TYPES[self.type], FACTORS[self.type]
        return cpu_kernel.encode(kind, factors, source.decode(), importance, out.parts[BLOCKS])

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice:
        self.encode(rows, out, statistics)
        steps, pairs = self._steps_and_pairs(out)

        def store(indices: Tensor) -> None:
            codes = pairs.new_tensor(_ASCENDING_CODES)[indices.int()].view(*pairs.shape[:2], 2, -1)
            pairs.copy_(codes[:, :, 0] | codes[:, :, 1] << 4)

        levels = rows.new_tensor([_LEVELS[code] for code in _ASCENDING_CODES])
        return Lattice(levels, steps.expand(-1, -1, 2 * pairs.shape[2]).reshape(rows.shape), None, store)

    def _steps_and_pairs(self, band: Band) -> tuple[Tensor, Tensor]:
        """Return float32 [blocks, groups, 1], and a view of the codes as [blocks, groups, bytes]."""
        import torch

        size, groups, _ = FP4_TYPES[self.type]
        blocks = band.parts[BLOCKS].view(-1, groups * (1 + size // 2))
        steps = blocks.new_tensor(_STEPS[self.type], dtype=torch.float32)[blocks[:, :groups, None].int()]
        return steps, blocks[:, groups:].view(len(blocks), groups, -1)

    def _encode(self, values: Tensor, out: Band, statistics: Statistics, factors: tuple[float, ...] = ()) -> Tensor:
        kind, factors, blocks = FP4_TYPES[self.type], factors or FACTORS[self.type], out.parts[BLOCKS]
        if values.is_cuda:
            from quantkit.kernels.fp4 import triton_kernel

            return triton_kernel.encode(kind, factors, values.contiguous(), statistics.importance, blocks)
        from quantkit.kernels.fp4 import cpu_kernel
        from quantkit.kernels.ggml.cpu_launch import as_arrays

        arrays = as_arrays(values.contiguous(), statistics.importance)
        return values.new_tensor([cpu_kernel.encode(kind, factors, *arrays, blocks.numpy())])
