"""The options of the GGUF format."""

import re

from pydantic import Field, field_validator

from quantkit.core.dtypes import FLOATS
from quantkit.encodings.ggml import ENCODABLE
from quantkit.formats.base import Options

_ENTRY = re.compile(r"\s*(.+?)[=:](\w+)\s*(?:,|$)")


class GgufOptions(Options):
    types: str | None = Field(
        default=None,
        description="Types for some tensors, as PATTERN=TYPE,... such as attn_v=q8_0,token_embd=f16. A pattern is as "
        "for --skip, on GGUF or module names. The last that matches wins.",
    )
    pure: bool = Field(default=False, description="Give every matrix the mix's base type.")

    @field_validator("types")
    @classmethod
    def _known_types(cls, text: str | None) -> str | None:
        if text is not None and (not text or _ENTRY.sub("", text)):
            raise ValueError("should be PATTERN=TYPE, with commas between several")
        if unknown := [type for _, type in _ENTRY.findall(text or "") if type.upper() not in (*ENCODABLE, *FLOATS)]:
            raise ValueError(f"{unknown[0]} is not one of {', '.join((*ENCODABLE, *FLOATS)).lower()}")
        return text

    @property
    def overrides(self) -> list[tuple[str, str]]:
        return [(pattern, type.upper()) for pattern, type in _ENTRY.findall(self.types or "")]
