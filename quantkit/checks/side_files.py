"""Side files that are Git LFS pointers. Most are copied and never read, so nothing else would notice."""

from collections.abc import Iterator
from pathlib import Path

from quantkit.checkpoint import Checkpoint
from quantkit.errors import CheckpointError
from quantkit.findings import Finding
from quantkit.hub import remote
from quantkit.inputs import opened

VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", ".model", ".tiktoken")
"""How the names of the files that can hold one end."""
_TOKENIZER_FILES = ("tokenizer", "merges.txt", "added_tokens", "special_tokens", "chat_template")


def check_side_files(checkpoint: Checkpoint) -> Iterator[Finding]:
    """A file that was left on the hub is too large to be a pointer."""
    for name, file in checkpoint.side_files.items():
        needed = "/" not in name and (name.endswith(VOCABULARIES) or name.startswith(_TOKENIZER_FILES))
        for finding in _refusals(file) if isinstance(file, Path) and not remote.find(file) else ():
            if finding.code == "lfs-pointer":
                yield finding if needed else finding._replace(severity="warning")


def _refusals(file: Path) -> list[Finding]:
    try:
        with opened(file):
            return []
    except CheckpointError as error:
        return list(error.findings)
