"""From a text to the windows of tokens that are scored, under each protocol."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from quantkit.core.errors import TextError
from quantkit.runner.text import LLAMA_CPP, Text
from quantkit.runner.tokenizer import leading_bos, tokenize

_MARGIN = 256  # tokens


class Windows(NamedTuple):
    ids: list[Tensor]
    """All of one length, except that the last may be shorter."""
    first_scored: int = 0
    """The first position whose prediction of the next token counts."""
    kl_floor: float | None = None
    """KL leaves out tokens whose log-probability under the baseline is no higher than this."""

    def batches(self, size: int) -> list[Tensor]:
        whole = [window for window in self.ids if len(window) == len(self.ids[0])]
        batches = [torch.stack(whole[start : start + size]) for start in range(0, len(whole), size)]
        return batches + [window[None] for window in self.ids[len(whole) :]]


def fit_context(asked: int | None, default: int, positions: int | None, flag: str) -> int:
    """The length of a window. Only the default gives way to a model with fewer positions."""
    if asked and positions and asked > positions:
        raise TextError(f"{flag} {asked} is beyond the model's {positions} positions. Lower it.")
    return asked or min(default, positions or default)


def cut_windows(
    text: Text, tokenizer: PreTrainedTokenizerBase, protocol: str, context: int, most: int | None
) -> Windows:
    first = leading_bos(tokenizer)
    if protocol == LLAMA_CPP:
        content = text.content.removesuffix("\n")
        tokens = first + _enough_tokens(tokenizer, content, most and max(most, 2) * context, parse_special=False)
        if len(tokens) < 2 * context:
            raise TextError(
                f"{text.name} has {len(tokens):,} tokens, and llama.cpp's protocol needs two windows of {context:,}. "
                "Use a longer --text or a shorter --context."
            )
        starts = range(0, len(tokens) - context + 1, context)
        chunks = [first + tokens[start + len(first) : start + context] for start in starts[:most]]
        return Windows([torch.tensor(chunk) for chunk in chunks], context // 2, -16.0)

    tokens = _enough_tokens(tokenizer, text.content, most and most * context, parse_special=True)
    step = context - len(first)
    chunks = [first + tokens[start : start + step] for start in range(0, len(tokens), step)[:most]]
    if not chunks or len(chunks[0]) < 2:
        raise TextError(f"{text.name} is too short to score: it has {len(tokens)} tokens. Use a longer --text.")
    return Windows([torch.tensor(chunk) for chunk in chunks if len(chunk) > 1])


def _enough_tokens(tokenizer: PreTrainedTokenizerBase, text: str, needed: int | None, parse_special: bool) -> list[int]:
    """Tokenizing takes over 100 bytes for each one of text. A cut changes only the tokens just before it."""
    if needed and (length := 8 * (needed + _MARGIN)) < len(text):
        tokens = tokenize(tokenizer, text[:length], parse_special=parse_special)
        if len(tokens) > needed + _MARGIN:
            return tokens
    return tokenize(tokenizer, text, parse_special=parse_special)
