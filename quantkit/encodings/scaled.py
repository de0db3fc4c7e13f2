"""FP8 and INT8 weights: 8-bit codes with a scale per tensor, channel or block."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from quantkit.core.dtypes import FLOATS
from quantkit.core.encoding import ArrayBand, Band, Encoding, Lattice, Part, Statistics
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.dense import FusedEncoding
from quantkit.kernels.matmul import scaled_matmul
from quantkit.kernels.operand import CHANNEL, LANES, TENSOR, Block, MatmulResult, Operand

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray
    from torch import Tensor

CODES = "codes"
SCALES = "scales"
FP8 = "F8_E4M3"
INT8 = "I8"
CODE_LABELS = {FP8: "fp8", INT8: "int8"}


@dataclass(frozen=True)
class Scaled(FusedEncoding):
    """Each value is its code × the scale of its block. Blocks start at index 0, and the last may be partial."""

    codes: str  # FP8 or INT8
    block: Block
    scale_dtype: str = "F32"
    power_of_two: bool = False
    """Whether every scale is a power of two. A config's claim is not enough, since some checkpoints break it."""

    @property
    def label(self) -> str:
        return _label(self.codes, self.block, self.power_of_two)

    @property
    def needs_amax(self) -> bool:
        return self.block == TENSOR

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        scales = Part(self.scale_dtype, self.block.grid(shape), self.block.rows)
        return {CODES: Part(self.codes, shape), SCALES: scales}

    def transposed(self) -> Scaled:
        return replace(self, block=Block(self.block.columns, self.block.rows))

    def operand(self, band: Band) -> Operand:
        return Operand(band.parts[CODES], band.parts[SCALES], self.block, self.power_of_two)

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        whole_vectors = shape[1] % LANES == (self.block.columns or 0) % LANES == 0
        return whole_vectors and self.codes in CODE_LABELS and self.scale_dtype in FLOATS

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        from quantkit.kernels.scaled import cpu_launch

        return cpu_launch.dequantize(band.parts[CODES], band.parts[SCALES], self.block)

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        return 1e9 if self.decodes_arrays(shape) else 0

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: NDArray[Any] | None
    ) -> tuple[float, float]:
        from quantkit.kernels.scaled import cpu_launch

        old, absmax = source.encoding, cast("Any", statistics.amax if self.needs_amax else -1.0)
        if self.power_of_two and isinstance(old, Scaled) and (old.block, old.codes) == (self.block, self.codes):
            absmax = absmax if self.needs_amax else cpu_launch.absmax_that_keeps(source.parts[SCALES], old.codes == FP8)
        codes, scales = out.parts[CODES], out.parts[SCALES]
        return cpu_launch.quantize(source.decode(), codes, scales, self.block, self.power_of_two, absmax)

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice:
        import torch

        from quantkit.kernels.scaled.reference import multiply

        self.encode(rows, out, statistics)
        codes, ones = out.parts[CODES], torch.ones_like(rows)
        magnitudes = torch.arange(127 if self.codes == FP8 else 128, dtype=torch.uint8).view(codes.dtype).float()
        levels = torch.cat([-magnitudes[1:].flip(0), magnitudes])
        level_bytes = levels.to(codes.dtype).view(torch.uint8).to(rows.device)

        def store(indices: Tensor) -> None:
            torch.index_select(level_bytes, 0, indices.view(-1).int(), out=codes.view(torch.uint8).view(-1))

        steps = multiply(ones, out.parts[SCALES].float(), self.block, ones)
        return Lattice(levels.to(rows.device), steps, None, store)

    def matmul(self, inputs: Operand, band: Band, dtype: torch.dtype) -> MatmulResult | None:
        return scaled_matmul(inputs, self.operand(band), dtype)

    def reuse(
        self, source: Encoding, parts: Mapping[str, StoredTensor], shape: tuple[int, int]
    ) -> Mapping[str, StoredTensor] | None:
        """Keep the codes if the block sizes match, or if a per-tensor scale can be broadcast to every block."""
        if (
            isinstance(source, Scaled)
            and source.codes == self.codes
            and source.block in (self.block, TENSOR)
            and self.scale_dtype in (source.scale_dtype, "F32")
            and (source.power_of_two or not self.power_of_two)
        ):
            return {CODES: parts[CODES], SCALES: parts[SCALES].broadcast(self.block.grid(shape))}
        return None


@cache  # planning needs the label twice for each of tens of thousands of weights
def _label(codes: str, block: Block, power_of_two: bool) -> str:
    layout = {TENSOR: "tensor", CHANNEL: "channel"}.get(block) or "x".join(str(size or "all") for size in block)
    return f"{CODE_LABELS[codes]} {layout}{' ue8m0' if power_of_two else ''}"
