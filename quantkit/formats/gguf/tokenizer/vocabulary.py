"""A tokenizer as the side files describe it, and the token list that a GGUF file holds."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.core.names import first_few

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MATCHED_WHOLE = (UNKNOWN, CONTROL, USER_DEFINED)
"""The types whose text llama.cpp cuts out before it splits and merges the rest."""
ROLE_SLOTS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}  # sic
SPACE = "▁"

Merge = tuple[str, str]


class Added(NamedTuple):
    id: int
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class Tokenizer(NamedTuple):
    """What tokenizer.json says. The other kinds of vocabulary file are read into the same terms."""

    file: str
    vocab: dict[str, int]
    merges: list[Merge]
    added: list[Added]
    normalizers: list[Json]
    pre_tokenizers: list[Json]
    model: Json
    """The model's switches, such as `ignore_merges`."""
    template: tuple[list[int], list[int]] | None = None
    """The ids put before and after a text, or None if tokenizer_config.json decides."""
    scores: list[float] | None = None
    """By id. Only tokenizer.model has them."""


class Tokens(NamedTuple):
    """Both lists are by id."""

    texts: list[str]
    types: list[int]

    def ids(self) -> dict[str, int]:
        return dict(zip(self.texts, range(len(self.texts)), strict=True))

    def of_type(self, *types: int) -> Iterator[str]:
        return (text for text, type in zip(self.texts, self.types, strict=True) if type in types)


def padding(id: int) -> str:
    return f"[PAD{id}]"


def is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def list_tokens(source: Tokenizer, rows: int) -> Tokens:
    """One token for each embedding row. Added tokens that have no row are left out."""
    added_ids = {token.id for token in source.added}
    if beyond := sorted(id for id in source.vocab.values() if id >= rows and id not in added_ids):
        raise CheckpointError(
            f"{source.file} has {len(beyond):,} tokens beyond the {rows:,} rows of the embedding: "
            f"ids {first_few(beyond)}. Use the tokenizer that the model was trained with, or resize the embedding."
        )
    texts, types = [padding(id) for id in range(rows)], [UNUSED] * rows
    for text, id in source.vocab.items():
        if id < rows and text != padding(id):
            if types[id] != UNUSED:
                raise CheckpointError(f"{source.file} gives id {id} to both {texts[id]!r} and {text!r}. Mend it.")
            texts[id], types[id] = text, NORMAL
    for token in source.added:
        if token.id < rows:
            texts[token.id], types[token.id] = token.content, CONTROL if token.special else USER_DEFINED
    return Tokens(texts, types)


def make_distinct(tokens: Tokens, vocab: dict[str, int], warnings: list[str]) -> None:
    """llama.cpp aborts on two equal texts, and reads a text only up to a NUL. Such tokens become padding."""
    texts, types = tokens
    whole = "".join(texts)
    if len(set(texts)) == len(texts) and "\0" not in whole and is_utf8(whole):
        return
    # The id in the model's own vocabulary is the one that transformers gives to a text.
    order = sorted(range(len(texts)), key=lambda id: (types[id] == UNUSED, vocab.get(texts[id]) != id))
    taken, owners, lost = set(texts), dict[str, int](), {}
    for id in order:
        text = texts[id]
        if "\0" not in text and is_utf8(text) and owners.setdefault(text, id) == id:
            continue
        if types[id] in MATCHED_WHOLE and types[owner := owners.get(text, id)] == NORMAL:
            types[owner] = types[id]
        if types[id] != UNUSED:
            lost[id] = text
        while texts[id] in taken:
            texts[id] = texts[id] + "_" if texts[id].startswith(padding(id)) else padding(id)
        types[id] = UNUSED
    if lost:
        warnings.append(
            "llama.cpp needs token texts that are distinct, valid UTF-8 and free of NUL, so these became unused "
            f"padding: {first_few(sorted(lost.items()))}."
        )


def unapplied(normalizers: Iterable[Json]) -> Iterator[str]:
    """A warning of these steps, if there are any."""
    if steps := first_few(step["type"] for step in normalizers):
        yield (
            f"llama.cpp does not apply the tokenizer's normalizer ({steps}), so text that it would change gets other "
            "ids. Normalize prompts first."
        )
