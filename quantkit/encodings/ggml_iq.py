"""ggml's codebook types, IQ1 to IQ3, in which each group of eight weights is an entry of a fixed table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantkit.core.encoding import ArrayBand, Band, Encoding, Statistics, Strips
from quantkit.encodings.ggml import BLOCKS, Ggml
from quantkit.kernels import iq

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


@dataclass(frozen=True)
class GgmlIq(Ggml):
    lattice = Encoding.lattice  # type: ignore[assignment]

    @property
    def cpu_kernels(self) -> str:
        return "numba"

    @property
    def strip_width(self) -> int:
        return iq.STRIP

    def depends_on_device(self, weighted: bool) -> bool:
        return True

    def decode(self, band: Band) -> Tensor:
        import torch

        blocks = band.parts[BLOCKS].contiguous()
        iq.backend_for(blocks.device).decode(
            self.type, blocks, out := blocks.new_empty(band.shape, dtype=torch.float32)
        )
        return out

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        return True

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        import numpy as np

        from quantkit.kernels.iq import cpu_arrays

        cpu_arrays.decode(self.type, band.parts[BLOCKS], out := np.empty(band.shape, np.float32))
        return out

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        return 2e7

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: NDArray[Any] | None
    ) -> tuple[float, float]:
        from quantkit.kernels.iq import cpu_arrays

        return cpu_arrays.encode(self.type, source.decode(), importance, out.parts[BLOCKS])

    def strips(self, rows: Tensor, channels: Tensor, out: Band, statistics: Statistics) -> Strips:
        """Fix each block's scale d now. The sub-blocks' scales and codebook entries follow GPTQ's corrected weights."""
        import torch

        backend = iq.backend_for(rows.device)
        d = backend.choose_d(self.type, rows, statistics.importance).T.contiguous()
        records = rows.new_empty(rows.shape[1] // iq.STRIP, len(rows), iq.STRIP, dtype=torch.uint8)

        def round(strip: int, targets: Tensor, importance: Tensor) -> Tensor:
            return backend.round_strip(self.type, targets, importance, d[strip * iq.STRIP // iq.BLOCK], records[strip])

        def store() -> None:
            backend.pack(self.type, records.transpose(0, 1).contiguous(), out.parts[BLOCKS])

        return Strips(rows, channels, round, store)

    def _encode(self, values: Tensor, out: Band, statistics: Statistics) -> Tensor:
        backend = iq.backend_for(values.device)
        return backend.encode(self.type, values.contiguous(), statistics.importance, out.parts[BLOCKS])
