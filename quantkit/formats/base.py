"""The base class of every format, built in or from a plugin, and the request that a format is given to write."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import ConfigDict

from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.engines import Scope
from quantkit.core.errors import Finding, UsageError
from quantkit.core.layout import Layout
from quantkit.core.reports import FrozenModel
from quantkit.core.stored_tensor import StoredTensor
from quantkit.core.units import Unit
from quantkit.io.source import Source


class Options(FrozenModel):
    """A format's `-o KEY=VALUE` options. Subclass it and describe each field."""

    model_config = ConfigDict(extra="forbid")


_Options = TypeVar("_Options", bound=Options)


@dataclass(frozen=True)
class Request:
    """What the user asked a format to write."""

    variant: str
    options: Options
    """An instance of the format's `options` class."""
    skip: tuple[str, ...]
    max_shard_bytes: int | None
    """None selects the format's default."""
    imatrix: Path | None = None
    importance: Mapping[str, StoredTensor] = field(default_factory=dict)
    """The entries of `imatrix`, by GGUF tensor name."""
    calibrated: bool = False
    """Whether calibration will run, so that the layout may ask for static scales or smoothing."""
    model_name: str = "model"
    stem: str = "model"
    """For a format with a `suffix`: the output file's name without the suffix."""
    provenance: Json = field(default_factory=dict)
    """How the output was made. A format with a `suffix` embeds this in its file; a folder gets quantkit.json."""
    plain_rounding: bool = False
    """Whether `--calibrate none` was given, so that the model must not be run even where that is the default."""
    allow: tuple[str, ...] = ()
    """The codes given to `--allow`: the losses that the layout may accept."""
    include: tuple[str, ...] = ()
    """The patterns of modules to quantize although they would be left out."""
    types: Mapping[str, str] = field(default_factory=dict)
    """The types that `--size` or `--recipe` gives to the format's `units`, by name."""
    is_named: bool = False
    """Whether `model_name` comes from `--name`, so that it replaces a name that the source states."""

    def options_as(self, kind: type[_Options]) -> _Options:
        """Return `options`, typed as the format's own options class."""
        assert isinstance(self.options, kind)
        return self.options


class Format(ABC):
    """A way of storing a checkpoint. A format handles headers and JSON, never tensor data, and is cheap to import."""

    name: str
    summary: str
    variants: tuple[str, ...] = ("",)
    """What may follow the colon in `--to`. The first is the default; "" is the bare name."""
    options: ClassVar[type[Options]] = Options
    writable: ClassVar[bool] = True
    suffix: ClassVar[str | None] = None
    """Set if the output is a file, or its numbered parts, and not a whole folder."""
    takes_imatrix: ClassVar[bool] = False
    takes_include: ClassVar[bool] = False
    engines: ClassVar[tuple[str, ...]] = ()
    """The engines, by their `--engine` names, that load this format and whose rules `validate` checks."""

    def spell(self, variant: str) -> str:
        return f"{self.name}:{variant}" if variant else self.name

    @abstractmethod
    def detect(self, source: Source) -> bool:
        """Return whether the source is in this format, even if it is corrupt: `open` then reports the fault."""

    @abstractmethod
    def open(self, source: Source) -> Checkpoint: ...

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        """Run the format's own checks on the result of `open`. `convert` runs them on its source and output too."""
        return ()

    def default_smoothing(self, checkpoint: Checkpoint, request: Request) -> float:
        """Return the strength of the SmoothQuant pass on the built-in text that this output needs, or 0 for none."""
        return 0.0

    def mixed_variant(self, given: str) -> str | None:
        """Return the variant to write under `--size` or `--recipe`, or None if `--to NAME:given` has fixed types."""
        return None

    def units(self, checkpoint: Checkpoint, request: Request) -> list[Unit]:
        """Return the units whose types `Request.types` decides. Those that the user has pinned are not among them."""
        return []

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        """Plan the output's files and the place of every tensor in them, or refuse the checkpoint."""
        raise UsageError(f"{self.name} can be read but not written.")
