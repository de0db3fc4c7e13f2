"""SentencePiece BPE, which GGUF calls "llama", in both directions.

llama.cpp joins the two neighbours whose joint text scores highest, and tokenizers applies the merge of lowest rank.
So a score is a negated rank, and a token's merges are all the ways to cut it into two others.
"""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.core.names import first_few
from quantkit.formats.gguf.tokenizer.settings import TokenizerSettings
from quantkit.formats.gguf.tokenizer.vocabulary import (
    BYTE,
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    Added,
    Merge,
    Tokenizer,
    Tokens,
    unapplied,
)
from quantkit.io.containers.gguf import Metadata, Value

_PREPEND: Json = {"type": "Prepend", "prepend": SPACE}
_ESCAPE: Json = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_KEEP_THEIR_JSON = ("mistral", "mixtral", "phi3")
"""Model types for which transformers runs tokenizer.json as it is, although the declared class is LlamaTokenizer."""


def normalizer_steps(add_space_prefix: bool) -> list[Json]:
    return [_PREPEND, _ESCAPE] if add_space_prefix else [_ESCAPE]


def _metaspace(source: Tokenizer) -> Json | None:
    """The Metaspace step if there is one. Refuses a pipeline that is not SentencePiece's."""
    escaped = _ESCAPE in source.normalizers
    match source.pre_tokenizers:
        case [{"type": "Metaspace", "replacement": "▁"} as step]:
            return dict(step)
        case [] | [{"type": "Split", "pattern": {"String": " "}}] if escaped:  # no space is left to split at
            return None
    raise CheckpointError(
        f"{source.file} is neither byte-level BPE nor SentencePiece BPE, so llama.cpp would run it differently: its "
        f"pre-tokenizers are {json.dumps(source.pre_tokenizers, ensure_ascii=False):.600}. Choose another format."
    )


def _prepend_scheme(source: Tokenizer, settings: TokenizerSettings, model_type: str) -> str:
    """One of Metaspace's schemes, or "normalizer" for a space before every stretch of text, as in llama.cpp."""
    step, options = _metaspace(source), settings.options
    if source.scores is not None:
        wanted = _PREPEND in source.normalizers if options.add_prefix_space is None else options.add_prefix_space
        return "normalizer" if wanted else "never"
    if settings.tokenizer_class == "LlamaTokenizer" and model_type not in _KEEP_THEIR_JSON:
        return "never" if options.add_prefix_space is False else "always" if options.legacy else "first"
    if _PREPEND in source.normalizers:
        return "normalizer"
    if step is None or step.get("add_prefix_space") is False:
        return "never"
    return str(step.get("prepend_scheme", "always"))


def export_pieces(
    source: Tokenizer, settings: TokenizerSettings, model_type: str, tokens: Tokens, warnings: list[str]
) -> Metadata:
    """Also gives `tokens` the types and spellings that are particular to SentencePiece."""
    scheme = _prepend_scheme(source, settings, model_type)
    _mark_bytes(source, tokens)
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(source.merges):
        ranks.setdefault(left + right, rank)
    if source.scores is None:
        scores = [float(-ranks.get(text, len(source.merges))) for text in tokens.texts]
        warnings += _merge_warnings(source, tokens, ranks)
    else:
        scores = (source.scores + [min(source.scores)] * len(tokens.texts))[: len(tokens.texts)]
    for token in source.added:
        _respell(token, token.content in ranks, tokens)
    warnings += unapplied(step for step in source.normalizers if step not in (_PREPEND, _ESCAPE))
    if scheme not in ("normalizer", "never"):
        where = "that starts with one" + (" or follows an added token" if scheme == "first" else "")
        warnings.append(f"llama.cpp puts a space before text {where}, and transformers does not. Ids differ there.")
    normalized = first_few(token.content for token in source.added if token.normalized)
    if normalized and scheme == "normalizer" and source.scores is None:
        warnings.append(f"transformers matches {normalized} only after a space, and llama.cpp anywhere.")
    return {
        "model": Value("string", "llama"),
        "pre": Value("string", "default"),
        "scores": Value("f32", scores),
        "add_space_prefix": Value("bool", scheme != "never"),
    }


def _mark_bytes(source: Tokenizer, tokens: Tokens) -> None:
    ids = tokens.ids()
    missing = []
    for byte in range(256):
        if (text := f"<0x{byte:02X}>") in ids:
            tokens.types[ids[text]] = BYTE
        elif byte >= 0x80 or chr(byte) not in ids:
            missing.append(text)
    if missing or not source.model.get("byte_fallback"):
        raise CheckpointError(
            f"{source.file} {f'lacks the byte tokens {first_few(missing)}' if missing else 'has byte_fallback off'}. "
            "llama.cpp spells every unknown character in byte tokens, and fails without them. Choose another format."
        )


def _respell(token: Added, merged: bool, tokens: Tokens) -> None:
    """llama.cpp matches and prints a user-defined token as it is spelled, so ▁ cannot stand for a space in it."""
    if SPACE not in token.content or tokens.types[token.id] != USER_DEFINED:
        return
    if merged and not token.normalized:
        tokens.types[token.id] = NORMAL  # transformers, too, reaches it from spaces only through the merges
    else:
        tokens.texts[token.id] = token.content.replace(SPACE, " ")


def _merge_warnings(source: Tokenizer, tokens: Tokens, ranks: dict[str, int]) -> Iterator[str]:
    unmerged = (text for text in tokens.of_type(NORMAL) if text not in ranks)
    if found := first_few(filter(_cutter(source.vocab), unmerged)):
        yield f"No merge of {source.file} makes {found}, but llama.cpp joins any two tokens that spell a third."
    step = _metaspace(source)
    if step and step.get("split", True) and (found := first_few(text for text in ranks if SPACE in text[1:])):
        yield f"{source.file} splits at spaces and llama.cpp does not, so only llama.cpp makes {found}."
    if step and step.get("split", True) and source.model.get("ignore_merges"):
        yield f"{source.file} has ignore_merges on, which llama.cpp lacks for SentencePiece. Ids can differ."


def _cutter(vocab: dict[str, int]) -> Callable[[str], list[Merge]]:
    """Lists the ways to cut a text into two tokens. Trying only lengths that exist keeps a huge token cheap."""
    lengths = sorted(set(map(len, vocab)) - {0})

    def cuts(text: str) -> list[Merge]:
        places = lengths[: bisect_left(lengths, len(text))]
        return [(text[:at], text[at:]) for at in places if text[:at] in vocab and text[at:] in vocab]

    return cuts


def import_pieces(
    tokens: Tokens, scores: list[float], add_space_prefix: bool, vocab: dict[str, int], warnings: list[str]
) -> Json:
    """The parts of tokenizer.json that differ from byte-level BPE's."""
    by_score: dict[float, list[Merge]] = {}
    cuts_of, joined = _cutter(vocab), 0
    for text, id in vocab.items():
        if tokens.types[id] not in (UNKNOWN, CONTROL, BYTE) and (cuts := cuts_of(text)):
            by_score.setdefault(scores[id], []).extend(cuts)
            joined += 1
    if len(by_score) * 2 < joined:
        warnings.append(
            "Most tokens share their score with others, so the file has lost the order of its merges. Ids can differ "
            "from llama.cpp's and from the original model's; copy in that model's tokenizer files."
        )
    merges: list[Merge] = []
    for score in sorted(by_score, reverse=True):
        # llama.cpp breaks ties leftmost first, so that a run of spaces grows from its left end.
        merges += sorted(by_score[score], key=lambda merge: (-len(merge[0]), -len(merge[1])))
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if add_space_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizer_steps(add_space_prefix)},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges},
    }
