"""Sample windows of tokens from a calibration corpus, spread evenly over each of its datasets."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from quantkit.calibration.corpus import DEFAULT_CONTEXT, DEFAULT_WINDOWS, Corpus, Dataset
from quantkit.calibration.records import plain_text, template_arguments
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
    warnings = [warning for dataset in corpus.datasets for warning in dataset.warnings]
    chunks = [
        _chunks(each, tokenizer, context, context - len(bos), corpus.windows, warnings) for each in corpus.datasets
    ]
    longest = max((len(chunk) for each in chunks for chunk in each), default=0)
    available = [[bos + chunk for chunk in each if len(chunk) == longest] for each in chunks]
    shares = _equal_shares([len(each) for each in available], corpus.windows)
    windows = []
    for dataset, full, kept in zip(corpus.datasets, available, shares, strict=True):
        windows += [full[len(full) * (2 * index + 1) // (2 * kept)] for index in range(kept)]  # evenly spaced
        if not full:
            warnings.append(f"{dataset.name} was left out, since it does not fill one window.")
    if (count := sum(map(len, windows))) < MIN_TOKENS:
        raise TextError(
            f"The windows of {corpus.name} hold {count} tokens, and calibration needs {MIN_TOKENS} or more. "
            f"Use {'more text' if len(windows) < corpus.windows else 'more or longer windows'}."
        )
    ids = torch.tensor(windows)
    runner.check_tokens(ids)
    # A large vocabulary may cut the built-in sample into a few windows less than the default, which no user can change.
    is_default = all(each.built_in for each in corpus.datasets) and corpus.windows == DEFAULT_WINDOWS
    if len(ids) < corpus.windows and (corpus.context or not is_default):
        warnings.append(f"{corpus.name} fills only {len(ids)} of {corpus.windows} windows of {ids.shape[1]} tokens.")
    return Sample(corpus.name, ids, warnings)


def _equal_shares(sizes: list[int], total: int) -> list[int]:
    """Divide `total` as evenly as the `sizes` allow, so that a large dataset does not crowd out a small one."""
    turns = sorted((turn, index) for index, size in enumerate(sizes) for turn in range(min(size, total)))
    counts = Counter(index for _, index in turns[:total])
    return [counts[index] for index in range(len(sizes))]


def _chunks(
    dataset: Dataset, tokenizer: PreTrainedTokenizerBase, context: int, step: int, windows: int, warnings: list[str]
) -> list[list[int]]:
    """Cut a dataset into runs of up to `step` tokens: all of it if it is small, or else about `windows` runs."""
    span = context * _CHARACTERS_PER_TOKEN
    # Rendering and tokenizing are slow, so a large dataset is first thinned to about twice what may be used.
    surplus = sum(len(str(each)) for each in dataset.documents) // (2 * span * windows)
    stride = max(surplus, 1) if len(dataset.documents) > surplus * windows else 1
    text = _render(dataset._replace(documents=dataset.documents[::stride]), tokenizer, warnings)
    if len(text) > span * windows:
        starts = (len(text) * index // windows for index in range(windows))
        return [tokenize(tokenizer, text[start : start + span])[:step] for start in starts]
    tokens = tokenize(tokenizer, text)
    return [tokens[start : start + step] for start in range(0, len(tokens), step)]


def _render(dataset: Dataset, tokenizer: PreTrainedTokenizerBase, warnings: list[str]) -> str:
    """Join the documents. The built-in sample must suit any model, so it is plain text where a template refuses it."""
    name, texts, refusals = dataset.name, [], []
    for document in dataset.documents:
        if isinstance(document, str) or not tokenizer.chat_template:
            texts.append(plain_text(document))
            continue
        try:
            chat = template_arguments(document)
            template = _FIXED_DATE + tokenizer.get_chat_template(tools=chat["tools"])
            texts.append(str(tokenizer.apply_chat_template(**chat, chat_template=template, tokenize=False)))
        except Exception as error:  # a template can raise anything
            if dataset.built_in:
                texts.append(plain_text(document))
            else:
                refusals.append(f"{error!s:.120}")
    if refusals:
        refused = f"The chat template refuses {len(refusals):,} chats of {name}. The first error: {refusals[0]}."
        if not texts:
            raise TextError(f'{refused} Fix them, or give each record a "text".')
        warnings.append(f"{refused} They were left out.")
    if not (tokenizer.chat_template or dataset.built_in or all(isinstance(each, str) for each in dataset.documents)):
        warnings.append(f"The model has no chat template, so the chats of {name} were taken as plain text.")
    return "\n\n".join(texts)
