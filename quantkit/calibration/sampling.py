"""Sample windows of tokens from a calibration corpus, spread evenly over all of it."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from quantkit.calibration.corpus import DEFAULT_CONTEXT, Corpus, Document
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import TextError
from quantkit.runner.model import Runner
from quantkit.runner.store import opened_store
from quantkit.runner.text import choose_context
from quantkit.runner.tokenizer import leading_bos, load_tokenizer, tokenize

MIN_TOKENS = 128
"""A weight that sees fewer tokens than this is rounded to nearest, without GPTQ or smoothing."""
_CHARACTERS_PER_TOKEN = 12  # more than any tokenizer averages
_FIXED_DATE = "{% macro strftime_now(format) %}2025-01-01{% endmacro %}"
"""Prepended to the chat template, since some templates print the date and the output must not depend on it."""


class Sample(NamedTuple):
    name: str
    windows: Tensor
    """Token ids [windows, context]."""
    warnings: list[str]


def sample_for(checkpoint: Checkpoint, corpus: Corpus) -> Sample:
    """Sample the corpus for a checkpoint. The model is built for its context length and vocabulary, but not run."""
    with opened_store("cpu") as (_, store):
        return sample_windows(corpus, Runner("the source", checkpoint, store, weights_only=True))


def sample_windows(corpus: Corpus, runner: Runner) -> Sample:
    """Cut the corpus into windows of tokens. Each window starts with the BOS that the tokenizer adds, if any."""
    context = choose_context(corpus.context, DEFAULT_CONTEXT, runner.max_positions, f"{corpus.flag}context")
    tokenizer = load_tokenizer(runner.checkpoint, runner.name)
    bos = leading_bos(tokenizer)
    step, span = context - len(bos), context * _CHARACTERS_PER_TOKEN

    # Rendering and tokenizing are slow, so a large corpus is first thinned to about twice what may be used.
    surplus = sum(len(str(each)) for each in corpus.documents) // (2 * span * corpus.windows)
    stride = max(surplus, 1) if len(corpus.documents) > surplus * corpus.windows else 1
    text, warnings = _render(corpus.documents[::stride], tokenizer, corpus.name)
    if len(text) > span * corpus.windows:
        starts = (len(text) * index // corpus.windows for index in range(corpus.windows))
        chunks = [tokenize(tokenizer, text[start : start + span])[:step] for start in starts]
    else:
        tokens = tokenize(tokenizer, text)
        chunks = [tokens[start : start + step] for start in range(0, len(tokens), step)]
    longest = max(map(len, chunks), default=0)
    full = [bos + chunk for chunk in chunks if len(chunk) == longest]
    kept = min(corpus.windows, len(full))
    windows = [full[len(full) * (2 * index + 1) // (2 * kept)] for index in range(kept)]  # evenly spaced
    if (count := sum(map(len, windows))) < MIN_TOKENS:
        raise TextError(
            f"The windows of {corpus.name} hold {count} tokens, and calibration needs {MIN_TOKENS} or more. "
            f"Use {'more text' if len(windows) < corpus.windows else 'more or longer windows'}."
        )
    ids = torch.tensor(windows)
    runner.check_tokens(ids)
    if len(ids) < corpus.windows:
        warnings.append(f"{corpus.name} fills only {len(ids)} of {corpus.windows} windows of {ids.shape[1]} tokens.")
    return Sample(corpus.name, ids, warnings)


def _render(documents: list[Document], tokenizer: PreTrainedTokenizerBase, name: str) -> tuple[str, list[str]]:
    texts, refusals = [], []
    for document in documents:
        if isinstance(document, str):
            texts.append(document)
            continue
        if not tokenizer.chat_template:
            raise TextError(f'{name} holds chats, but the model has no chat template. Give each record a "text".')
        try:
            template = _FIXED_DATE + tokenizer.get_chat_template(tools=document["tools"])
            texts.append(str(tokenizer.apply_chat_template(**document, chat_template=template, tokenize=False)))
        except Exception as error:  # a template can raise anything
            refusals.append(f"{error!s:.120}")
    refused = f"The chat template refuses {len(refusals):,} chats of {name}. The first error: {''.join(refusals[:1])}."
    if not texts:
        raise TextError(f'{refused} Fix them, or give each record a "text".')
    return "\n\n".join(texts), [f"{refused} They were left out."] * bool(refusals)
