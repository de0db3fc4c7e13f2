"""From a corpus to windows of tokens, spread evenly over all of it."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from quantkit.calibration.corpus import DEFAULT_CONTEXT, Corpus, Document
from quantkit.errors import TextError
from quantkit.runner.model import Runner
from quantkit.runner.tokenizer import encode, leading_bos, load_tokenizer

FEWEST_TOKENS = 128
"""A weight that has seen fewer is rounded plainly."""
_CHARACTERS_PER_TOKEN = 12  # more than any tokenizer averages

_Item = TypeVar("_Item")


def sample_windows(corpus: Corpus, runner: Runner) -> Tensor:
    """Token ids [windows, context]. Each window starts with the BOS that the tokenizer adds, if it adds one."""
    positions = runner.max_positions
    context = corpus.context or min(DEFAULT_CONTEXT, positions or DEFAULT_CONTEXT)
    if positions and context > positions:
        raise TextError(f"Windows of {context} tokens are beyond the model's {positions} positions. Use shorter ones.")
    tokenizer = load_tokenizer(runner.checkpoint, runner.name)
    first = [] if (bos := leading_bos(tokenizer)) is None else [bos]
    step, span = context - len(first), context * _CHARACTERS_PER_TOKEN

    # Rendering and tokenizing are slow, so of a large corpus only what may be used is touched.
    surplus = sum(len(str(each)) for each in corpus.documents) // (2 * span * corpus.windows)
    documents = (
        corpus.documents[:: max(surplus, 1)] if len(corpus.documents) > surplus * corpus.windows else corpus.documents
    )
    text = "\n\n".join(_render(each, tokenizer, corpus.name) for each in documents)
    if len(text) > span * corpus.windows:
        starts = (len(text) * index // corpus.windows for index in range(corpus.windows))
        chunks = [encode(tokenizer, text[start : start + span])[:step] for start in starts]
    else:
        tokens = encode(tokenizer, text)
        chunks = [tokens[start : start + step] for start in range(0, len(tokens), step)]
    longest = max(map(len, chunks), default=0)
    windows = _evenly([first + chunk for chunk in chunks if len(chunk) == longest], corpus.windows)
    if (count := sum(map(len, windows))) < FEWEST_TOKENS:
        raise TextError(f"{corpus.name} gives {count} tokens, and calibration needs {FEWEST_TOKENS} or more. Use more.")
    ids = torch.tensor(windows)
    runner.check_tokens(ids)
    return ids


def shortfall(corpus: Corpus, windows: Tensor) -> list[str]:
    count, context = windows.shape
    return [f"{corpus.name} fills only {count} of {corpus.windows} windows of {context} tokens."] * (
        count < corpus.windows
    )


def _evenly(items: Sequence[_Item], most: int) -> list[_Item]:
    count = min(most, len(items))
    return [items[len(items) * (2 * index + 1) // (2 * count)] for index in range(count)]


def _render(document: Document, tokenizer: PreTrainedTokenizerBase, name: str) -> str:
    if isinstance(document, str):
        return document
    if not tokenizer.chat_template:
        raise TextError(f'{name} holds chats, but the model has no chat template. Give each record a "text" instead.')
    try:
        return str(tokenizer.apply_chat_template(document, tokenize=False))
    except Exception as error:  # a template can raise anything
        raise TextError(f"The chat template refuses a chat of {name} ({error}): {document!r:.120}") from None
