"""MLX's numbers: affine groups, and the norms that it stores with 1 added.

A weight is scale × code + bias. A row's codes are one stream of bits, lowest first, which MLX stores as uint32.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantkit.api import ArrayBand, Band, Encoding, Lattice, Part, Statistics
from quantkit_mlx.search import Grid

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

CODES, SCALES, BIASES = "weight", "scales", "biases"
BITS, GROUP_SIZES = (2, 3, 4, 5, 6, 8), (32, 64, 128)


@dataclass(frozen=True)
class Affine(Grid, Encoding):
    @property
    def label(self) -> str:
        return f"q{self.bits} g{self.group}"

    @property
    def multiples(self) -> tuple[int, int]:
        return 1, self.group

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        (rows, columns), numbers = shape, Part(self.dtype, (shape[0], shape[1] // self.group))
        return {CODES: Part("U8", (rows, columns * self.bits // 8)), SCALES: numbers, BIASES: numbers}

    def decode(self, band: Band) -> Tensor:
        import torch

        packed = band.parts[CODES].reshape(-1, self.bits)
        words = torch.nn.functional.pad(packed, (0, 8 - self.bits)).view(torch.int64)
        codes: Tensor = (words >> self._shifts(words) & 2**self.bits - 1).float().view(band.shape[0], -1, self.group)
        return codes.mul_(band.parts[SCALES][..., None]).add_(band.parts[BIASES][..., None]).view(band.shape)

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        scales, biases = self._choose(rows, out, statistics)
        steps = (rows.view(len(rows), -1, self.group) - biases).div_(scales).nan_to_num_(0, 0, 0)
        self._pack(steps.round_().clamp_(0, 2**self.bits - 1), out)

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice:
        numbers = self._choose(rows, out, statistics)
        scales, biases = (each.expand(-1, -1, self.group).reshape(rows.shape) for each in numbers)
        return Lattice(rows.new_tensor(range(2**self.bits)), scales, -biases, lambda codes: self._pack(codes, out))

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        return True

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        from quantkit_mlx import cpu_kernels

        values: NDArray[Any] = cpu_kernels.decode(self, *(band.parts[key] for key in (CODES, SCALES, BIASES)))
        return values.reshape(band.shape)

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        return 3e8

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: NDArray[Any] | None
    ) -> tuple[float, float]:
        from quantkit_mlx import cpu_kernels

        return cpu_kernels.encode(
            self, source.decode(), importance, *(out.parts[key] for key in (CODES, SCALES, BIASES))
        )

    def _choose(self, rows: Tensor, out: Band, statistics: Statistics) -> tuple[Tensor, Tensor]:
        """Write the scales and the biases, and return them as float32 [rows, groups, 1]."""
        import torch

        importance, scales, biases = statistics.importance, out.parts[SCALES], out.parts[BIASES]
        if rows.is_cuda:
            from quantkit_mlx import triton_kernel

            triton_kernel.choose(self, rows, importance, scales, biases)
        else:
            from quantkit_mlx import cpu_kernels

            found = cpu_kernels.choose(self, rows.numpy(), None if importance is None else importance.numpy())
            for part, values in zip((scales, biases), found, strict=True):
                part.copy_(torch.from_numpy(values).view(part.shape))
        return scales.float()[..., None], biases.float()[..., None]

    def _pack(self, codes: Tensor, out: Band) -> None:
        import torch

        words = (codes.reshape(-1, 8).long() << self._shifts(codes)).sum(1, keepdim=True)
        out.parts[CODES].view(-1, self.bits).copy_(words.view(torch.uint8)[:, : self.bits])

    def _shifts(self, like: Tensor) -> Tensor:
        import torch

        return torch.arange(0, 8 * self.bits, self.bits, device=like.device)


@dataclass(frozen=True)
class PlusOne(Encoding):
    """The weight of a norm that multiplies by 1 + weight in transformers, and by the stored sum in mlx-lm."""

    dtype: str

    @property
    def label(self) -> str:
        return f"{self.dtype.lower()} + 1"

    @property
    def value_dtype(self) -> str:
        return self.dtype

    def depends_on_device(self, weighted: bool) -> bool:
        return False

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {CODES: Part(self.dtype, shape)}

    def decode(self, band: Band) -> Tensor:
        return band.parts[CODES].float() - 1

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        out.parts[CODES].copy_(rows + 1)
