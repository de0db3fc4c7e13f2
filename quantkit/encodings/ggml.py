"""ggml's quantized types, such as Q4_K. Each row is a sequence of fixed-size blocks that contain their own scales."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantkit.core.encoding import ArrayBand, Band, Encoding, Lattice, Packing, Part, Statistics
from quantkit.core.errors import CheckpointError
from quantkit.encodings.dense import VALUES, Dense
from quantkit.io.containers.ggml_types import GGML_TYPES
from quantkit.kernels import ggml

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

BLOCKS = "blocks"
ENCODABLE = tuple(ggml.BLOCK_TYPES)

_READ_DIRECTLY = (Dense("BF16"), Dense("F16"), Dense("F32"))


def _fp16_at(*first_bytes: int) -> tuple[dict[int, int], ...]:
    """Return the `Packing.exponents` masks of float16 scales that start at these byte offsets."""
    return tuple({first + 1: 0x7C} for first in first_bytes)


_EXPONENTS = {
    **{
        name: _fp16_at(*(each.d_offset, each.d_offset + 2)[: 1 + each.grid.affine])
        for name, each in ggml.BLOCK_TYPES.items()
    },
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "Q1_0", "Q2_0"), _fp16_at(0)),
    "TQ1_0": _fp16_at(52),
    "TQ2_0": _fp16_at(64),
    "IQ1_M": ({53: 0xC0, 55: 0x70},),  # a float16 spread over the top nibbles of four words
    "MXFP4": ({0: 0xFF},),
    "NVFP4": (),  # ggml reads every byte as a finite scale
    "F8_E4M3": ({0: 0x7F},),
}


def _decode_q2_0(blocks: Tensor) -> Tensor:
    """A block is a float16 scale and 64 codes of two bits, lowest first, which stand for -1, 0, 1 and 2."""
    import torch

    each = blocks.reshape(-1, GGML_TYPES["Q2_0"].block_bytes)
    codes = (each[:, 2:, None] >> each.new_tensor([0, 2, 4, 6])) & 3
    scales = each[:, :2].reshape(-1).clone().view(torch.float16).float()
    return ((codes.flatten(1).float() - 1) * scales[:, None]).view(len(blocks), -1)


def _decode_f8_e4m3(blocks: Tensor) -> Tensor:
    import torch

    return blocks.view(torch.float8_e4m3fn).float()


_TORCH_DECODERS = {"Q2_0": _decode_q2_0, "F8_E4M3": _decode_f8_e4m3}  # the `gguf` package lacks these


@dataclass(frozen=True)
class Ggml(Encoding):
    """This class encodes the types in `ENCODABLE`, and decodes any. `ggml_encoding` knows the subclass for others."""

    type: str  # a key of GGML_TYPES

    @property
    def label(self) -> str:
        return self.type.lower()

    @property
    def cpu_kernels(self) -> str:
        return "numba" if self.type in ENCODABLE else "torch" if self.type in _TORCH_DECODERS else "gguf"

    def depends_on_device(self, weighted: bool) -> bool:
        return self.type in ENCODABLE and ggml.is_searched(self.type, weighted)

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        return {BLOCKS: Part("U8", (shape[0], GGML_TYPES[self.type].nbytes(shape[1])))}

    def packing(self, key: str) -> Packing:
        return Packing(GGML_TYPES[self.type].block_bytes, _EXPONENTS[self.type])

    def decode(self, band: Band) -> Tensor:
        if self.type in ENCODABLE:
            return ggml.decode(self.type, band.parts[BLOCKS])
        if decoder := _TORCH_DECODERS.get(self.type):
            return decoder(band.parts[BLOCKS])

        import gguf
        import torch

        blocks = band.parts[BLOCKS]
        try:
            values = gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[self.type])
        except (KeyError, NotImplementedError):
            raise CheckpointError(
                f"Neither quantkit nor the installed gguf package can decode {self.type}. "
                "Upgrade gguf, or start from a file of another type."
            ) from None
        return torch.from_numpy(values).to(blocks.device)

    def encode(self, rows: Tensor, out: Band, statistics: Statistics) -> None:
        self._encode(rows, out, statistics)

    def transcode(self, source: Band, out: Band, statistics: Statistics) -> Tensor:
        # GPU kernels upcast as they load. On a CPU, upcasting once here avoids doing so in every step.
        direct = source.encoding in _READ_DIRECTLY and source.parts[VALUES].is_cuda
        return self._encode(source.parts[VALUES] if direct else source.decode(), out, statistics)

    def decodes_arrays(self, shape: tuple[int, int]) -> bool:
        return self.type in ENCODABLE

    def decode_arrays(self, band: ArrayBand) -> NDArray[Any]:
        import numpy as np

        from quantkit.kernels.ggml import cpu_arrays

        cpu_arrays.decode(self.type, band.parts[BLOCKS], out := np.empty(band.shape, np.float32))
        return out

    def encoding_speed(self, shape: tuple[int, int], weighted: bool) -> float:
        return 0 if self.type not in ENCODABLE else 5e7 if ggml.is_searched(self.type, weighted) else 1e9

    def encode_arrays(
        self, source: ArrayBand, out: ArrayBand, statistics: Statistics, importance: NDArray[Any] | None
    ) -> tuple[float, float]:
        from quantkit.kernels.ggml import cpu_arrays

        legacy_rule = not ggml.is_searched(self.type, importance is not None)
        sums = cpu_arrays.encode(self.type, source.decode(), importance, legacy_rule, out.parts[BLOCKS])
        return sum(sums[0].tolist()), sum(sums[1].tolist())

    def lattice(self, rows: Tensor, out: Band, statistics: Statistics) -> Lattice:
        import torch

        scales = ggml.choose_scales(self.type, rows, statistics.importance)
        grid = scales.grid
        steps, offsets = (each.repeat_interleave(grid.sub_size, 1) for each in scales.steps_and_offsets(len(rows)))
        levels = rows.new_tensor(ggml.LEVELS if grid.nonlinear else range(grid.low, grid.high + 1))

        def store(indices: Tensor) -> None:
            ggml.pack(scales, indices.view(torch.int8) + grid.low, out.parts[BLOCKS])  # for Q8_0, int8 wraps correctly

        return Lattice(levels, steps, offsets if grid.affine else None, store)

    def _encode(self, values: Tensor, out: Band, statistics: Statistics) -> Tensor:
        if self.type not in ENCODABLE:
            raise CheckpointError(f"quantkit cannot encode {self.type}.")
        return ggml.encode(self.type, values, statistics.importance, out.parts[BLOCKS])
