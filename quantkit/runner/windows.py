"""From a text to the windows of tokens that are scored, under each protocol."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from quantkit.core.errors import TextError
from quantkit.runner.text import LLAMA_CPP, Text
from quantkit.runner.tokenizer import leading_bos, tokenize

_MARGIN = 256  # extra tokens to take from a prefix, since cutting a text changes the tokens just before the cut


class Windows(NamedTuple):
    ids: list[Tensor]
    """The token ids of each window. All windows have the same length, except that the last may be shorter."""
    first_scored: int = 0
    """The first position in each window whose next-token prediction is scored."""
    kl_floor: float | None = None
    """The KL divergence skips tokens whose log-probability under the baseline is at most this value."""

    def batches(self, size: int) -> list[Tensor]:
        whole = [window for window in self.ids if len(window) == len(self.ids[0])]
        batches = [torch.stack(whole[start : start + size]) for start in range(0, len(whole), size)]
        return batches + [window[None] for window in self.ids[len(whole) :]]


def fit_context(requested: int | None, default: int, positions: int | None, flag: str) -> int:
    """Return the window length. Beyond the model's positions, the default is lowered and `requested` is refused."""
    if requested and positions and requested > positions:
        raise TextError(f"{flag} {requested} is beyond the model's {positions} positions. Lower it.")
    return requested or min(default, positions or default)


def cut_windows(
    text: Text, tokenizer: PreTrainedTokenizerBase, protocol: str, context: int, max_windows: int | None
) -> Windows:
    bos = leading_bos(tokenizer)
    if protocol == LLAMA_CPP:
        content = text.content.removesuffix("\n")
        needed = max_windows and max(max_windows, 2) * context
        tokens = bos + _first_tokens(tokenizer, content, needed, parse_special=False)
        if len(tokens) < 2 * context:
            raise TextError(
                f"{text.name} has {len(tokens):,} tokens, and llama.cpp's protocol needs two windows of {context:,}. "
                "Use a longer --text or a shorter --context."
            )
        starts = range(0, len(tokens) - context + 1, context)
        chunks = [bos + tokens[start + len(bos) : start + context] for start in starts[:max_windows]]
        return Windows([torch.tensor(chunk) for chunk in chunks], context // 2, -16.0)

    tokens = _first_tokens(tokenizer, text.content, max_windows and max_windows * context, parse_special=True)
    step = context - len(bos)
    chunks = [bos + tokens[start : start + step] for start in range(0, len(tokens), step)[:max_windows]]
    if not chunks or len(chunks[0]) < 2:
        raise TextError(f"{text.name} is too short to score: it has {len(tokens)} tokens. Use a longer --text.")
    return Windows([torch.tensor(chunk) for chunk in chunks if len(chunk) > 1])


def _first_tokens(tokenizer: PreTrainedTokenizerBase, text: str, needed: int | None, parse_special: bool) -> list[int]:
    """Tokenize only a prefix if that yields `needed` tokens: tokenizing takes over 100 bytes per byte of text."""
    if needed and (length := 8 * (needed + _MARGIN)) < len(text):
        tokens = tokenize(tokenizer, text[:length], parse_special=parse_special)
        if len(tokens) > needed + _MARGIN:
            return tokens
    return tokenize(tokenizer, text, parse_special=parse_special)
