"""The `Encoding` interface: how a matrix's numbers are stored. Any two encodings convert through float32 rows.

An encoding must be frozen, hashable and picklable. Its module must not import torch at the top level, because `inspect`
loads every encoding: import torch inside the methods that compute.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import lcm
from typing import TYPE_CHECKING, Any, NamedTuple

from quantkit.core.dtypes import FLOATS
from quantkit.core.stored_tensor import Shape, StoredTensor

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray
    from torch import Tensor

    from quantkit.kernels.operand import MatmulResult, Operand

CPU_BAND_ELEMENTS = 1 << 19
"""Elements that a CPU processes at once, so that scratch memory stays in cache. Larger bands are done in pieces."""

_SCALE_DTYPES = (*FLOATS, "F8_E4M3")  # E8M0 has no zero


def band_height(elements: int, columns: int, alignment: int) -> int:
    """Return the most rows that fit in `elements`, rounded down to a multiple of `alignment` but never to zero."""
    return max(1, elements // columns // alignment) * alignment


class Part(NamedTuple):
    """One of the tensors that an encoding stores for a matrix, such as its codes or its scales."""

    dtype: str
    shape: Shape
    covers_rows: int | None = 1
    """How many matrix rows each row of this part covers. None if the part applies to the whole matrix."""


class Packing(NamedTuple):
    """The positions of the float scales inside a packed byte tensor, so that a copy can find NaN without decoding."""

    block_bytes: int
    exponents: tuple[Mapping[int, int], ...]
    """For each scale in a block, {byte offset: mask of exponent bits}. All bits set means NaN or infinity."""


@dataclass(frozen=True)
class Statistics:
    """Facts about the whole weight that `Encoding.encode` may need while it sees only one band."""

    amax: float | None = None
    """The absmax of the weight and of all weights that share its scale. Set only if `Encoding.needs_amax`."""
    importance: Tensor | None = None
    """The mean squared activation of each input column, as in an imatrix: float32 [columns]. None if not measured."""
    shape: tuple[int, int] = (0, 0)
    """The (rows, columns) of the whole matrix that the band comes from."""


@dataclass(frozen=True)
class Band:
    """Consecutive rows of an encoded matrix, in memory. `parts` are contiguous, and match `encoding.parts(shape)`."""

    encoding: Encoding
    shape: tuple[int, int]
    parts: Mapping[str, Tensor]

    def decode(self) -> Tensor:
        return self.encoding.decode(self)

    def rows(self, start: int, stop: int) -> Band:
        """Return a view of some rows. `start` must be a multiple of the encoding's row alignment."""
        parts = dict(self.parts)
        for key, (top, bottom) in self.encoding.part_rows(self.shape, start, stop).items():
            parts[key] = parts[key][top:bottom]
        return Band(self.encoding.for_rows(range(start, stop)), (stop - start, self.shape[1]), parts)


class ArrayBand(NamedTuple):
    """A `Band` in contiguous numpy arrays, for compiled CPU kernels. bf16 is held as uint16, and FP8 as uint8."""

    encoding: Encoding
    shape: tuple[int, int]
    parts: Mapping[str, NDArray[Any]]

    def decode(self) -> NDArray[Any]:
        return self.encoding.decode_arrays(self)


class Lattice(NamedTuple):
    """The quantization grid that GPTQ rounds a band to. With the scales fixed, each value is step × level − offset."""

    levels: Tensor
    """The grid's unscaled values: float32, ascending, at most 256."""
    steps: Tensor
    offsets: Tensor | None
    """`steps` and `offsets` are float32 [rows, columns], one for each weight. None means that there are no offsets."""
    store: Callable[[Tensor], None]
    """Writes the band's codes, given each weight's index into `levels` as uint8 [rows, columns]."""


class Strips(NamedTuple):
    """How GPTQ rounds a band whose codes each stand for several weights: `Encoding.strip_width` columns at a time."""

    values: Tensor
    channels: Tensor
    """`values` are the weights as they are stored, and `channels` the input channel of each of them."""
    round: Callable[[int, Tensor, Tensor], Tensor]
    """Takes a strip's number, its [rows, width] targets and its columns' importance. Returns the rounded values."""
    store: Callable[[], None]
    """Writes the band, once every strip has been rounded."""


class Encoding(ABC):
    """A way to store a matrix. Implement `label`, `parts` and `decode`, and `encode` too if the encoding is written."""

    decoding_depends_on_device = False
    """Whether `decode` sums floats, so that two devices may differ in the last bits."""

    @property
    @abstractmethod
    def label(self) -> str:
        """A short name for tables, such as "fp8 128x128"."""

    @abstractmethod
    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        """Describe the tensors that are stored for a matrix of this shape, by key."""

    @abstractmethod
    def decode(self, band: Band) -> Tensor:
        """Dequantize the band to float32 [rows, columns], on the band's device. Callers never modify the result."""

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        """Quantize contiguous float32 `rows` into `out`. Write every part of `out`, and do not modify `rows`."""
        raise NotImplementedError(f"{self.label} can only be decoded")

    @property
    def quantized(self) -> bool:
        return self.value_dtype is None

    @property
    def value_dtype(self) -> str | None:
        """For an unquantized encoding, the dtype that holds its values without loss. Otherwise None."""
        return None

    @property
    def cpu_kernels(self) -> str:
        """The library that runs `encode` and `decode` on a CPU, as reports name it."""
        return "torch"

    @property
    def needs_amax(self) -> bool:
        """Whether `encode` needs `Statistics.amax`, which costs one more pass over the source."""
        return False

    @property
    def multiples(self) -> tuple[int, int]:
        """The numbers that a matrix's rows and columns must be divisible by. Other matrices stay unquantized."""
        return 1, 1

    @property
    def tolerance(self) -> tuple[float, str] | None:
        """For a type such as ternary: the largest relative error to accept, and words for the weights that it suits."""
        return None

    @property
    def strip_width(self) -> int:
        """How many neighbouring columns must be rounded together. If more than one, GPTQ calls `strips`."""
        return 1

    def depends_on_device(self, weighted: bool) -> bool:
        """Whether two devices may encode different bytes, in which case one cannot resume the other's conversion.

        `weighted` says whether `Statistics.importance` will be given.
        """
        return True

    def row_alignment(self, shape: tuple[int, int]) -> int:
        """Return the number that every band's first row must be a multiple of, in a matrix of this shape."""
        return lcm(*(part.covers_rows or 1 for part in self.parts(shape).values()))

    def part_rows(self, shape: tuple[int, int], start: int, stop: int) -> dict[str, tuple[int, int]]:
        """Map a range of matrix rows to each part's range of rows. Parts for the whole matrix are left out."""
        steps = {key: part.covers_rows for key, part in self.parts(shape).items()}
        return {key: (start // step, -(-stop // step)) for key, step in steps.items() if step}

    def for_rows(self, rows: Sequence[int]) -> Encoding:
        """Return the encoding of a band that is made of these rows. Override this if decoding depends on the row."""
        return self

    def transposed(self) -> Encoding | None:
        """Return the encoding that decodes the transposed parts to the transposed matrix, or None if there is none."""
        return None

    def reuse(
        self, source: Encoding, parts: Mapping[str, StoredTensor], shape: tuple[int, int]
    ) -> Mapping[str, StoredTensor] | None:
        """Return stored tensors of `source` that can serve as this encoding's parts without loss, or None to re-encode.

        Each tensor is copied, or upcast if the part has a wider dtype.
        """
        return parts if source == self else None

    def holds(self, source: Encoding) -> bool:
        """Whether `repack` is lossless for every band of `source`. If a value does change, the conversion fails."""
        return False

    def repack(self, source: Band, out: Band, statistics: Statistics) -> None:
        """Fill `out` with the codes and scales of `source`. Called only if `holds(source.encoding)` is true."""
        self.encode(source.decode(), out, statistics)

    def tensor_scale(self, band: Band) -> Tensor | None:
        """Return the float32 that multiplies the whole matrix, as NVFP4 has one, so that a `repack` can keep it."""
        return None

    def packing(self, key: str) -> Packing | None:
        """Locate the scales in the part `key`, if it packs floats into bytes. Return None for any other part."""
        return None

    def scale_keys(self, shape: tuple[int, int]) -> list[str]:
        """Return the keys of the parts that hold float scales, where a zero over other codes than zero is damage.

        The default is the float parts that have "scale" in their key.
        """
        return [key for key, part in self.parts(shape).items() if "scale" in key and part.dtype in _SCALE_DTYPES]

    def amax(self, band: Band) -> Tensor:
        """Return partial maxima of the band's absolute values, as float32. The largest of them is the absmax."""
        return band.decode().abs().amax(1)

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice | None:
        """Choose the scales for `rows`, and return the grid for GPTQ to round to.

        If this returns None, calibration calls `encode` several times instead, which is slower and less accurate.
        """
        return None

    def strips(self, rows: Tensor, channels: Tensor, out: Band, statistics: Statistics) -> Strips:
        """Prepare GPTQ's rounding if `strip_width` is more than one. `channels` gives each weight's input channel."""
        raise NotImplementedError

    def stored_importance(self, importance: Tensor) -> Tensor | None:
        """Reduce an importance for each weight, [rows, columns], to the `Statistics.importance` of `encode`."""
        return importance.mean(0)

    def matmul(self, inputs: Operand, band: Band, dtype: torch.dtype) -> MatmulResult | None:
        """Compute quantized `inputs` @ band.T without dequantizing. If this returns None, the runner dequantizes."""
        return None

    def transcode(self, source: Band, out: Band, statistics: Statistics) -> Tensor:
        """Fill `out` from a band in any encoding, and measure the error. Override this to fuse those steps.

        Return partial sums of shape [n, 2]: column 0 adds up to the squared error, and column 1 to the squared source
        values. If a source value or a result is NaN or infinite, the sums must be too.
        """
        import torch

        (height, columns), sums = out.shape, []
        alignment = lcm(source.encoding.row_alignment(source.shape), self.row_alignment(out.shape))
        on_gpu = next(iter(out.parts.values())).is_cuda
        step = height if on_gpu else band_height(CPU_BAND_ELEMENTS, columns, alignment)
        for start in range(0, height, step):
            source_piece, out_piece = (band.rows(start, min(start + step, height)) for band in (source, out))
            rows = source_piece.decode().contiguous()
            if self.holds(source.encoding):
                self.repack(source_piece, out_piece, statistics)
            else:
                self.encode(rows, out_piece, statistics)
            sums.append(torch.stack([(out_piece.decode() - rows).square_().sum(1), rows.square().sum(1)], dim=1))
        return torch.cat(sums)

    # Compiled CPU kernels are optional. `convert` uses them, and needs no torch, where both encodings have one.

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        """Whether `decode_arrays` takes the bands of a matrix of this shape."""
        return False

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        """Return the values that `decode` gives, as contiguous float32 or bf16. Callers never modify the result."""
        raise NotImplementedError

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        """About how many weights a second `encode_arrays` does on one core, or 0 if it does not take this shape.

        `--device auto` stays on the CPU if by this estimate a GPU would not make up for the time it takes to start.
        """
        return 0

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: NDArray[Any] | None
    ) -> tuple[float, float]:
        """Fill `out` from `source` with compiled kernels. Return the sums of squared errors and of squared values.

        `importance` replaces `statistics.importance`. If a sum is not finite, the band is encoded again with
        `transcode`, which finds the cause.
        """
        raise NotImplementedError


class InputRounding(ABC):
    """Fake quantization of activations, for schemes other than FP8 or INT8 codes with a float scale."""

    @property
    @abstractmethod
    def label(self) -> str:
        """A short name for reports, such as "mxfp4"."""

    @abstractmethod
    def round(self, values: Tensor, scale: Tensor | None) -> Tensor:
        """Quantize and dequantize `values`, which are contiguous float32 [tokens, columns], and return float32.

        For static activations, `scale` is the module's entry in `Checkpoint.input_scales`, as a float32 scalar.
        """
