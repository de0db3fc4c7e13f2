"""A checkpoint as every command sees it, whatever format it was stored in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.core.encoding import Encoding, InputRounding
from quantkit.core.stored_tensor import Shape, StoredTensor

Json = dict[str, Any]


def as_matrix_shape(shape: Shape) -> tuple[int, int]:
    """A vector is one row. A tensor of higher rank has one for each index of its first axis."""
    return (shape[0], prod(shape[1:])) if len(shape) > 1 else (1, prod(shape))


class Weight(NamedTuple):
    """A tensor of the model, under its Hugging Face name.

    A matrix has the parts that its encoding lists. A stack of matrices has one more leading axis on
    every part. Only unquantized weights have other ranks, and their encodings see them by `as_matrix_shape`.
    """

    name: str
    shape: Shape
    encoding: Encoding
    parts: Mapping[str, StoredTensor]

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def parameters(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The shape of a matrix, or of each matrix of a stack."""
        return self.shape[-2], self.shape[-1]

    def at(self, index: int) -> Weight:
        """One matrix of a stack."""
        parts = {key: part.at(index) for key, part in self.parts.items()}
        return Weight(self.name, self.shape[1:], self.encoding, parts)

    def rows(self, start: int, stop: int) -> Weight:
        """A band of a matrix. `start` is a multiple of the encoding's row alignment."""
        parts = dict(self.parts)
        for key, bounds in self.encoding.part_rows(self.matrix_shape, start, stop).items():
            parts[key] = parts[key].rows(*bounds)
        return Weight(self.name, (stop - start, self.shape[1]), self.encoding, parts)


class Activations(NamedTuple):
    """How an engine quantizes the inputs of the quantized weights."""

    dtype: str = "F8_E4M3"
    """F8_E4M3 or I8."""
    strategy: str = "token"
    """"token", "group" or "tensor"."""
    dynamic: bool = True
    """False when the scales are stored, in `Checkpoint.input_scales`."""
    group_size: int | None = None
    power_of_two: bool = False
    obstacle: str | None = None
    """Why the fields above do not tell the whole scheme, if they do not. The runner then refuses to serve it."""
    rounding: InputRounding | None = None
    """Any other scheme. Of the fields above, only `dynamic` and `obstacle` then count."""


class InputScale(NamedTuple):
    """A calibrated scale of a module's inputs, as it is stored."""

    name: str
    tensor: StoredTensor


class Omission(NamedTuple):
    """A tensor, module or file that is left out of something, and why."""

    name: str
    reason: str


@dataclass(frozen=True)
class Checkpoint:
    format: str
    """As `--to` spells it, with its variant."""
    config: Json
    """config.json as it was stored, less every quantization config."""
    weights: dict[str, Weight]
    side_files: dict[str, Path | bytes] = field(default_factory=dict)
    """Tokenizer and other files by relative name: a path to copy, or the content itself."""
    activations: Activations | None = None
    input_scales: dict[str, InputScale] = field(default_factory=dict)
    """By module name."""
    kv_scales: dict[str, StoredTensor] = field(default_factory=dict)
    """FP8 KV-cache scales under their canonical names, `….k_scale` and `….v_scale`."""
    dropped: list[Omission] = field(default_factory=list)
    """Stored tensors and files that are no part of the model."""
    warnings: list[str] = field(default_factory=list)
    native: object = None
    """What the format that opened it keeps for itself: for `validate`, and should it be the target too."""

    @cached_property
    def is_quantized(self) -> bool:
        return any(weight.encoding.quantized for weight in self.weights.values())

    @property
    def calibrated_scales(self) -> dict[str, StoredTensor]:
        """Those of inputs and those of the KV cache, by name."""
        return dict(self.input_scales.values()) | self.kv_scales

    @property
    def files(self) -> set[Path]:
        """The files that hold its weights, and its side files."""
        shards = {part.path for weight in self.weights.values() for part in weight.parts.values()}
        return {*map(Path, shards), *(file for file in self.side_files.values() if isinstance(file, Path))}
