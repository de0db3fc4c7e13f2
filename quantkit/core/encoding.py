"""How numbers are encoded: the protocol that lets any two formats meet at float32 rows.

An encoding is a frozen, hashable, picklable value. Defining one must not import torch, since `inspect`
loads every encoding; import it inside the methods that compute.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import lcm
from typing import TYPE_CHECKING, NamedTuple

from quantkit.core.stored_tensor import Shape, StoredTensor

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from quantkit.kernels.operand import MatmulResult, Operand

CPU_BAND_ELEMENTS = 1 << 19
"""Few enough for the scratch memory to stay in a CPU's cache. A band that has to be longer is worked in pieces."""


def band_height(elements: int, columns: int, alignment: int) -> int:
    """The most rows within `elements` that are a multiple of `alignment`, and at least one such multiple."""
    return max(1, elements // columns // alignment) * alignment


class Part(NamedTuple):
    """One of the tensors that an encoding stores for a matrix, such as its codes or its scales."""

    dtype: str
    shape: Shape
    covers_rows: int | None = 1
    """Rows of the matrix behind each row of this part; None if the part belongs to the whole matrix."""


class Packing(NamedTuple):
    """Where the scales lie in a part of bytes, so that a copy can check them without decoding."""

    block_bytes: int
    exponents: tuple[Mapping[int, int], ...]
    """For each scale of a block, masks by byte. It is NaN or infinite if all those bits are set."""


@dataclass(frozen=True)
class Statistics:
    """What an encoder may need to know beyond the rows in hand."""

    amax: float | None = None
    """Largest magnitude in the weight and those that share its scale. Set if `Encoding.needs_amax`."""
    importance: Tensor | None = None
    """Mean square of each input column, float32 [columns], where activations were measured."""
    shape: tuple[int, int] = (0, 0)
    """Of the whole matrix, of which a band is some rows."""


@dataclass(frozen=True)
class Band:
    """Consecutive rows of a matrix in memory: contiguous tensors shaped as `encoding.parts(shape)` says."""

    encoding: Encoding
    shape: tuple[int, int]
    parts: Mapping[str, Tensor]

    def decode(self) -> Tensor:
        return self.encoding.decode(self)

    def rows(self, start: int, stop: int) -> Band:
        """A view of some rows. `start` is a multiple of the encoding's row alignment."""
        parts = dict(self.parts)
        for key, (top, bottom) in self.encoding.part_rows(self.shape, start, stop).items():
            parts[key] = parts[key][top:bottom]
        return Band(self.encoding, (stop - start, self.shape[1]), parts)


class Lattice(NamedTuple):
    """The values that each weight of a band can take once the scales are chosen: step × level − offset."""

    levels: Tensor
    """Float32, ascending. There are at most 256."""
    steps: Tensor
    offsets: Tensor | None
    """Both float32, in the band's shape."""
    store: Callable[[Tensor], None]
    """Completes the band from each weight's index into `levels`, as uint8."""


class Encoding(ABC):
    """Subclasses give `label`, `parts` and `decode`, and `encode` if they are ever written. The rest has defaults."""

    @property
    @abstractmethod
    def label(self) -> str:
        """A short name for tables, such as "fp8 128x128"."""

    @abstractmethod
    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        """The tensors stored for a matrix of this shape."""

    @abstractmethod
    def decode(self, band: Band) -> Tensor:
        """The band's values as float32 [rows, columns], on its device. Callers do not modify the result."""

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        """Fill every part of `out` from contiguous float32 `rows`, which must be left as they are."""
        raise NotImplementedError(f"{self.label} can only be decoded")

    @property
    def quantized(self) -> bool:
        return True

    @property
    def value_dtype(self) -> str | None:
        """The type that holds the values without loss, if they are not quantized."""
        return None

    @property
    def cpu_kernels(self) -> str:
        """What computes it on a CPU, for reports."""
        return "torch"

    @property
    def needs_amax(self) -> bool:
        """Whether `encode` needs `Statistics.amax`, which costs one more pass over the source."""
        return False

    @property
    def multiples(self) -> tuple[int, int]:
        """What a matrix's rows and columns must be multiples of. Other matrices stay unquantized."""
        return 1, 1

    def depends_on_device(self, weighted: bool) -> bool:
        """Whether two devices may encode it differently, with or without importance. Then no run resumes another's."""
        return True

    def row_alignment(self, shape: tuple[int, int]) -> int:
        """Bands of a matrix of this shape start at multiples of this row."""
        return lcm(*(part.covers_rows or 1 for part in self.parts(shape).values()))

    def part_rows(self, shape: tuple[int, int], start: int, stop: int) -> dict[str, tuple[int, int]]:
        """The rows of each part behind these rows of the matrix. Parts that belong to all of it are left out."""
        steps = {key: part.covers_rows for key, part in self.parts(shape).items()}
        return {key: (start // step, -(-stop // step)) for key, step in steps.items() if step}

    def transposed(self) -> Encoding | None:
        """The encoding that reads the transposed parts as the transposed matrix, if there is one."""
        return None

    def reuse(
        self, source: Encoding, parts: Mapping[str, StoredTensor], shape: tuple[int, int]
    ) -> Mapping[str, StoredTensor] | None:
        """Stored tensors that can serve as this encoding's parts without loss, or None to re-encode.

        Each is copied, or widened if the part has a wider dtype.
        """
        return parts if source == self else None

    def holds(self, source: Encoding) -> bool:
        """Whether `repack` keeps the values of any band of `source`. A conversion that finds otherwise is refused."""
        return False

    def repack(self, source: Band, out: Band, statistics: Statistics) -> None:
        """Fill `out` with the codes and scales of a band that this encoding `holds`."""
        self.encode(source.decode(), out, statistics)

    def packing(self, key: str) -> Packing | None:
        """For a part that holds floats which its dtype does not show."""
        return None

    def amax(self, band: Band) -> Tensor:
        """Float32 magnitudes whose maximum is the band's largest."""
        return band.decode().abs().amax(1)

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice | None:
        """Choose scales for `rows`, and leave the rounding to calibration.

        With None, calibration calls `encode` several times instead, which is slower and gains less.
        """
        return None

    def stored_importance(self, importance: Tensor) -> Tensor | None:
        """`Statistics.importance` for a band in which each weight has this importance."""
        return importance.mean(0)

    def matmul(self, inputs: Operand, band: Band, dtype: torch.dtype) -> MatmulResult | None:
        """Quantized `inputs` times the band transposed, without decoding it. With None, the runner decodes."""
        return None

    def transcode(self, source: Band, out: Band, statistics: Statistics) -> Tensor:
        """Fill `out` from a band in any encoding, and measure the error. Override it to fuse the steps.

        Returns [n, 2] partial sums: the first column adds up to the squared error, the second to the
        squared source values. They are not finite if a source value or a result is not.
        """
        import torch

        (height, columns), sums = out.shape, []
        unit = lcm(source.encoding.row_alignment(source.shape), self.row_alignment(out.shape))
        on_gpu = next(iter(out.parts.values())).is_cuda
        step = height if on_gpu else band_height(CPU_BAND_ELEMENTS, columns, unit)
        for start in range(0, height, step):
            given, made = (band.rows(start, min(start + step, height)) for band in (source, out))
            rows = given.decode().contiguous()
            if self.holds(source.encoding):
                self.repack(given, made, statistics)
            else:
                self.encode(rows, made, statistics)
            sums.append(torch.stack([(made.decode() - rows).square_().sum(1), rows.square().sum(1)], dim=1))
        return torch.cat(sums)


class InputRounding(ABC):
    """How engines round the inputs of a quantized weight, where that is not to 8-bit codes under a float scale."""

    @property
    @abstractmethod
    def label(self) -> str:
        """A short name for reports, such as "mxfp4"."""

    @abstractmethod
    def round(self, values: Tensor, scale: Tensor | None) -> Tensor:
        """The float32 values that stand for `values`, which are contiguous float32 [tokens, columns].

        `scale` is the module's entry in `Checkpoint.input_scales` as a float32 scalar, if the activations are static.
        """
