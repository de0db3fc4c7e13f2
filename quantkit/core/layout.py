"""The plan of every output byte, made from headers alone. A format builds a `Layout`, and the executor fills it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from quantkit.core.checkpoint import Omission, Weight
from quantkit.core.stored_tensor import StoredTensor

INPUTS, KEYS, CACHED_VALUES = "inputs", "keys", "values"


class Rescaling(NamedTuple):
    """Factors for a matrix's rows and columns: each value becomes (value + offset) × column × row − offset.

    The factors are float32 bytes, and empty bytes stand for ones. A vector counts as one row.
    """

    rows: bytes = b""
    columns: bytes = b""
    offset: float = 0.0


class Importance(NamedTuple):
    """Where `Statistics.importance` comes from. The tensor has one value for each column of the stored target."""

    tensor: StoredTensor
    """An imatrix entry, in float32. If `norm_offset` is set, it is the weight of the norm that makes the inputs."""
    norm_offset: float | None = None
    """Offset added to the norm's weight: 1 for Gemma, else 0."""


class Transfer(NamedTuple):
    """An instruction to copy or re-encode the values of `source` into the parts of `target`, of the same shape."""

    source: Weight
    target: Weight
    scale_group: str | None = None
    """Transfers in the same group share one `Statistics.amax`. The default group is the target's name."""
    importance: Importance | None = None
    rescaling: Rescaling | None = None
    """The smoothing factors that the source is multiplied by. `convert` sets this, and formats do not."""


class ScaleTarget(NamedTuple):
    """A static activation or KV-cache scale that calibration must measure, and its place in the output."""

    kind: str
    """What is scaled: the INPUTS of a linear layer, or the KEYS or CACHED_VALUES of an attention module."""
    module: str
    target: StoredTensor
    rule: Callable[[float], float] | None = None
    """Maps the observed absmax to the value to store. The default is an FP8 scale, rounded up."""


class OutputFile(NamedTuple):
    name: str
    size: int
    head: bytes | Path
    """The file's first bytes, or the path of a file to copy. Transfers fill the rest."""
    verify: Callable[[Path], object] | None = None
    """Opens the finished file, ideally with the format's reference reader, and raises if the file is invalid."""
    replaces: Callable[[list[Path]], list[Path]] | None = None
    """Given the existing files that are named like the output, returns those to replace. By default, all are."""
    supersedes: Callable[[Path], bool] | None = None
    """Tells whether `--overwrite` loses nothing if it replaces a file of this name that has another content."""


@dataclass(frozen=True)
class Layout:
    files: list[OutputFile]
    """The files, in the order in which they are published. The one that makes the output loadable comes last."""
    transfers: list[Transfer]
    options: dict[str, object] = field(default_factory=dict)
    """The format's options, including the values chosen for options that the user did not set."""
    kept: list[Omission] = field(default_factory=list)
    """Matrices that stay unquantized in a quantized output."""
    dropped: list[Omission] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    static_scales: list[ScaleTarget] = field(default_factory=list)
    smoothing: float = 0.0
    """SmoothQuant's migration strength (alpha), from 0 to 1. With 0, calibration does not smooth."""
    types: dict[str, str] = field(default_factory=dict)
    """The type of each tensor or module as a recipe names it, in a format that can mix types."""
    needs_calibration: str | None = None
    """A type in the output that plain rounding would ruin, so that `--calibrate auto` is the default."""
    unfit_engines: frozenset[str] = frozenset()
    """Those of the format's engines that would refuse or misread this output."""

    @property
    def is_quantized(self) -> bool:
        return any(transfer.target.encoding.quantized for transfer in self.transfers)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
