"""SentencePiece BPE, in both directions. llama.cpp calls it SPM, and GGUF names this tokenizer model "llama".

llama.cpp joins the adjacent pair whose joined text scores highest, and `tokenizers` applies the merge of lowest rank.
So a token's score is its negated merge rank, and its merges are all the ways to cut it into two other tokens.
The tokenizer model "gemma4" has the same tokens, but stores the merges, and applies them within each line.
"""

import json
from collections.abc import Iterable, Iterator

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.core.names import first_few
from quantkit.formats.gguf.tokenizer.settings import TokenizerSettings
from quantkit.formats.gguf.tokenizer.vocabulary import (
    Merge,
    Tokenizer,
    Tokens,
    TokenType,
    merge_finder,
    merge_lines,
    normalizer_warnings,
    usable_merges,
)
from quantkit.io.containers.gguf import Metadata, Value

_SPACE = "▁"
_PREPEND: Json = {"type": "Prepend", "prepend": _SPACE}
_ESCAPE: Json = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_UNESCAPE: Json = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
_RUNS_JSON_UNCHANGED = ("mistral", "ministral", "mixtral", "phi3", "phimoe", "ernie4_5", "nemotron", "jamba")
"""Prefixes of the model types whose tokenizer.json transformers runs unchanged, even if it declares LlamaTokenizer."""


def normalizer_steps(add_space_prefix: bool) -> list[Json]:
    return [_PREPEND, _ESCAPE] if add_space_prefix else [_ESCAPE]


def _metaspace(source: Tokenizer) -> Json | None:
    """Return the Metaspace pre-tokenizer, if there is one. Refuse a pipeline that is not SentencePiece's."""
    match source.pre_tokenizers:
        case [{"type": "Metaspace", "replacement": "▁"} as step]:
            return dict(step)
        case [] | [{"type": "Split", "pattern": {"String": " "}}] if _ESCAPE in source.normalizers:
            return None  # the normalizer has left no space to split at
    raise CheckpointError(
        f"{source.file} is neither byte-level BPE nor SentencePiece BPE, so llama.cpp would run it differently: its "
        f"pre-tokenizers are {json.dumps(source.pre_tokenizers, ensure_ascii=False):.600}. Choose another format."
    )


def _prepend_scheme(source: Tokenizer, settings: TokenizerSettings, model_type: str) -> str:
    """Return Metaspace's `prepend_scheme`, or "normalizer" if every text fragment gets a space, as in llama.cpp."""
    step, options = _metaspace(source), settings.options
    if source.scores is not None:
        wanted = _PREPEND in source.normalizers if options.add_prefix_space is None else options.add_prefix_space
        return "normalizer" if wanted else "never"
    if settings.tokenizer_class == "LlamaTokenizer" and not model_type.startswith(_RUNS_JSON_UNCHANGED):
        return "never" if options.add_prefix_space is False else "always" if options.legacy else "first"
    if _PREPEND in source.normalizers:
        return "normalizer"
    if step is None or step.get("add_prefix_space") is False:
        return "never"
    return str(step.get("prepend_scheme", "always"))


def export_spm(
    source: Tokenizer, settings: TokenizerSettings, model_type: str, tokens: Tokens, warnings: list[str]
) -> Metadata:
    """Return SentencePiece's keys, without their prefix. Update the types and texts of `tokens` in place."""
    scheme = _prepend_scheme(source, settings, model_type)
    _mark_byte_tokens(source, tokens)
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(source.merges):
        ranks.setdefault(left + right, rank)
    if model_type.startswith("gemma4") and scheme == "never" and _fits_gemma4(source, ranks):
        keys = {"model": Value("string", "gemma4"), "merges": merge_lines(source.merges)}
    else:
        scores = Value("f32", _scores(source, tokens, ranks, warnings))
        keys = {"model": Value("string", "llama"), "pre": Value("string", "default"), "scores": scores}
    # llama.cpp matches and prints a user-defined token literally, so ▁ cannot stand for a space in such a token.
    for token in source.added:
        if _SPACE in token.content and tokens.types[token.id] == TokenType.USER_DEFINED:
            if token.content in ranks and not token.normalized:
                tokens.types[token.id] = TokenType.NORMAL  # transformers also builds it from spaces only by merging
            else:
                tokens.texts[token.id] = token.content.replace(_SPACE, " ")
    warnings += normalizer_warnings(step for step in source.normalizers if step not in (_PREPEND, _ESCAPE))
    if scheme not in ("normalizer", "never"):
        where = "that starts with a space" + (" or follows an added token" if scheme == "first" else "")
        warnings.append(f"llama.cpp puts a space before text {where}, and transformers does not. Ids differ there.")
    normalized = first_few(token.content for token in source.added if token.normalized)
    if normalized and scheme == "normalizer" and source.scores is None:
        warnings.append(f"transformers matches {normalized} only after a space, and llama.cpp anywhere.")
    return keys | {"add_space_prefix": Value("bool", scheme != "never")}


def _scores(source: Tokenizer, tokens: Tokens, ranks: dict[str, int], warnings: list[str]) -> list[float]:
    if source.scores is not None:
        return (source.scores + [min(source.scores)] * len(tokens.texts))[: len(tokens.texts)]
    warnings += _merge_warnings(source, tokens, ranks)
    return [float(-ranks.get(text, len(source.merges))) for text in tokens.texts]


def _fits_gemma4(source: Tokenizer, merged: Iterable[str]) -> bool:
    """Whether llama.cpp's "gemma4" gives the source's ids. It always adds BOS, and never merges across a line's end."""
    adds_bos = source.template is not None and bool(source.template[0])
    return adds_bos and _metaspace(source) is None and not any(map(_crosses_lines, merged))


def _crosses_lines(text: str) -> bool:
    return "\n" in text and bool(text.strip("\n"))


def _mark_byte_tokens(source: Tokenizer, tokens: Tokens) -> None:
    ids = tokens.ids()
    missing = []
    for byte in range(256):
        if (text := f"<0x{byte:02X}>") in ids:
            tokens.types[ids[text]] = TokenType.BYTE
        elif byte >= 0x80 or chr(byte) not in ids:
            missing.append(text)
    if missing or not source.model.get("byte_fallback"):
        raise CheckpointError(
            f"{source.file} {f'lacks the byte tokens {first_few(missing)}' if missing else 'has byte_fallback off'}. "
            "llama.cpp encodes every unknown character as byte tokens, and fails without them. Choose another format."
        )


def _merge_warnings(source: Tokenizer, tokens: Tokens, ranks: dict[str, int]) -> Iterator[str]:
    unmerged = (text for text in tokens.of_type(TokenType.NORMAL) if text not in ranks)
    if found := first_few(filter(merge_finder(source.vocab), unmerged)):
        yield f"No merge of {source.file} makes {found}, but llama.cpp joins any two tokens that form a third."
    step = _metaspace(source)
    if step and step.get("split", True) and (found := first_few(text for text in ranks if _SPACE in text[1:])):
        yield f"{source.file} splits at spaces and llama.cpp does not, so only llama.cpp makes {found}."
    if step and step.get("split", True) and source.model.get("ignore_merges"):
        yield f"{source.file} has ignore_merges on, which llama.cpp lacks for SentencePiece. Ids can differ."


def import_spm(
    tokens: Tokens, scores: list[float], add_space_prefix: bool, vocab: dict[str, int], warnings: list[str]
) -> Json:
    """Build the normalizer, pre-tokenizer, decoder and model of tokenizer.json."""
    by_score: dict[float, list[Merge]] = {}
    cuts_of, joined = merge_finder(vocab), 0
    never_merged = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.BYTE)
    for text, id in vocab.items():
        if tokens.types[id] not in never_merged and (cuts := cuts_of(text)):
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
    return _pipeline(vocab, merges, add_space_prefix)


def import_merged_pieces(lines: list[str], prepend_scheme: str, vocab: dict[str, int], warnings: list[str]) -> Json:
    """Build the parts of tokenizer.json that `import_spm` builds, for a file that stores merges and no scores."""
    within_lines = [line for line in usable_merges(lines, vocab, warnings) if not _crosses_lines(line.replace(" ", ""))]
    if prepend_scheme != "first":
        return _pipeline(vocab, within_lines, add_space_prefix=False)
    metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
    return _pipeline(vocab, within_lines, add_space_prefix=True) | {"normalizer": None, "pre_tokenizer": metaspace}


def _pipeline(vocab: dict[str, int], merges: list[Merge] | list[str], add_space_prefix: bool) -> Json:
    decoders: list[Json] = [_UNESCAPE, {"type": "ByteFallback"}, {"type": "Fuse"}]
    if add_space_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizer_steps(add_space_prefix)},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges},
    }
