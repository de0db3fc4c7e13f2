"""Unquantized weights, and the base class through which they share fused kernels with FP8 and INT8 weights."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from math import gcd, lcm
from typing import TYPE_CHECKING, Any

from quantkit.core.checkpoint import Weight, as_matrix_shape
from quantkit.core.dtypes import FLOATS
from quantkit.core.encoding import CPU_BAND_ELEMENTS, ArrayBand, Band, Encoding, Part, Statistics, band_height
from quantkit.core.stored_tensor import StoredTensor
from quantkit.kernels import scaled as kernels
from quantkit.kernels.operand import TENSOR, Operand

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray
    from torch import Tensor


VALUES = "values"
_LABELS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}


class FusedEncoding(Encoding):
    """An encoding that one fused kernel converts to any other of its kind, with no float32 copy in memory."""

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


@dataclass(frozen=True)
class Dense(FusedEncoding):
    """Plain values of `dtype`. Encoding rounds to nearest, ties to even."""

    dtype: str

    @property
    def label(self) -> str:
        return _LABELS.get(self.dtype, self.dtype.lower())

    @property
    def value_dtype(self) -> str:
        return self.dtype

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {VALUES: Part(self.dtype, shape)}

    def transposed(self) -> Dense:
        return self

    def operand(self, band: Band) -> Operand:
        return Operand(band.parts[VALUES])

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        return self.dtype in FLOATS

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        if self.dtype != "F16":
            return band.parts[VALUES]
        from quantkit.kernels.scaled import cpu_launch

        return cpu_launch.widen_half(band.parts[VALUES])

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        return 2e9 if self.dtype in FLOATS else 0

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: NDArray[Any] | None
    ) -> tuple[float, float]:
        from quantkit.kernels.scaled import cpu_launch

        return cpu_launch.cast(source.decode(), out.parts[VALUES])


def is_dense(weight: Weight | Band) -> bool:
    """Whether the values are stored as they are. An unquantized weight that is `Rearranged` does not count."""
    return isinstance(weight.encoding, Dense)


def as_values(band: Band, dtype: torch.dtype) -> Tensor:
    """Return the band's values in `dtype`, without a copy if they are already stored that way."""
    return (band.parts[VALUES] if is_dense(band) else band.decode()).to(dtype)


def float_band(rows: Tensor) -> Band:
    return Band(Dense("F32"), (rows.shape[0], rows.shape[1]), {VALUES: rows.contiguous()})


def float_arrays(values: Any) -> ArrayBand:
    """Wrap a numpy matrix of float32, or of bf16 as uint16, as a band."""
    import numpy as np

    return ArrayBand(
        Dense("BF16" if values.dtype == np.uint16 else "F32"), values.shape, {VALUES: np.ascontiguousarray(values)}
    )


def as_matrix(weight: Weight) -> Weight:
    """View an unquantized weight of any rank as the matrix that its encoding works on."""
    shape = as_matrix_shape(weight.shape)
    if is_dense(weight):
        return dense_weight(weight.name, weight.parts[VALUES].reshaped(shape))
    return weight._replace(shape=shape)


def dense_weight(name: str, tensor: StoredTensor) -> Weight:
    return Weight(name, tensor.shape, Dense(tensor.dtype), {VALUES: tensor})
