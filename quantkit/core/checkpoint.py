"""The format-independent view of a checkpoint that every command works on."""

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
    """View any shape as (rows, columns): a vector is one row, and all axes after the first are flattened."""
    return (shape[0], prod(shape[1:])) if len(shape) > 1 else (1, prod(shape))


class Weight(NamedTuple):
    """One of the model's tensors, under its Hugging Face name, with the stored tensors that encode it.

    For a matrix, `parts` has the keys and shapes that `encoding.parts` lists. A stack of matrices, such as fused
    experts, adds one leading axis to every part. Only unquantized weights have other ranks; their encodings see them
    flattened by `as_matrix_shape`.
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
        """The (rows, columns) of a matrix, or of each matrix in a stack."""
        return self.shape[-2], self.shape[-1]

    def at(self, index: int) -> Weight:
        """Return one matrix of a stack."""
        parts = {key: part.at(index) for key, part in self.parts.items()}
        return Weight(self.name, self.shape[1:], self.encoding, parts)

    def rows(self, start: int, stop: int) -> Weight:
        """Return a band of the matrix's rows. `start` must be a multiple of the encoding's row alignment."""
        parts = dict(self.parts)
        for key, bounds in self.encoding.part_rows(self.matrix_shape, start, stop).items():
            parts[key] = parts[key].rows(*bounds)
        return Weight(self.name, (stop - start, self.shape[1]), self.encoding.for_rows(range(start, stop)), parts)


class Activations(NamedTuple):
    """The activation quantization scheme: how an engine quantizes the inputs of the quantized linear layers."""

    dtype: str = "F8_E4M3"
    """The type of the quantized activations: "F8_E4M3" or "I8"."""
    strategy: str = "token"
    """What shares one scale: a "token", a "group" of `group_size` channels, or the whole "tensor"."""
    dynamic: bool = True
    """True if scales are computed at run time; False if they are static, and stored in `Checkpoint.input_scales`."""
    group_size: int | None = None
    power_of_two: bool = False
    obstacle: str | None = None
    """Why these fields cannot describe the scheme fully. If this is set, the runner refuses to simulate the scheme."""
    rounding: InputRounding | None = None
    """A custom rounding, for any other scheme. If this is set, only `dynamic` and `obstacle` apply besides."""


class InputScale(NamedTuple):
    """A module's static activation scale, with the name that the checkpoint stores it under."""

    name: str
    tensor: StoredTensor


class Omission(NamedTuple):
    """A tensor, module or file that was dropped or left unquantized, with the reason to show in the report."""

    name: str
    reason: str


@dataclass(frozen=True)
class Checkpoint:
    format: str
    """The format's name and variant, as given to `--to`."""
    config: Json
    """The content of config.json, with every quantization config removed."""
    weights: dict[str, Weight]
    side_files: dict[str, Path | bytes] = field(default_factory=dict)
    """The tokenizer and other non-weight files, by relative name. Each is a path to copy, or the content itself."""
    activations: Activations | None = None
    input_scales: dict[str, InputScale] = field(default_factory=dict)
    """Static activation scales, by module name."""
    kv_scales: dict[str, StoredTensor] = field(default_factory=dict)
    """FP8 KV-cache scales under their canonical names, `….k_scale` and `….v_scale`."""
    dropped: list[Omission] = field(default_factory=list)
    """Stored tensors and files that are not part of the model."""
    warnings: list[str] = field(default_factory=list)
    native: object = None
    """Private data of the format that opened the checkpoint, for `validate` and for converting to the same format."""
    module_activations: dict[str, Activations | None] = field(default_factory=dict)
    """If the quantized modules round their inputs in different ways, each one's scheme, by module name."""

    def activations_of(self, weight: Weight) -> Activations | None:
        return self.module_activations.get(weight.module, self.activations) if weight.encoding.quantized else None

    @cached_property
    def is_quantized(self) -> bool:
        return any(weight.encoding.quantized for weight in self.weights.values())

    @property
    def calibrated_scales(self) -> dict[str, StoredTensor]:
        """The static activation scales and the KV-cache scales, by tensor name."""
        return dict(self.input_scales.values()) | self.kv_scales

    @property
    def files(self) -> set[Path]:
        """The paths of the weight files and of the side files that are on disk."""
        shards = {part.path for weight in self.weights.values() for part in weight.parts.values()}
        return {*map(Path, shards), *(file for file in self.side_files.values() if isinstance(file, Path))}
