"""A model's settings, from config.json or GGUF metadata, with getters that refuse an invalid value by name."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from quantkit.core.engines import LLAMA_CPP
from quantkit.core.errors import CheckpointError, Finding, refusal, refuse
from quantkit.io.containers.gguf import Metadata


class Settings:
    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin
        """Where the values came from, for messages."""

    def with_values(self, changes: Mapping[str, Any]) -> "Settings":
        changed = copy(self)
        changed.values = {**self.values, **changes}
        return changed

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        try:
            if isfinite(number := float(value)) and 0 <= number < 3e38:
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.wrong(key, "a number of 0 or more")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        """Return a whole number. Hand-edited files have 576.0 and "576", so both are accepted."""
        text = str(self.get(key, default)).removesuffix(".0")
        if not (text.isdecimal() and len(text) < 11 and least <= int(text) < 1 << 31):
            raise self.wrong(key, f"a whole number of {least} or more")
        return int(text)

    def section(self, key: str) -> "Settings":
        if not isinstance(values := self.get(key, {}), dict):
            raise self.wrong(key, "a JSON object")
        return Settings(values, f"{key} in {self.origin}")

    def wrong(self, key: str, expected: str) -> CheckpointError:
        found = "has no" if self.values.get(key) is None else f"has {str(self.values[key])[:60]} for"
        return refuse("invalid-config", self.origin, f"{found} {key}, where {expected} is needed", "Fix or replace it.")

    def require(self, holds: bool, key: str, behaviour: str) -> None:
        """Refuse the setting `key` unless `holds`. `behaviour` says what llama.cpp would silently do instead."""
        if not holds:
            found = str(self.values.get(key))[:60]
            message = f"{self.origin} sets {key} to {found}, but for this architecture llama.cpp {behaviour}."
            remedy = "The result would be a different model, so GGUF cannot hold this one."
            raise refusal(Finding("invalid-config", self.origin, message, remedy, engines=(LLAMA_CPP,)))


@dataclass
class Description:
    """The GGUF form of a config."""

    keys: Metadata = field(default_factory=dict)
    """The metadata, without the architecture's prefix."""
    vectors: dict[str, list[float]] = field(default_factory=dict)
    """Small F32 tensors that are computed from the config."""
    warnings: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    """How llama.cpp would compute another model, even on a short text. `convert` refuses these as `model-differs`."""
    image_differences: list[str] = field(default_factory=list)
    """How llama.cpp would treat images differently. These count only if a projector is written."""
