"""Byte-level BPE, in both directions. GGUF names this tokenizer model "gpt2".

A GGUF file holds no regex. Its `pre` key names one of the pre-tokenizers that are built into llama.cpp.
"""

import json
import re
import unicodedata
from itertools import pairwise
from typing import NamedTuple

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.core.names import first_few
from quantkit.formats.gguf.tokenizer.settings import TokenizerSettings
from quantkit.formats.gguf.tokenizer.vocabulary import (
    Merge,
    Serious,
    Tokenizer,
    Tokens,
    TokenType,
    is_utf8,
    normalizer_warnings,
)
from quantkit.io.containers.gguf import Metadata, Value

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD, _CAPITALS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _DIGITS, _UP_TO_THREE, _THREE = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}", "[0-9][0-9][0-9]"
_PUNCTUATION = r"[\p{P}\$\+<=>\^~\|`]+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _any(*choices: str) -> str:
    return "|".join(choices)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _any(_CONTRACTION, _LEAD + r"\p{L}+", _UP_TO_THREE, _SYMBOLS + r"[\r\n]*", _BLANKS)
_QWEN2 = _any(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SYMBOLS + r"[\r\n]*", _BLANKS)
_QWEN35 = _any(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _BLANKS)
_TEKKEN = _any(_WORD, _CAPITALS, _DIGIT, _SYMBOLS + r"[\r\n/]*", _BLANKS)
_GPT4O = _any(f"{_WORD}{_CONTRACTION}?", f"{_CAPITALS}{_CONTRACTION}?", _UP_TO_THREE, _SYMBOLS + r"[\r\n/]*", _BLANKS)
_SEED = _any(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+", _BLANKS)
_DEEPSEEK3 = _any(
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    _BLANKS,
)
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
)
_MATCH_EVERYTHING = (_GPT2, _LLAMA3, _QWEN2, _QWEN35, _TEKKEN, _GPT4O, _SEED)


class _Pre(NamedTuple):
    """One of llama.cpp's pre-tokenizers."""

    patterns: tuple[str, ...]
    """The regexes, in order. Each splits the pieces that the previous one left."""
    aliases: str = ""
    """Other values of `pre` that tokenize the same way, separated by spaces."""
    ignore_merges: bool = False
    """Whether a piece that is a token skips the merges. If so, llama.cpp also adds BOS by default."""
    inexact_at: str = ""
    """The text that llama.cpp splits differently from `patterns`, because it approximates Unicode classes."""


_CASE_AND_MARKS = "combining marks and capitals outside ASCII"
_WIDE_SPACES = "whitespace outside ASCII"
PRE_TOKENIZERS = {
    "gpt-2": _Pre((_GPT2,), "mpt olmo phi-2 jais gigachat mellum exaone4 trillion granite-docling"),
    "smollm": _Pre((_DIGIT, _GPT2), "starcoder refact command-r codeshell exaone minerva-7b"),
    "llama-bpe": _Pre((_LLAMA3,), "llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2", ignore_merges=True),
    "dbrx": _Pre((_LLAMA3,), "smaug-bpe glm4 chatglm-bpe"),
    "qwen2": _Pre((_QWEN2,), "deepseek-r1-qwen stablelm2 megrez hunyuan grok-2 bailingmoe bailingmoe2 llada-moe"),
    "qwen35": _Pre((_QWEN35,)),
    "tekken": _Pre((_TEKKEN,), ignore_merges=True, inexact_at=_CASE_AND_MARKS),
    "gpt-4o": _Pre((_GPT4O,), "llama4 minimax-m2", inexact_at=_CASE_AND_MARKS),
    "seed-coder": _Pre((_SEED,)),
    "deepseek-v3": _Pre(
        (_UP_TO_THREE, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK3),
        "hunyuan-dense",
        inexact_at="the character ~",
    ),
    "deepseek-llm": _Pre((*_DEEPSEEK, _DIGITS), inexact_at=_WIDE_SPACES),
    "deepseek-coder": _Pre((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT), inexact_at=_WIDE_SPACES),
    "falcon": _Pre((_PUNCTUATION, _GPT2, _THREE)),
    "default": _Pre((_PUNCTUATION.replace("`", ""), _GPT2, _DIGITS, _THREE)),
}
PRE_BY_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}

# Pipelines that split more finely than llama.cpp: the closest `pre`, and a regex for tokens that span the extra cuts.
_FINER_SPLITS = {
    (*_DEEPSEEK, _DIGIT): ("deepseek-llm", "[0-9][0-9]"),
    (_PUNCTUATION, _GPT2, _DIGITS, _THREE): ("falcon", "[^0-9][0-9]"),
}
_SYNONYMS = {
    "\r": r"\r",
    "\n": r"\n",
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTION,
    "'(?i:[sdmt]|ll|ve|re)": _CONTRACTION,
    r"\p{N}{1}": _DIGIT,
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
    _LEAD + r"+\p{L}": _LEAD + r"\p{L}",
    _SYMBOLS + "+": _SYMBOLS,
}


def resolve_pre(pre: str) -> str | None:
    """Resolve a value of `pre`, which may be an alias, to its key in `PRE_TOKENIZERS`. Return None if it is unknown."""
    return next((name for name, each in PRE_TOKENIZERS.items() if pre == name or pre in each.aliases.split()), None)


def _canonical(pattern: str) -> str:
    for variant, usual in _SYNONYMS.items():
        pattern = pattern.replace(variant, usual)
    return unicodedata.normalize("NFC", pattern)  # text editors may compose the characters of _CASED_LETTERS


def _split_pattern(step: Json) -> str | None:
    """Return the regex whose matches a Hugging Face pre-tokenizer step isolates, if there is one."""
    match step:
        case {"type": "ByteLevel"}:
            return _GPT2
        case {"type": "Digits"}:
            return _DIGIT if step.get("individual_digits") else _DIGITS
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return _PUNCTUATION
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return _canonical(pattern)
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return _canonical(pattern) if _canonical(pattern) in _MATCH_EVERYTHING else None
    return None


def _choose_pre(steps: list[Json], ignore_merges: bool, where: str) -> tuple[str, str | None]:
    """Return the `pre` that splits text as `steps` do, and a regex for any tokens that it treats differently."""
    byte_level_at = [step["type"] for step in steps].index("ByteLevel")
    found = tuple(_split_pattern(step) for step in steps if step["type"] != "ByteLevel" or step.get("use_regex", True))
    # Steps after ByteLevel see the text in its byte alphabet, where only the digit patterns keep their meaning.
    if all(_split_pattern(step) in (_DIGITS, _THREE) for step in steps[byte_level_at + 1 :]):
        if names := [name for name, each in PRE_TOKENIZERS.items() if found == tuple(map(_canonical, each.patterns))]:
            return min(names, key=lambda name: PRE_TOKENIZERS[name].ignore_merges != ignore_merges), None
        for patterns, choice in _FINER_SPLITS.items():
            if found == tuple(map(_canonical, patterns)):
                return choice
    raise CheckpointError(
        f"quantkit knows no llama.cpp pre-tokenizer that splits text as {where} does: "
        f"{json.dumps(steps, ensure_ascii=False):.600}. A GGUF file can only name a built-in one, and a mismatch "
        "would change the ids. Choose another format."
    )


def pre_tokenizer_steps(name: str) -> list[Json]:
    """Build the Hugging Face pre-tokenizer steps that split text as llama.cpp's pre-tokenizer `name` does."""
    patterns = PRE_TOKENIZERS[name].patterns
    built_in = patterns[-1] == _GPT2
    splits: list[Json] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in (patterns[:-1] if built_in else patterns)
    ]
    return [*splits, {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": built_in}]


def _approximation_warnings(pre: str) -> list[str]:
    where = PRE_TOKENIZERS[pre].inexact_at
    warning = f"llama.cpp only approximates the {pre} split: its ids can differ from transformers' at {where}."
    return [warning] if where else []


def export_bpe(source: Tokenizer, settings: TokenizerSettings, tokens: Tokens, warnings: list[str]) -> Metadata:
    """Return byte-level BPE's keys, without their prefix."""
    ignore_merges = bool(source.model.get("ignore_merges"))
    pre, spanning = _choose_pre(source.pre_tokenizers, ignore_merges, source.file)
    warnings += _approximation_warnings(pre)
    if spanning and (found := first_few(filter(re.compile(spanning).search, tokens.of_type(TokenType.NORMAL)))):
        warnings.append(f"{source.file} cuts at digits where llama.cpp does not, so only llama.cpp makes {found}.")
    if PRE_TOKENIZERS[pre].ignore_merges != ignore_merges:
        ranks = {merge: rank for rank, merge in enumerate(source.merges)}
        unbuilt = (text for text in tokens.of_type(TokenType.NORMAL) if not _is_built_by_merges(text, ranks))
        if found := first_few(unbuilt):
            warnings.append(
                f"{source.file} has ignore_merges {'on' if ignore_merges else 'off'}, unlike llama.cpp's {pre} "
                f"pre-tokenizer. Ids differ for the words that merges alone cannot build: {found}."
            )
    warnings += normalizer_warnings(source.normalizers)
    by_class = settings.tokenizer_class in PRE_BY_CLASS and settings.options.add_prefix_space
    if by_class or any(step.get("add_prefix_space") for step in source.pre_tokenizers):
        message = "The tokenizer puts a space before each text and llama.cpp does not. Start prompts with one."
        warnings.append(Serious(message))
    # Spaces have become Ġ before merges apply, so a merge that contains a literal space can never match.
    merges = [merge for merge in map(" ".join, source.merges) if merge.count(" ") == 1 and is_utf8(merge)]
    return {"model": Value("string", "gpt2"), "pre": Value("string", pre), "merges": Value("string", merges)}


def _is_built_by_merges(text: str, ranks: dict[Merge, int]) -> bool:
    parts = list(text)
    while options := [(ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in ranks]:
        _, at = min(options)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return len(parts) <= 1


def import_bpe(pre: str, merges: list[str], vocab: dict[str, int], warnings: list[str]) -> Json:
    """Build the normalizer, pre-tokenizer, decoder and model of tokenizer.json."""
    usable, unusable = [], []
    for merge in dict.fromkeys(merges):
        left, _, right = merge.partition(" ")
        if left in vocab and right in vocab and left + right in vocab and " " not in right:
            usable.append(merge)
        else:
            unusable.append(merge)
    if unusable:
        warnings.append(f"transformers rejects merges of unknown tokens, so these are left out: {first_few(unusable)}.")
    warnings += _approximation_warnings(pre)
    steps = pre_tokenizer_steps(pre)
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": steps[-1],
        "model": {"type": "BPE", "ignore_merges": PRE_TOKENIZERS[pre].ignore_merges, "vocab": vocab, "merges": usable},
    }
