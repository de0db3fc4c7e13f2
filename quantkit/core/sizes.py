"""Parsing and formatting byte sizes and parameter counts."""

import re

from quantkit.core.errors import UsageError

DEFAULT_MAX_MEMORY = "2GB"
"""The default `--max-memory`: the budget for the weights that are being processed at any one time."""

_SIZE = re.compile(r"(\d{1,30}(?:\.\d{1,30})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_WITHOUT_UNIT = re.compile(r"\d{1,5}(\.\d+)?")  # too small to be meant as bytes


def parse_size(size: int | str, option: str) -> int:
    """Parse a size into bytes. "5GB" is decimal, as on the Hugging Face hub, and "5GiB" is binary."""
    if isinstance(size, str) and _WITHOUT_UNIT.fullmatch(number := size.strip()) and float(number):
        raise UsageError(f"{option} {number} would be bytes. Give the unit, as in {number}GB or {number}MB.")
    if match := _SIZE.fullmatch(str(size).strip()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if (count := round(float(number) * (1024 if binary else 1000) ** power)) > 0:
            return int(count)
    raise UsageError(f"{option} takes a positive size such as 500MB, 2GB or 2GiB, not {size!r}.")


def parse_max_memory(max_memory: int | str | None) -> int:
    return parse_size(DEFAULT_MAX_MEMORY if max_memory is None else max_memory, "--max-memory")


def parse_optional_size(size: int | str | None, option: str) -> int | None:
    return None if size is None else parse_size(size, option)


def format_size(count: float) -> str:
    for unit, step in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= step:
            return f"{count / step:.2f} {unit}"
    return f"{count:.0f} B"


def format_count(number: int) -> str:
    for unit, step in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= step:
            return f"{number / step:.2f}{unit}"
    return str(number)
