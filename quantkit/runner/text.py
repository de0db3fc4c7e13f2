"""Read the text that a model is scored on, and choose its window length. This module does not import torch."""

import os
from importlib.resources import files
from typing import NamedTuple

from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import TextError
from quantkit.io.files import as_path

FULL = "full"
LLAMA_CPP = "llama.cpp"
"""`FULL` and `LLAMA_CPP` are the protocols by which a text is cut into windows and scored."""
DEFAULT_CONTEXT = {FULL: 2048, LLAMA_CPP: 512}
VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json"}


class Text(NamedTuple):
    name: str
    content: str
    bundled: bool = False


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return not VOCABULARIES.isdisjoint(checkpoint.side_files)


def read_text(file: str | os.PathLike[str] | None) -> Text:
    """Read a UTF-8 file, or the bundled text if `file` is None. Line endings become \\n."""
    if file is None:
        return Text("the bundled text", files("quantkit.runner").joinpath("smoke.txt").read_text("utf-8"), True)
    try:
        content = as_path(file, "The name of the text file").read_text("utf-8-sig")
    except OSError as error:
        raise TextError(f"Cannot read {str(file)[:200]}: {error.strerror}. Name a file of text.") from None
    except UnicodeDecodeError as error:
        raise TextError(f"{file} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in content:
        raise TextError(f"{file} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return Text(str(file), content)


def choose_context(requested: int | None, default: int, positions: int | None, flag: str) -> int:
    """Return the window length. Beyond the model's positions, the default is lowered and `requested` is refused."""
    if requested and positions and requested > positions:
        raise TextError(f"{flag} {requested} is beyond the model's {positions} positions. Lower it.")
    return requested or min(default, positions or default)
