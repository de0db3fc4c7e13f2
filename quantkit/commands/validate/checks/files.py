"""The files of a source, for `validate`: strays, broken links and a missing tokenizer."""

from collections.abc import Iterator
from pathlib import Path

from quantkit.architectures.side_files import TOKENIZER, vocabulary_files
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError, Finding
from quantkit.core.names import by_reason, some_of
from quantkit.io import remote
from quantkit.io.files import opened
from quantkit.io.source import Source


def check_files(source: Source, checkpoint: Checkpoint, to_serve: bool) -> Iterator[Finding]:
    for warning in checkpoint.warnings:
        yield Finding("reader-warning", source.name, warning, "Check that this is meant.", "warning")
    strays = [*source.inventory.ignored, *source.shards.stale] if source.inventory.shards else []
    for reason, names in by_reason(strays).items():
        message = f"Not read: {some_of(names)}: {reason}."
        yield Finding("stray-weights", names[0], message, "Remove it, so that no loader takes it.", "warning")
    for name, file in checkpoint.side_files.items():
        if not isinstance(file, bytes) and not file.is_file():
            yield Finding(
                "missing-file", name, f"{file} is a broken link or not a regular file.", "Restore or remove it."
            )
    if to_serve and source.inventory.shards and not vocabulary_files(checkpoint):
        message = "There is no tokenizer, so the engine will take only token ids."
        yield Finding("no-tokenizer", TOKENIZER, message, "Copy in the model's tokenizer files.", "warning")


_TOKENIZER_FILES = ("tokenizer", "merges.txt", "added_tokens", "special_tokens", "chat_template")


def check_pointers(checkpoint: Checkpoint) -> Iterator[Finding]:
    """A file that was left on the hub is too large to be a pointer."""
    vocabularies = vocabulary_files(checkpoint)
    for name, file in checkpoint.side_files.items():
        needed = name in vocabularies or ("/" not in name and name.startswith(_TOKENIZER_FILES))
        for finding in _refusals(file) if isinstance(file, Path) and not remote.find(file) else ():
            if finding.code == "lfs-pointer":
                yield finding if needed else finding._replace(severity="warning")


def _refusals(file: Path) -> list[Finding]:
    try:
        with opened(file):
            return []
    except CheckpointError as error:
        return list(error.findings)
