"""What to score a model on and how, checked before any model is loaded."""

import os
from importlib.resources import files
from math import isfinite
from typing import NamedTuple

from quantkit.core.errors import TextError, UsageError
from quantkit.core.paths import as_path

FULL = "full"
LLAMA_CPP = "llama.cpp"
DEFAULT_CONTEXT = {FULL: 2048, LLAMA_CPP: 512}


class Text(NamedTuple):
    name: str
    content: str
    bundled: bool = False


class Trial(NamedTuple):
    text: Text
    device: str
    max_memory: int | None
    protocol: str = FULL
    context: int | None = None
    windows: int | None = None
    weights_only: bool = False
    max_increase: float | None = None

    def checked(self) -> "Trial":
        if self.protocol not in DEFAULT_CONTEXT:
            raise UsageError(f"--protocol takes {' or '.join(DEFAULT_CONTEXT)}, not {self.protocol!r}.")
        shortest = 4 if self.protocol == LLAMA_CPP else 2
        if self.context is not None and self.context < shortest:
            raise UsageError(f"--context takes {shortest} tokens or more, not {self.context}.")
        if self.windows is not None and self.windows < 1:
            raise UsageError(f"--windows takes 1 or more, not {self.windows}.")
        if self.max_increase is not None and not (isfinite(self.max_increase) and self.max_increase >= 0):
            raise UsageError(f"--max-increase takes a percentage of 0 or more, not {self.max_increase}.")
        return self


def read_text(file: str | os.PathLike[str] | None) -> Text:
    """A UTF-8 file, or else the bundled text. Line endings are read as \\n."""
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
