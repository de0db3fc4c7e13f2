"""How a checkpoint stores its numbers: the class that every format, built in or not, derives from."""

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
from quantkit.core.reports import Model
from quantkit.core.stored_tensor import StoredTensor
from quantkit.io.source import Source


class Options(Model):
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
    """None leaves it to the format."""
    imatrix: Path | None = None
    importance: Mapping[str, StoredTensor] = field(default_factory=dict)
    """The entries of `imatrix`, by GGUF tensor name."""
    calibrated: bool = False
    """Whether text will be run through the model, so that the layout may ask for what that gives."""
    model_name: str = "model"
    stem: str = "model"
    """For a format with a `suffix`: the name of its file, less that."""
    provenance: Json = field(default_factory=dict)
    """How the output is made. A format with a `suffix` keeps it in its file; a folder gets it beside the rest."""

    def options_as(self, kind: type[_Options]) -> _Options:
        """`options`, typed as the format's class."""
        assert isinstance(self.options, kind)
        return self.options


class Format(ABC):
    """Formats work on headers and JSON. They never move tensor data, and importing one is cheap."""

    name: str
    summary: str
    variants: tuple[str, ...] = ("",)
    """What may follow the colon in `--to`. The first is the default; "" is the bare name."""
    options: ClassVar[type[Options]] = Options
    writable: ClassVar[bool] = True
    suffix: ClassVar[str | None] = None
    """Set if the output is a file, or its numbered parts, and not a whole folder."""
    takes_imatrix: ClassVar[bool] = False
    engines: ClassVar[tuple[str, ...]] = ()
    """Those that load it, as `--engine` spells them, where `validate` knows their rules."""

    def spell(self, variant: str) -> str:
        return f"{self.name}:{variant}" if variant else self.name

    @abstractmethod
    def detect(self, source: Source) -> bool:
        """Whether the source is in this format. A damaged source of this format counts: `open` explains."""

    @abstractmethod
    def open(self, source: Source) -> Checkpoint: ...

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        """The format's own checks of what `open` returned. `convert` runs them on its source and its output too."""
        return ()

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        """Decide every byte of the output, or refuse."""
        raise UsageError(f"{self.name} can be read but not written.")
