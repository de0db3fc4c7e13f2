"""How byte-level BPE cuts text before it merges. A GGUF file holds only `pre`, the name of a rule in llama.cpp."""

import json
import unicodedata
from typing import NamedTuple

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError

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


class Rule(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before left."""
    aliases: str = ""
    ignore_merges: bool = False
    """A piece that is a token is taken whole. Such rules also add BOS unless the file says otherwise."""
    inexact_at: str = ""
    """Where llama.cpp's stand-ins for Unicode classes cut otherwise than the patterns."""


_CASE_AND_MARKS = "combining marks and capitals outside ASCII"
_WIDE_SPACES = "whitespace outside ASCII"


RULES = {
    "gpt-2": Rule((_GPT2,), "mpt olmo phi-2 jais gigachat mellum exaone4 trillion granite-docling"),
    "smollm": Rule((_DIGIT, _GPT2), "starcoder refact command-r codeshell exaone minerva-7b"),
    "llama-bpe": Rule((_LLAMA3,), "llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2", ignore_merges=True),
    "dbrx": Rule((_LLAMA3,), "smaug-bpe glm4 chatglm-bpe"),
    "qwen2": Rule((_QWEN2,), "deepseek-r1-qwen stablelm2 megrez hunyuan grok-2 bailingmoe bailingmoe2 llada-moe"),
    "qwen35": Rule((_QWEN35,)),
    "tekken": Rule((_TEKKEN,), ignore_merges=True, inexact_at=_CASE_AND_MARKS),
    "gpt-4o": Rule((_GPT4O,), "llama4 minimax-m2", inexact_at=_CASE_AND_MARKS),
    "seed-coder": Rule((_SEED,)),
    "deepseek-v3": Rule(
        (_UP_TO_THREE, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK3),
        "hunyuan-dense",
        inexact_at="the character ~",
    ),
    "deepseek-llm": Rule((*_DEEPSEEK, _DIGITS), inexact_at=_WIDE_SPACES),
    "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT), inexact_at=_WIDE_SPACES),
    "falcon": Rule((_PUNCTUATION, _GPT2, _THREE)),
    "default": Rule((_PUNCTUATION.replace("`", ""), _GPT2, _DIGITS, _THREE)),
}
CLASS_SPLITS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}

# Structures that cut more finely than a rule, with a pattern for the tokens that would span the extra cuts.
_FINER = {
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


def rule_name(pre: str) -> str | None:
    """The key in `RULES` of a name that llama.cpp knows."""
    return next((name for name, rule in RULES.items() if pre == name or pre in rule.aliases.split()), None)


def _canonical(pattern: str) -> str:
    for spelling, usual in _SYNONYMS.items():
        pattern = pattern.replace(spelling, usual)
    return unicodedata.normalize("NFC", pattern)  # editors compose the letters of the long class


def _pattern(step: Json) -> str | None:
    """The pattern whose matches the step isolates, if it has one."""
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


def choose_rule(steps: list[Json], ignore_merges: bool, where: str) -> tuple[str, str | None]:
    """The rule with this structure, and a pattern for the tokens that it would still treat differently."""
    mapped = [step["type"] for step in steps].index("ByteLevel")
    found = tuple(_pattern(step) for step in steps if step["type"] != "ByteLevel" or step.get("use_regex", True))
    # Steps after ByteLevel see its spelling of the bytes, in which only digits stay what they were.
    if all(_pattern(step) in (_DIGITS, _THREE) for step in steps[mapped + 1 :]):
        if names := [name for name, rule in RULES.items() if found == tuple(map(_canonical, rule.patterns))]:
            return min(names, key=lambda name: RULES[name].ignore_merges != ignore_merges), None
        for patterns, choice in _FINER.items():
            if found == tuple(map(_canonical, patterns)):
                return choice
    raise CheckpointError(
        f"quantkit knows no rule of llama.cpp that splits text as {where} does: "
        f"{json.dumps(steps, ensure_ascii=False):.600}. A GGUF file can only name a built-in rule, and any other "
        "would change the ids. Choose another format."
    )


def pre_tokenizer_steps(name: str) -> list[Json]:
    patterns = RULES[name].patterns
    built_in = patterns[-1] == _GPT2
    splits: list[Json] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in (patterns[:-1] if built_in else patterns)
    ]
    return [*splits, {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": built_in}]
