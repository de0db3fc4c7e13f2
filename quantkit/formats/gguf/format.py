"""The GGUF format's entry point. Every command imports this module, so the reader and writer are imported late."""

import re
from collections.abc import Iterable
from pathlib import Path

from quantkit.architectures.families import discover_families
from quantkit.architectures.record import Family
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import LLAMA_CPP, Scope
from quantkit.core.errors import CheckpointError, Finding
from quantkit.core.hookspecs import API_VERSION, hookimpl
from quantkit.core.layout import Layout
from quantkit.core.units import Unit
from quantkit.formats.base import Format, Request
from quantkit.formats.gguf.mixes import ALIASES, MIXES, GgufOptions
from quantkit.io.source import Source

_NOT_A_MODEL = re.compile(r"^\.|mmproj|^imatrix|imatrix\.gguf$", re.IGNORECASE)  # files that are not models


class Gguf(Format):
    name = "gguf"
    summary = "One file for llama.cpp, in its named mixes of types. DST is a .gguf file, or a folder that gets one."
    variants = (*MIXES, *ALIASES)
    options = GgufOptions
    suffix = ".gguf"
    takes_imatrix = True
    engines = (LLAMA_CPP,)

    def detect(self, source: Source) -> bool:
        return not source.inventory.shards and bool(self._model_files(source))

    def open(self, source: Source) -> Checkpoint:
        from quantkit.formats.gguf.projector.reading import with_projector, without_projector
        from quantkit.formats.gguf.reading import read_checkpoint
        from quantkit.io.containers.gguf_parts import first_part

        first, *others = sorted({first_part(path) for path in self._model_files(source)})
        if others:
            raise CheckpointError(f"{source.path} holds {1 + len(others)} GGUF files. Name one, such as {first}.")
        if source.path.is_dir():
            return with_projector(read_checkpoint(first), first)
        return without_projector(read_checkpoint(first), first, source.inventory.ignored)

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        from quantkit.formats.gguf.validation import check_file

        return check_file(checkpoint)

    def mixed_variant(self, given: str) -> str | None:
        return None if given else ""

    def units(self, checkpoint: Checkpoint, request: Request) -> list[Unit]:
        from quantkit.formats.gguf.writing import units

        return units(checkpoint, request)

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        from quantkit.formats.gguf.writing import lay_out

        return lay_out(checkpoint, request)

    def _model_files(self, source: Source) -> list[Path]:
        if source.path.is_dir():
            files = (path for path in source.path.iterdir() if path.suffix.lower() == self.suffix)
            return [path for path in files if not _NOT_A_MODEL.search(path.name)]
        with source.path.open("rb") as file:  # Ollama stores its models without a suffix
            return [source.path] if source.path.suffix.lower() == self.suffix or file.read(4) == b"GGUF" else []


QUANTKIT_API = API_VERSION


@hookimpl
def quantkit_formats() -> list[Format]:
    return [Gguf()]


@hookimpl
def quantkit_gguf_architectures() -> list[type[Family]]:
    return discover_families()
