"""Score checkpoints and their baseline on the same token windows, and build the reports."""

import time
from collections.abc import Iterator, Sequence
from math import exp, log, sqrt
from sys import float_info

import numpy as np
import torch
from torch import Tensor

from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.commands.perplexity.report import PerplexityReport, with_gates
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.executor.devices import Device
from quantkit.executor.outcome import Progress
from quantkit.runner.memory import plan_memory
from quantkit.runner.model import Runner
from quantkit.runner.scoring import Scores, Windows, cut_windows, score
from quantkit.runner.store import opened_store
from quantkit.runner.text import DEFAULT_CONTEXT, LLAMA_CPP, choose_context, has_tokenizer
from quantkit.runner.tokenizer import load_tokenizer

_MIN_GATE_TOKENS = 200
NamedCheckpoint = tuple[str, Checkpoint]
"""A checkpoint, preceded by the name that messages use for it."""


def check_scorable(checkpoint: NamedCheckpoint, args: PerplexityArgs) -> None:
    """Build the model and tokenize the text without scoring, to raise early if the checkpoint cannot be scored."""
    with opened_store("cpu") as (_, store):
        _tokenize([Runner(*checkpoint, store, args.weights_only)], args)


def evaluate(
    subjects: Sequence[NamedCheckpoint],
    baseline: NamedCheckpoint | None,
    args: PerplexityArgs,
    progress: Progress | None,
) -> list[PerplexityReport]:
    with opened_store(args.device) as (device, store):
        runners = [Runner(*each, store, args.weights_only) for each in subjects]
        return evaluate_runners(
            runners, baseline and Runner(*baseline, store, args.weights_only), device, args, progress
        )


def evaluate_runners(
    subjects: Sequence[Runner],
    baseline: Runner | None,
    device: Device,
    args: PerplexityArgs,
    progress: Progress | None = None,
) -> list[PerplexityReport]:
    """Like `evaluate`, for runners that are already built and share a weight store."""
    runners = [*subjects, *filter(None, [baseline])]
    windows, warnings = _tokenize(runners, args)
    plan = plan_memory(runners, len(windows.ids[0]), args.max_memory)
    started = time.perf_counter()
    all_scores = score(subjects, baseline, windows, plan, progress)
    seconds = time.perf_counter() - started
    warnings += [warning for warning in (device.warning, plan.warning) if warning]

    def describe(subject: Runner, scores: Scores) -> PerplexityReport:
        pair = [subject, *runners[len(subjects) :]]
        own = [warning for runner in pair for warning in (*runner.checkpoint.warnings, *runner.warnings)]
        perplexity = _perplexity_of(scores.loss, subject.name)
        report = PerplexityReport(
            name=subject.name,
            bytes=_weight_bytes(subject),
            perplexity=perplexity,
            stderr=perplexity * _standard_error(scores.loss),
            tokens=len(scores.loss),
            format=subject.checkpoint.format,
            text=args.text.name,
            smoke_check=args.text.bundled,
            protocol=args.protocol,
            context=len(windows.ids[0]),
            windows=len(windows.ids),
            weights_only=args.weights_only,
            activations=subject.ops.describe_activations(),
            device=device.name,
            device_name=device.description,
            dtype=str(subject.dtype).removeprefix("torch."),
            products=subject.ops.count_matmul_kernels(),
            streamed=plan.streamed,
            seconds=seconds,
            warnings=list(dict.fromkeys([*warnings, *own, *_score_warnings(pair, scores, args)])),
        )
        return with_gates(_with_baseline(report, scores, baseline), args) if baseline else report

    return list(map(describe, subjects, all_scores))


def _weight_bytes(runner: Runner) -> int:
    return sum(weight.nbytes for weight in runner.checkpoint.weights.values())


def _with_baseline(report: PerplexityReport, scores: Scores, baseline: Runner) -> PerplexityReport:
    assert scores.baseline_loss is not None and scores.kl is not None and scores.same_top is not None
    baseline_perplexity = _perplexity_of(scores.baseline_loss, baseline.name)
    ratio = report.perplexity / baseline_perplexity
    update = {
        "baseline_format": baseline.checkpoint.format,
        "baseline_perplexity": baseline_perplexity,
        "increase_percent": 100 * (ratio - 1),
        # A paired estimate: on the same tokens, the differences vary far less than either model's losses.
        "increase_stderr_percent": 100 * ratio * _standard_error(scores.loss - scores.baseline_loss),
        "kl": max(float(scores.kl.mean()), 0.0),
        "kl_stderr": _standard_error(scores.kl),
        "kl_p99": max(float(np.quantile(scores.kl.numpy(), 0.99)), 0.0),
        "top1_agreement": float(scores.same_top.mean()),
    }
    return report.model_copy(update=update)


def _score_warnings(runners: Sequence[Runner], scores: Scores, args: PerplexityArgs) -> Iterator[str]:
    for runner, loss in zip(runners, scores, strict=False):
        if loss is not None and loss.mean() > log(runner.vocabulary_size):
            yield f"The perplexity of {runner.name} is worse than a uniform guess's: it is broken or untrained."
    if args.has_gate and len(scores.loss) < _MIN_GATE_TOKENS:
        yield f"A gate on {len(scores.loss)} tokens proves little. Score more text."


def _perplexity_of(loss: Tensor, name: str) -> float:
    if (mean := float(loss.mean())) > log(float_info.max) / 2:
        raise CheckpointError(
            f"The perplexity of {name} overflows: its loss is {mean:.4g} per token. The head or the final norm is "
            "far too large; `quantkit diff` against a good copy shows which."
        )
    return exp(mean)


def _standard_error(values: Tensor) -> float:
    return float(values.std()) / sqrt(len(values)) if len(values) > 1 else 0.0


def _incomparable(first: Runner, second: Runner, how: str) -> CheckpointError:
    return CheckpointError(f"{first.name} and {second.name} {how}, so they cannot be compared. Score each alone.")


def _tokenize(runners: Sequence[Runner], args: PerplexityArgs) -> tuple[Windows, list[str]]:
    """Return the token windows, and warnings. Refuse checkpoints whose tokens or vocabulary sizes differ."""
    positions = min((runner.max_positions for runner in runners if runner.max_positions), default=None)
    context = choose_context(args.context, DEFAULT_CONTEXT[args.protocol], positions, "--context")
    with_tokenizer = [runner for runner in runners if has_tokenizer(runner.checkpoint)] or runners[:1]
    tokenizers = (load_tokenizer(each.checkpoint, each.name, args.protocol == LLAMA_CPP) for each in with_tokenizer)
    windows, *others = (cut_windows(args.text, each, args.protocol, context, args.windows) for each in tokenizers)
    ids = torch.cat(windows.ids)
    for other in (each for each in runners if each.vocabulary_size != runners[0].vocabulary_size):
        how = f"have vocabularies of {runners[0].vocabulary_size:,} and {other.vocabulary_size:,}"
        raise _incomparable(runners[0], other, how)
    for other, cut in zip(with_tokenizer[1:], others, strict=True):
        if not ids.equal(torch.cat(cut.ids)):
            raise _incomparable(with_tokenizer[0], other, "tokenize differently")
    runners[0].check_tokens(ids)
    warnings = [
        f"{each.name} has no tokenizer, so that of {with_tokenizer[0].name} was used."
        for each in runners
        if each not in with_tokenizer
    ]
    if args.text.name.lower().endswith((".jsonl", ".ndjson", ".json")):
        warnings.append(f"{args.text.name} is scored as plain text, with its keys and quotes. Extract the prose first.")
    if args.windows and len(windows.ids) < args.windows:
        warnings.append(f"{args.text.name} fills only {len(windows.ids)} of the {args.windows} windows asked for.")
    return windows, warnings
