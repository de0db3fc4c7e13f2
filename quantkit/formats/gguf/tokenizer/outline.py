"""A tokenizer.json without the vocabulary and merges that a GGUF file's standard keys already hold.

In such an outline, `model.vocab` and `model.merges` may be null, and the key `derived` says how to fill them in.
SentencePiece's merges stay in it, because its scores do not give their exact order.
"""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt

from quantkit.core.checkpoint import Json
from quantkit.core.errors import damaged
from quantkit.core.reports import FrozenModel
from quantkit.io.containers.gguf import Metadata
from quantkit.io.json_files import parse_config


class _Derived(FrozenModel):
    tokens: NonNegativeInt | None = None
    """The vocabulary is this many of the first tokens."""
    renamed: dict[int, str] = Field(default_factory=dict)
    """The original texts of the tokens that llama.cpp needs spelled otherwise, by id."""
    merges: Literal["lines", "pairs"] | None = None


class _Outline(FrozenModel):
    tokenizer: dict[str, Any]
    derived: _Derived


def _strings(metadata: Metadata, name: str) -> list[str]:
    kind, data = metadata.get(f"tokenizer.ggml.{name}", (None, None))
    return data if kind == "string" and isinstance(data, list) else []


def _merges(metadata: Metadata, form: str) -> list[Any]:
    lines = _strings(metadata, "merges")
    return lines if form == "lines" else [line.split(" ") for line in lines]


def make_outline(tokenizer: Json, metadata: Metadata) -> Json:
    model, tokens = dict(tokenizer["model"]), _strings(metadata, "tokens")
    vocab, merges = model.get("vocab"), model.get("merges")
    derived: Json = {}
    if isinstance(vocab, dict) and list(vocab.values()) == list(range(min(len(vocab), len(tokens)))):
        renamed = {id: text for text, id in vocab.items() if text != tokens[id]}
        model["vocab"], derived = None, {"tokens": len(vocab), "renamed": renamed}
    if merges and merges == _merges(metadata, form := "lines" if isinstance(merges[0], str) else "pairs"):
        model["merges"], derived["merges"] = None, form
    return {"tokenizer": tokenizer | {"model": model}, "derived": derived}


def fill_outline(outline: Json, metadata: Metadata, origin: str) -> Json:
    parsed = parse_config(_Outline, outline, f"The tokenizer in {origin}")
    model, derived, tokens = parsed.tokenizer.get("model"), parsed.derived, _strings(metadata, "tokens")
    if not isinstance(model, dict) or (derived.tokens or 0) > len(tokens):
        raise damaged(origin, "GGUF file", "its stored tokenizer does not fit its tokens")
    if derived.tokens is not None:
        model["vocab"] = {derived.renamed.get(id, tokens[id]): id for id in range(derived.tokens)}
    if derived.merges:
        model["merges"] = _merges(metadata, derived.merges)
    return parsed.tokenizer
