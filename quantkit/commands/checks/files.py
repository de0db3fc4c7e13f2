"""Check a source's files for stray weights, broken links, Git LFS pointers and a missing tokenizer."""

from collections.abc import Iterator
from pathlib import Path

from quantkit.architectures.side_files import TOKENIZER, vocabulary_files
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError, Finding
from quantkit.core.names import by_reason, some_of
from quantkit.io import remote
from quantkit.io.files import opened
from quantkit.io.inventory import STALE_INDEX
from quantkit.io.source import Source

_TOKENIZER_FILES = ("tokenizer", "merges.txt", "added_tokens", "special_tokens", "chat_template")


def check_files(source: Source, checkpoint: Checkpoint, needs_tokenizer: bool) -> Iterator[Finding]:
    for warning in checkpoint.warnings:
        yield Finding("reader-warning", source.name, warning, "Check that this is intended.", "warning")
    strays = [*source.inventory.ignored, *source.shards.stale] if source.inventory.shards else []
    for reason, names in by_reason(strays).items():
        message = f"Not read: {some_of(names)}: {reason}."
        if reason.startswith(STALE_INDEX) and len(source.inventory.shards) > 1:
            remedy = "Loaders follow it and fail. Convert the checkpoint, which writes a new one."
            yield Finding("index-mismatch", names[0], message, remedy, repairable=True)
        else:
            yield Finding("stray-weights", names[0], message, "Remove it, so that no loader reads it.", "warning")
    for name, file in checkpoint.side_files.items():
        if not isinstance(file, bytes) and not file.is_file():
            message = f"{file} is a broken link or not a regular file."
            yield Finding("missing-file", name, message, "Restore or remove it.")
    if needs_tokenizer and source.inventory.shards and not vocabulary_files(checkpoint):
        message = "There is no tokenizer, so the engine will take only token ids."
        yield Finding("no-tokenizer", TOKENIZER, message, "Copy in the model's tokenizer files.", "warning")


def check_lfs_pointers(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Report side files that are Git LFS pointers: as errors for the tokenizer's files, and otherwise as warnings."""
    vocabularies = vocabulary_files(checkpoint)
    for name, file in checkpoint.side_files.items():
        if not isinstance(file, Path) or remote.find(file):  # a file left on the hub is too large to be a pointer
            continue
        try:
            with opened(file):
                pass
        except CheckpointError as error:
            needed = name in vocabularies or ("/" not in name and name.startswith(_TOKENIZER_FILES))
            pointers = (finding for finding in error.findings if finding.code == "lfs-pointer")
            yield from (finding if needed else finding._replace(severity="warning") for finding in pointers)
