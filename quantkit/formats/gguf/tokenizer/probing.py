"""Choose a pre-tokenizer by the ids that it gives, for a tokenizer whose regexes are none of llama.cpp's.

Many differ only in spelling, or make cuts that no token of their vocabulary spans.
"""

import json
import random
from collections.abc import Callable

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.formats.gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS, split_steps
from quantkit.formats.gguf.tokenizer.vocabulary import Tokenizer, TokenizerMismatch

_TEXTS, _PARTS = 4000, 8
_FIRST_ROUND, _FINALISTS = 200, 5  # every pre-tokenizer gets the first few texts, and the best few get all
# What the regexes tell apart. The probe texts mix these with the vocabulary's own tokens.
_FRAGMENTS = (
    *(" ", " ", "  ", "    ", " " * 11, "\t", "\n", "\n", "\n\n", "\r\n", "\xa0", "\u3000"),
    *("'s", "'LL", "'re", "'T", "a", "the", "Word", "HTTP", "É", "ж", "e\u0301", "कि", "中文", "カナ", "한글", "🙂"),
    *("0", "7", "12", "305", "2024", "1000000", "٣", "½"),
    *"""!"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~。…—""",
)


def closest_pre(source: Tokenizer, warnings: list[str]) -> str:
    """Return the pre-tokenizer that gives the source's ids on the most probe texts, and say how close it is."""
    texts, encode = _prober(source)
    expected = encode(texts, source.pre_tokenizers, bool(source.model.get("ignore_merges")))

    def missed(name: str, count: int) -> list[str]:
        found = encode(texts[:count], split_steps(*PRE_TOKENIZERS[name].patterns), PRE_TOKENIZERS[name].ignore_merges)
        return [text for text, ids, wanted in zip(texts, found, expected, strict=False) if ids != wanted]

    names = sorted(
        PRE_TOKENIZERS, key=lambda name: (len(missed(name, _FIRST_ROUND)), bool(PRE_TOKENIZERS[name].inexact_at))
    )
    misses: dict[str, list[str]] = {}
    for name in names[:_FINALISTS]:
        misses[name] = missed(name, _TEXTS)
        if not misses[name]:
            warnings.append(
                f"llama.cpp has no pre-tokenizer with the regexes of {source.file}. Its {name} is used, which gives "
                f"the same ids on {_TEXTS:,} probe texts."
            )
            return name
    closest = min(misses, key=lambda name: len(misses[name]))
    message = (
        f"No llama.cpp pre-tokenizer splits text as {source.file} does: "
        f"{json.dumps(source.pre_tokenizers, ensure_ascii=False):.600}. The closest, {closest}, gives other ids on "
        f"{len(misses[closest]):,} of {_TEXTS:,} probe texts, such as {min(misses[closest], key=len)!r}."
    )
    warnings.append(TokenizerMismatch(message))
    return closest


def _prober(source: Tokenizer) -> tuple[list[str], Callable[[list[str], list[Json], bool], list[list[int]]]]:
    """Return the probe texts, and a function that encodes texts given pre-tokenizer steps and `ignore_merges`."""
    import tokenizers

    def load(vocab: dict[str, int], merges: object, steps: list[Json]) -> tokenizers.Tokenizer:
        model = {"type": "BPE", "vocab": vocab, "merges": merges}
        try:
            return tokenizers.Tokenizer.from_str(
                json.dumps({"model": model, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}})
            )
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"The tokenizers library cannot load {source.file}: {error}. Fix it.") from None

    tokenizer, decoder = load(source.vocab, source.merges, []), tokenizers.decoders.ByteLevel()
    words, chance = sorted(source.vocab) or [""], random.Random(0)
    texts = [
        "".join(
            chance.choice(_FRAGMENTS) if chance.random() < 0.6 else decoder.decode([chance.choice(words)])
            for _ in range(_PARTS)
        )
        for _ in range(_TEXTS)
    ]

    def encode(texts: list[str], steps: list[Json], ignore_merges: bool) -> list[list[int]]:
        steps = [step | {"add_prefix_space": False} if step["type"] == "ByteLevel" else step for step in steps]
        tokenizer.pre_tokenizer = load({}, [], steps).pre_tokenizer
        tokenizer.model.ignore_merges = ignore_merges
        return [tokenizer.encode(text).ids for text in texts]

    return texts, encode
