"""Cut a text into windows, and compute a model's per-token losses and its KL divergence from a baseline."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from quantkit.core.errors import TextError
from quantkit.executor.outcome import Progress
from quantkit.runner.memory import MemoryPlan
from quantkit.runner.model import Runner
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


class Scores(NamedTuple):
    """One value for each scored token. The last three fields are None without a baseline."""

    loss: Tensor
    baseline_loss: Tensor | None = None
    kl: Tensor | None = None
    same_top: Tensor | None = None


def score(
    subjects: Sequence[Runner],
    baseline: Runner | None,
    windows: Windows,
    plan: MemoryPlan,
    progress: Progress | None = None,
) -> list[Scores]:
    """Score each subject. The baseline runs once for all of them. Logits are computed in slices."""
    runners = [*subjects, *filter(None, [baseline])]
    batches = windows.batches(plan.batch_windows)
    layers = [layer for runner in runners for layer in runner.layers]
    total, calls, results = len(layers) * len(batches), count(1), []

    def report_call(*_: Any) -> None:
        if progress:  # counted in layer calls, which advance evenly whether or not the weights are streamed
            progress(min(next(calls), total), total)

    with ExitStack() as hooks:
        for layer in layers if progress else ():
            hooks.enter_context(layer.register_forward_hook(report_call))
        for start in range(0, len(batches), plan.pass_batches):
            results += _score_pass(subjects, baseline, batches[start : start + plan.pass_batches], windows, plan)
    return [Scores(*fields) for fields in torch.cat(results, dim=2).double()]


def _score_pass(
    subjects: Sequence[Runner], baseline: Runner | None, batches: list[Tensor], windows: Windows, plan: MemoryPlan
) -> list[Tensor]:
    runners = [*subjects, *filter(None, [baseline])]
    states = [runner.hidden_states(batches, plan.streamed) for runner in runners]
    results = []
    for batch, *hidden in zip(batches, *states, strict=True):
        targets = batch[:, windows.first_scored + 1 :].flatten().to(runners[0].store.device)
        rows = [each[:, windows.first_scored : -1].flatten(0, 1) for each in hidden]
        slices = zip(*(each.split(plan.slice_tokens) for each in (targets, *rows)), strict=True)
        result = torch.cat([_score_slice(subjects, baseline, windows.kl_floor, *each) for each in slices], dim=2).cpu()
        losses = list(zip(subjects, result[:, 0], strict=True))
        for runner, loss in [(baseline, result[0, 1]), *losses] if baseline else losses:  # a broken baseline first
            if not (finite := loss.isfinite().view(len(batch), -1).all(1)).all():
                raise runner.non_finite_error(batch[~finite][0])
        results.append(result)
    return results


def _score_slice(
    subjects: Sequence[Runner], baseline: Runner | None, kl_floor: float | None, targets: Tensor, *hidden: Tensor
) -> Tensor:
    """Return the fields of `Scores` for one slice of tokens: [subjects, fields, tokens]."""

    def predict(runner: Runner, rows: Tensor) -> tuple[Tensor, Tensor]:
        log_p = runner.logits(rows).log_softmax(-1)
        return log_p, -log_p.gather(1, targets[:, None])[:, 0]

    if not baseline:
        return torch.stack([predict(*each)[1][None] for each in zip(subjects, hidden, strict=True)])
    expected, baseline_loss = predict(baseline, hidden[-1])
    # Even without a floor, skip tokens that the baseline gives no probability, where 0 × ∞ would be NaN.
    top, is_negligible, probabilities = expected.argmax(-1), expected <= (kl_floor or -1e4), expected.exp()

    def compare(log_p: Tensor, loss: Tensor) -> Tensor:
        same_top = log_p.argmax(-1) == top
        ratio = torch.sub(expected, log_p, out=log_p).masked_fill_(is_negligible, 0.0)
        return torch.stack([loss, baseline_loss, ratio.mul_(probabilities).sum(-1), same_top.float()])

    return torch.stack([compare(*predict(*each)) for each in zip(subjects, hidden[:-1], strict=True)])
