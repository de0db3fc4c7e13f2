"""Paths as users type them."""

import os
from pathlib import Path

from quantkit.core.errors import UsageError


def as_path(typed: str | os.PathLike[str], what: str) -> Path:
    """Make a path absolute and expand a leading ~. Refuse an empty path, which an unset shell variable gives."""
    if typed == "":
        raise UsageError(f"{what} is empty. Give a path; the current folder is `.`.")
    return Path(os.path.expanduser(typed)).absolute()
