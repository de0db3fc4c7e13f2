"""The pre-tokenizers that are built into llama.cpp. A GGUF file holds no regex: its `pre` key names one of these."""

import unicodedata
from typing import NamedTuple

from quantkit.core.checkpoint import Json

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD, _CAPITALS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_WORDS = f"{_WORD}{_CONTRACTION}?", f"{_CAPITALS}{_CONTRACTION}?"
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
_GPT4O = _any(*_CASED_WORDS, _UP_TO_THREE, _SYMBOLS + r"[\r\n/]*", _BLANKS)
_SEED = _any(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+", _BLANKS)
_KIMI = _any(
    r"[\p{Han}]+",
    *(each.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") for each in _CASED_WORDS),
    *(_UP_TO_THREE, _SYMBOLS + r"[\r\n]*", _BLANKS),
)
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
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_YOUTU_SCRIPTS = _any(
    "[\uac00-\ud7a3\u3131-\u318e]+",
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+",
    "[\u3105-\u312f]+",
    _HAN_AND_KANA,
)
_ASIAN_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_STOPS = ".,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c"
_BLOOM = rf" ?[^(\s|{_STOPS})]+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_SPACE_RUNS = _any(*(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")), r"\s{1}")
_PHRASES = _any(*(_CONTRACTION, _LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", _DIGIT, _SYMBOLS + r"[\r\n/]?", _BLANKS))
_CHAMELEON = ("<sentinel:[0-9]+>", "(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z", r"([\t\n]|    |  )", _DIGIT)
_MATCH_EVERYTHING = (_GPT2, _LLAMA3, _QWEN2, _QWEN35, _TEKKEN, _GPT4O, _SEED, _KIMI)


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """The regexes, in order. Each splits the pieces that the previous one left."""
    aliases: str = ""
    """Other values of `pre` that tokenize the same way, separated by spaces."""
    ignore_merges: bool = False
    """Whether a piece that is a token skips the merges."""
    adds_bos: bool = False
    """Whether llama.cpp adds BOS if the file has no `add_bos_token`."""
    inexact_at: str = ""
    """The text that llama.cpp splits differently from `patterns`."""
    last_resort: bool = False
    """Whether older builds lack this name, so that it is written only where an older one would give other ids."""


_WIDE_CAPITALS = "capitals outside ASCII"
_CASE_AND_MARKS = "capitals inside words, and combining marks"
_WIDE_SPACES = "whitespace outside ASCII"
_NUMBERS = "numbers that follow spaces or touch letters"
# Of several that split alike, the first is written.
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(
        (_GPT2,),
        "mpt olmo phi-2 jais gigachat mellum exaone4 trillion granite-docling a.x-4.0 modern-bert roberta-bpe "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
    ),
    "smollm": PreTokenizer((_DIGIT, _GPT2), "starcoder refact command-r codeshell exaone minerva-7b mellum2"),
    "llama-bpe": PreTokenizer(
        (_LLAMA3,), "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano", ignore_merges=True, adds_bos=True
    ),
    "glm4": PreTokenizer((_LLAMA3,), "glm5", ignore_merges=True),
    "dbrx": PreTokenizer((_LLAMA3,), "smaug-bpe chatglm-bpe"),
    "qwen2": PreTokenizer(
        (_QWEN2,),
        "deepseek-r1-qwen stablelm2 megrez hunyuan grok-2 bailingmoe bailingmoe2 llada-moe kormo f2llmv2 domyn-edge "
        "solar-open",
    ),
    "qwen35": PreTokenizer((_QWEN35,)),
    "tekken": PreTokenizer(
        (_TEKKEN,), "pixtral nemotron-3.5-embed", ignore_merges=True, adds_bos=True, inexact_at=_WIDE_CAPITALS
    ),
    "tekken-num3": PreTokenizer(
        (_TEKKEN.replace(f"|{_DIGIT}|", f"|{_THOUSANDS}|"),),
        ignore_merges=True,
        adds_bos=True,
        inexact_at=_WIDE_CAPITALS,
    ),
    "gpt-4o": PreTokenizer((_GPT4O,), "llama4 minimax-m2 kanana2 talkie", inexact_at=_WIDE_CAPITALS),
    "inkling2": PreTokenizer(
        (_GPT4O,), "granite-embed-multi-97m", ignore_merges=True, inexact_at=_WIDE_CAPITALS, last_resort=True
    ),
    "tiny_aya": PreTokenizer(
        (r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O), "cohere2moe", inexact_at=f"{_NUMBERS}, {_CASE_AND_MARKS}"
    ),
    "kimi-k2": PreTokenizer((_KIMI,), inexact_at=_CASE_AND_MARKS),
    "seed-coder": PreTokenizer((_SEED,)),
    "deepseek-v3": PreTokenizer((_UP_TO_THREE, _HAN_AND_KANA, _DEEPSEEK3), "hunyuan-dense hy_v4 joyai-llm"),
    "deepseek-llm": PreTokenizer((*_DEEPSEEK, _DIGITS), inexact_at=_WIDE_SPACES),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT), inexact_at=_WIDE_SPACES),
    "falcon": PreTokenizer((_PUNCTUATION, _GPT2, _THREE)),
    "default": PreTokenizer((_PUNCTUATION.replace("`", ""), _GPT2, _DIGITS, _THREE)),
    "afmoe": PreTokenizer((_THOUSANDS, _ASIAN_SCRIPTS, _DEEPSEEK3), inexact_at=f"{_NUMBERS}, and Yi script"),
    "bloom": PreTokenizer((_BLOOM,), "poro-chat gpt3-finnish"),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "chameleon": PreTokenizer((*_CHAMELEON, r"[\p{P}!-/:-@\[-`{-~]", _GPT2), adds_bos=True),
    "exaone-moe": PreTokenizer((_PHRASES,)),
    "flint": PreTokenizer(
        (_UP_TO_THREE, _HAN_AND_KANA, _any(*_CASED_WORDS, r" ?[\p{P}\p{S}]+[\r\n]*", _BLANKS)),
        inexact_at=_CASE_AND_MARKS,
    ),
    "jais-2": PreTokenizer((_LLAMA3.replace(r"\s+(?!\S)|\s+", _SPACE_RUNS),)),
    "k2-horizon": PreTokenizer((_LLAMA3.replace(r"?\p{L}+", r"?(?:\p{L}|\p{M}|\u200C|\u200D)+"),)),
    "laguna": PreTokenizer((r"[^\n]+|[\n]+", _QWEN2)),
    "minicpm5": PreTokenizer((_UP_TO_THREE, _LLAMA3.replace(_UP_TO_THREE, _DIGITS)), ignore_merges=True),
    "spark2_5": PreTokenizer(
        (_UP_TO_THREE, _HAN_AND_KANA, _DEEPSEEK3.replace(r"[\r\n]*|\s*[\r\n]+", r"|[\r\n]"), _DIGIT)
    ),
    "superbpe": PreTokenizer((_DIGITS, r"(?=(\d{3})+(?!\d))")),
    "ufakzeka": PreTokenizer((_QWEN2.removeprefix(f"{_CONTRACTION}|"),)),
    "youtu": PreTokenizer(
        (_YOUTU_SCRIPTS, _GPT4O.replace(_UP_TO_THREE, _DIGIT)), ignore_merges=True, inexact_at=_CASE_AND_MARKS
    ),
    "zonos3": PreTokenizer((_any(_UP_TO_THREE, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)"),)),
}
PRE_BY_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}

_SYNONYMS = {
    "\r": r"\r",
    "\n": r"\n",
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTION,
    "'(?i:[sdmt]|ll|ve|re)": _CONTRACTION,
    r"\p{N}{1}": _DIGIT,
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
    _LEAD + r"+\p{L}": _LEAD + r"\p{L}",
    _SYMBOLS + "+": _SYMBOLS,
    f"[{_STOPS}]": _STOPS,
}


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


def matching_names(steps: list[Json]) -> list[str]:
    """Return the pre-tokenizers whose regexes are those of the Hugging Face `steps`, which include ByteLevel."""
    byte_level_at = [step["type"] for step in steps].index("ByteLevel")
    # Steps after ByteLevel see the text in its byte alphabet, where only the digit patterns keep their meaning.
    if any(_split_pattern(step) not in (_DIGITS, _THREE) for step in steps[byte_level_at + 1 :]):
        return []
    found = tuple(_split_pattern(step) for step in steps if step["type"] != "ByteLevel" or step.get("use_regex", True))
    return [name for name, each in PRE_TOKENIZERS.items() if found == tuple(map(_canonical, each.patterns))]


def split_steps(*patterns: str) -> list[Json]:
    """Build the Hugging Face pre-tokenizer steps that split text by `patterns`, and spell it in the byte alphabet."""
    built_in = patterns[-1] == _GPT2
    splits: list[Json] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in (patterns[:-1] if built_in else patterns)
    ]
    return [*splits, {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": built_in}]
