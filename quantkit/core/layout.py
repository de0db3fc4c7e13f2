"""Every byte of an output, decided from headers. Formats produce a `Layout`; the engine fills it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from quantkit.core.checkpoint import Omission, Weight
from quantkit.core.stored_tensor import StoredTensor

INPUTS, KEYS, CACHED_VALUES = "inputs", "keys", "values"


class Transfer(NamedTuple):
    """Store the values of `source` in the parts of `target`, which has the same shape."""

    source: Weight
    target: Weight
    scale_group: str | None = None
    """Transfers with the same group share `Statistics.amax`. None stands for the target's name."""
    importance: StoredTensor | None = None
    """Float32 [columns of the stored target], in proportion to `Statistics.importance`."""


class ScaleTarget(NamedTuple):
    """A static scale that calibration is to find and write."""

    kind: str
    """What it covers: INPUTS of a projection, or the KEYS or CACHED_VALUES of an attention module."""
    module: str
    target: StoredTensor
    rule: Callable[[float], float] | None = None
    """From the largest magnitude to the value that is stored. By default an FP8 scale, rounded up."""


class OutputFile(NamedTuple):
    name: str
    size: int
    head: bytes | Path
    """What the file starts with, or a file to copy. Transfers fill the rest."""
    verify: Callable[[Path], None] | None = None
    """Opens the finished file with an outside reader, and raises if it is not sound."""


@dataclass(frozen=True)
class Layout:
    files: list[OutputFile]
    """In the order of publication: the file that makes the output loadable comes last."""
    transfers: list[Transfer]
    options: dict[str, object] = field(default_factory=dict)
    """The format's options, with the values that were chosen for those left open."""
    kept: list[Omission] = field(default_factory=list)
    """Matrices that stay unquantized in a quantized output."""
    dropped: list[Omission] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    static_scales: list[ScaleTarget] = field(default_factory=list)
    smoothing: float = 0.0
    """How much of each input channel's size calibration is to move into the weights, from 0 to 1."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
