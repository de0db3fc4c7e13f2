"""Side files that are Git LFS pointers. Most are copied and never read, so nothing else would notice."""

from collections.abc import Iterator
from pathlib import Path

from quantkit.architectures.side_files import vocabulary_files
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.core.findings import Finding
from quantkit.io import remote
from quantkit.io.files import opened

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
