"""Byte-level BPE, which GGUF calls "gpt2", in both directions."""

import re
from itertools import pairwise

from quantkit.core.checkpoint import Json
from quantkit.core.names import first_few
from quantkit.formats.gguf.tokenizer.settings import TokenizerSettings
from quantkit.formats.gguf.tokenizer.splits import CLASS_SPLITS, RULES, choose_rule, pre_tokenizer_steps
from quantkit.formats.gguf.tokenizer.vocabulary import NORMAL, Merge, Tokenizer, Tokens, is_utf8, unapplied
from quantkit.io.containers.gguf import Metadata, Value


def _inexact(pre: str) -> list[str]:
    where = RULES[pre].inexact_at
    warning = f"llama.cpp only approximates the {pre} split: its ids can differ from transformers' at {where}."
    return [warning] if where else []


def export_byte_level(source: Tokenizer, settings: TokenizerSettings, tokens: Tokens, warnings: list[str]) -> Metadata:
    ignore_merges = bool(source.model.get("ignore_merges"))
    pre, spanning = choose_rule(source.pre_tokenizers, ignore_merges, source.file)
    warnings += _inexact(pre)
    if spanning and (found := first_few(filter(re.compile(spanning).search, tokens.of_type(NORMAL)))):
        warnings.append(f"{source.file} cuts at digits where llama.cpp does not, so only llama.cpp makes {found}.")
    if RULES[pre].ignore_merges != ignore_merges:
        ranks = {merge: rank for rank, merge in enumerate(source.merges)}
        if found := first_few(text for text in tokens.of_type(NORMAL) if not _rebuilt(text, ranks)):
            warnings.append(
                f"{source.file} has ignore_merges {'on' if ignore_merges else 'off'}, and llama.cpp's {pre} rule does "
                f"not. Ids differ for the words that merges alone do not build: {found}."
            )
    warnings += unapplied(source.normalizers)
    by_class = settings.tokenizer_class in CLASS_SPLITS and settings.options.add_prefix_space
    if by_class or any(step.get("add_prefix_space") for step in source.pre_tokenizers):
        warnings.append("The tokenizer puts a space before each text and llama.cpp does not. Start prompts with one.")
    # Spaces are spelled Ġ by the time merges apply, so a merge that holds one never does.
    merges = [merge for merge in map(" ".join, source.merges) if merge.count(" ") == 1 and is_utf8(merge)]
    return {"model": Value("string", "gpt2"), "pre": Value("string", pre), "merges": Value("string", merges)}


def _rebuilt(text: str, ranks: dict[Merge, int]) -> bool:
    parts = list(text)
    while options := [(ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in ranks]:
        _, at = min(options)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return len(parts) <= 1


def import_byte_level(pre: str, merges: list[str], vocab: dict[str, int], warnings: list[str]) -> Json:
    """The parts of tokenizer.json that differ from SentencePiece's."""
    usable, unusable = [], []
    for merge in dict.fromkeys(merges):
        left, _, right = merge.partition(" ")
        if left in vocab and right in vocab and left + right in vocab and " " not in right:
            usable.append(merge)
        else:
            unusable.append(merge)
    if unusable:
        warnings.append(f"transformers rejects merges of unknown tokens, so these are left out: {first_few(unusable)}.")
    warnings += _inexact(pre)
    steps = pre_tokenizer_steps(pre)
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": steps[-1],
        "model": {"type": "BPE", "ignore_merges": RULES[pre].ignore_merges, "vocab": vocab, "merges": usable},
    }
