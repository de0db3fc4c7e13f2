"""The two forms of a tokenizer: as Hugging Face files describe it, and as the token list of a GGUF file."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.core.names import first_few
from quantkit.io.containers.gguf import Value


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


MATCHED_WHOLE = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
"""llama.cpp cuts tokens of these types out of the text before it splits and merges the rest."""
PREFIX = "tokenizer.ggml."
Merge = tuple[str, str]


class AddedToken(NamedTuple):
    id: int
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class Tokenizer(NamedTuple):
    """The contents of tokenizer.json. The other kinds of vocabulary file are read into the same fields."""

    file: str
    vocab: dict[str, int]
    merges: list[Merge]
    added: list[AddedToken]
    normalizers: list[Json]
    pre_tokenizers: list[Json]
    model: Json
    """The BPE model's settings, such as `ignore_merges`."""
    template: tuple[list[int], list[int]] | None = None
    """The ids that the post-processor puts before and after a text, or None if tokenizer_config.json decides."""
    scores: list[float] | None = None
    """SentencePiece's score for each token id. Only tokenizer.model has scores."""


class Tokens(NamedTuple):
    """GGUF's `tokens` and `token_type` arrays, both indexed by token id."""

    texts: list[str]
    types: list[int]

    @classmethod
    def from_source(cls, source: Tokenizer, rows: int) -> "Tokens":
        """List one token for each embedding row. Unused ids are padded, and added tokens with no row are left out."""
        added_ids = {token.id for token in source.added}
        if beyond := sorted(id for id in source.vocab.values() if id >= rows and id not in added_ids):
            raise CheckpointError(
                f"{source.file} has {len(beyond):,} tokens beyond the {rows:,} rows of the embedding: "
                f"ids {first_few(beyond)}. Use the tokenizer that the model was trained with, or resize the embedding."
            )
        tokens = cls([_pad_text(id) for id in range(rows)], [TokenType.UNUSED] * rows)
        texts, types = tokens
        for text, id in source.vocab.items():
            if id < rows and text != _pad_text(id):
                if types[id] != TokenType.UNUSED:
                    raise CheckpointError(f"{source.file} gives id {id} to both {texts[id]!r} and {text!r}. Fix it.")
                texts[id], types[id] = text, TokenType.NORMAL
        for token in source.added:
            if token.id < rows:
                texts[token.id] = token.content
                types[token.id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        return tokens

    def ids(self) -> dict[str, int]:
        return dict(zip(self.texts, range(len(self.texts)), strict=True))

    def of_type(self, *types: int) -> Iterator[str]:
        return (text for text, type in zip(self.texts, self.types, strict=True) if type in types)

    def replace_invalid(self, vocab: dict[str, int], warnings: list[str]) -> None:
        """Replace repeated or invalid texts with padding: llama.cpp aborts on a repeat, and cuts a text at a NUL."""
        texts, types = self
        joined = "".join(texts)
        if len(set(texts)) == len(texts) and "\0" not in joined and is_utf8(joined):
            return
        # A repeated text keeps its id in the source's `vocab`, because that is the id that transformers gives it.
        by_priority = sorted(range(len(texts)), key=lambda i: (types[i] == TokenType.UNUSED, vocab.get(texts[i]) != i))
        taken, owners, lost = set(texts), dict[str, int](), {}
        for id in by_priority:
            text = texts[id]
            if "\0" not in text and is_utf8(text) and owners.setdefault(text, id) == id:
                continue
            if types[id] in MATCHED_WHOLE and types[owner := owners.get(text, id)] == TokenType.NORMAL:
                types[owner] = types[id]
            if types[id] != TokenType.UNUSED:
                lost[id] = text
            while texts[id] in taken:
                texts[id] = texts[id] + "_" if texts[id].startswith(_pad_text(id)) else _pad_text(id)
            types[id] = TokenType.UNUSED
        if lost:
            warnings.append(
                "llama.cpp needs token texts that are distinct, valid UTF-8 and free of NUL, so these became unused "
                f"padding: {first_few(sorted(lost.items()))}."
            )


class TokenizerMismatch(str):
    """A warning that llama.cpp would tokenize ordinary text differently. It is refused as `tokenizer-differs`."""


def _pad_text(id: int) -> str:
    return f"[PAD{id}]"


def is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def merge_lines(merges: list[Merge]) -> Value:
    # Spaces have become Ġ or ▁ before merges apply, so a merge that contains a literal space can never match.
    return Value("string", [merge for merge in map(" ".join, merges) if merge.count(" ") == 1 and is_utf8(merge)])


def usable_merges(lines: list[str], vocab: dict[str, int], warnings: list[str]) -> list[str]:
    """Return the merges of a GGUF file that `tokenizers` accepts."""
    usable, unusable = [], []
    for merge in dict.fromkeys(lines):
        left, _, right = merge.partition(" ")
        if left in vocab and right in vocab and left + right in vocab and " " not in right:
            usable.append(merge)
        else:
            unusable.append(merge)
    if unusable:
        warnings.append(f"transformers rejects merges of unknown tokens, so these are left out: {first_few(unusable)}.")
    return usable


def merge_finder(vocab: dict[str, int]) -> Callable[[str], list[Merge]]:
    """Return a function that lists the ways to cut a text into two tokens of `vocab`."""
    lengths = sorted(set(map(len, vocab)) - {0})  # trying only these lengths keeps a huge token cheap

    def cuts(text: str) -> list[Merge]:
        places = lengths[: bisect_left(lengths, len(text))]
        return [(text[:at], text[at:]) for at in places if text[:at] in vocab and text[at:] in vocab]

    return cuts


def normalizer_warnings(normalizers: Iterable[Json]) -> Iterator[str]:
    if steps := [step["type"] for step in normalizers]:
        message = (
            f"llama.cpp does not apply the tokenizer's normalizer ({first_few(steps)}), so text that the normalizer "
            "would change gets different ids. Normalize prompts first."
        )
        yield message if {*steps} == {"NFC"} else TokenizerMismatch(message)  # nearly all text is in NFC already
