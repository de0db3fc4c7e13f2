"""ggml's TQ1_0 and TQ2_0, for models that were trained with ternary weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantkit.core.encoding import ArrayBand, Band, Encoding, Statistics
from quantkit.encodings.ggml import BLOCKS, Ggml

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

TERNARY_TYPES = "TQ1_0", "TQ2_0"


@dataclass(frozen=True)
class GgmlTernary(Ggml):
    lattice = Encoding.lattice  # type: ignore[assignment]

    @property
    def cpu_kernels(self) -> str:
        return "numba"

    @property
    def tolerance(self) -> tuple[float, str]:
        return 0.01, "ternary weights, with one magnitude in each run of 256"

    def decode(self, band: Band) -> Tensor:
        import torch

        from quantkit.kernels import ternary

        blocks = band.parts[BLOCKS].view(band.shape[0] * band.shape[1] // ternary.BLOCK, -1)
        byte, factor = (torch.from_numpy(each).to(blocks.device) for each in ternary.digit_table(self.type))
        digits = (blocks[:, byte] * factor).short() * (3 if self.type == "TQ1_0" else 4) >> 8
        return ((digits - 1) * blocks[:, -2:].contiguous().view(torch.float16).float()).view(band.shape)

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        return 1e9

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: NDArray[Any] | None
    ) -> tuple[float, float]:
        from quantkit.kernels import ternary

        return ternary.encode(self.type, source.decode(), out.parts[BLOCKS])

    def _encode(self, values: Tensor, out: Band, statistics: Statistics) -> Tensor:
        import torch

        from quantkit.kernels import ternary

        if not values.is_cuda:
            return torch.tensor([ternary.encode(self.type, values.contiguous().numpy(), out.parts[BLOCKS].numpy())])
        x = values.reshape(-1, ternary.BLOCK).float()
        weights, places = (torch.from_numpy(each).to(x.device) for each in ternary.byte_table(self.type))
        absmax = x.abs().amax(1, keepdim=True)
        levels = x.sign() * (x.abs() >= absmax / 2)
        blocks = out.parts[BLOCKS].view(len(x), -1)
        blocks[:, :-2] = ((levels + 1)[:, weights] * places).sum(2) + ternary.ROUND_UP
        blocks.view(torch.float16)[:, -1:] = absmax
        return torch.stack([(levels * absmax.half() - x).square_().sum(1), x.square().sum(1)], 1)
