"""Byte-level BPE, in both directions. GGUF names this tokenizer model "gpt2"."""

from itertools import pairwise

from quantkit.core.checkpoint import Json
from quantkit.core.names import first_few
from quantkit.formats.gguf.tokenizer.pre_tokenizers import PRE_BY_CLASS, PRE_TOKENIZERS, matching_names, split_steps
from quantkit.formats.gguf.tokenizer.probing import closest_pre
from quantkit.formats.gguf.tokenizer.settings import TokenizerSettings
from quantkit.formats.gguf.tokenizer.vocabulary import (
    Merge,
    Tokenizer,
    TokenizerMismatch,
    Tokens,
    TokenType,
    merge_lines,
    normalizer_warnings,
    usable_merges,
)
from quantkit.io.containers.gguf import Metadata, Value

PIECE_PRES = ("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small")
"""The values of `pre` under which tokens are SentencePiece's, and are not spelled in the byte alphabet."""
_OTHER_PRES = ("mmbert", "soprano", "whitespace")  # of encoders and speech models


def resolve_pre(pre: str) -> str | None:
    """Resolve an alias to its key in `PRE_TOKENIZERS`. Return llama.cpp's other names as they are, and else None."""
    if pre in (*PIECE_PRES, *_OTHER_PRES):
        return pre
    return next((name for name, each in PRE_TOKENIZERS.items() if pre == name or pre in each.aliases.split()), None)


def pre_tokenizer_steps(name: str) -> list[Json]:
    """Build the Hugging Face pre-tokenizer steps that split text as llama.cpp's pre-tokenizer `name` does."""
    return split_steps(*PRE_TOKENIZERS[name].patterns)


def _choose_pre(source: Tokenizer, tokens: Tokens, warnings: list[str]) -> str:
    """Return the `pre` that splits text as the source does, if possible with the same `ignore_merges`."""
    names = matching_names(source.pre_tokenizers) or [closest_pre(source, warnings)]
    ignore_merges = bool(source.model.get("ignore_merges"))
    alike = next((name for name in names if PRE_TOKENIZERS[name].ignore_merges == ignore_merges), None)
    if alike and not PRE_TOKENIZERS[alike].last_resort:
        return alike
    ranks = {merge: rank for rank, merge in enumerate(source.merges)}
    unbuilt = first_few(text for text in tokens.of_type(TokenType.NORMAL) if not _is_built_by_merges(text, ranks))
    if unbuilt and alike:
        return alike
    if unbuilt:
        warnings.append(
            f"{source.file} has ignore_merges {'on' if ignore_merges else 'off'}, unlike llama.cpp's {names[0]} "
            f"pre-tokenizer. Ids differ for the words that merges alone cannot build: {unbuilt}."
        )
    return names[0]


def _approximation_warnings(pre: str) -> list[str]:
    where = PRE_TOKENIZERS[pre].inexact_at
    warning = f"llama.cpp only approximates the {pre} split: its ids can differ from transformers' at {where}."
    return [warning] if where else []


def export_bpe(source: Tokenizer, settings: TokenizerSettings, tokens: Tokens, warnings: list[str]) -> Metadata:
    """Return byte-level BPE's keys, without their prefix."""
    pre = _choose_pre(source, tokens, warnings)
    warnings += _approximation_warnings(pre)
    warnings += normalizer_warnings(source.normalizers)
    by_class = settings.tokenizer_class in PRE_BY_CLASS and settings.options.add_prefix_space
    if by_class or any(step.get("add_prefix_space") for step in source.pre_tokenizers):
        message = "The tokenizer puts a space before each text and llama.cpp does not. Start prompts with one."
        warnings.append(TokenizerMismatch(message))
    return {"model": Value("string", "gpt2"), "pre": Value("string", pre), "merges": merge_lines(source.merges)}


def _is_built_by_merges(text: str, ranks: dict[Merge, int]) -> bool:
    parts = list(text)
    while options := [(ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in ranks]:
        _, at = min(options)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return len(parts) <= 1


def import_bpe(pre: str, merges: list[str], vocab: dict[str, int], warnings: list[str]) -> Json:
    """Build the normalizer, pre-tokenizer, decoder and model of tokenizer.json."""
    usable = usable_merges(merges, vocab, warnings)
    warnings += _approximation_warnings(pre)
    steps = pre_tokenizer_steps(pre)
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": steps[-1],
        "model": {"type": "BPE", "ignore_merges": PRE_TOKENIZERS[pre].ignore_merges, "vocab": vocab, "merges": usable},
    }
