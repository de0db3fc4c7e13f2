"""Per-token losses of a model, and its distance from a baseline. Logits exist only a slice at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit.executor.outcome import Progress
from quantkit.runner.memory import MemoryPlan
from quantkit.runner.model import Runner
from quantkit.runner.windows import Windows


class Scores(NamedTuple):
    """One value for each scored token. The last three are there only with a baseline."""

    loss: Tensor
    baseline_loss: Tensor | None = None
    kl: Tensor | None = None
    same_top: Tensor | None = None


def score(runners: Sequence[Runner], windows: Windows, plan: MemoryPlan, progress: Progress | None = None) -> Scores:
    """Score the first runner, against the second if there is one."""
    batches = windows.batches(plan.batch_windows)
    results = []
    with _reporting(runners, batches, progress):
        for start in range(0, len(batches), plan.pass_batches):
            results += _score_pass(runners, batches[start : start + plan.pass_batches], windows, plan)
    return Scores(*torch.cat(results, dim=1).double())


def _score_pass(runners: Sequence[Runner], batches: list[Tensor], windows: Windows, plan: MemoryPlan) -> list[Tensor]:
    states = [runner.hidden_states(batches, plan.streamed) for runner in runners]
    results = []
    for batch, *hidden in zip(batches, *states, strict=True):
        targets = batch[:, windows.first_scored + 1 :].flatten().to(runners[0].store.device)
        rows = [each[:, windows.first_scored : -1].flatten(0, 1) for each in hidden]
        slices = zip(*(each.split(plan.slice_tokens) for each in (targets, *rows)), strict=True)
        result = torch.cat([_score_slice(runners, windows.kl_floor, *each) for each in slices], dim=1).cpu()
        for index in reversed(range(len(runners))):  # a broken baseline says nothing about the other
            sound = result[index].isfinite().view(len(batch), -1).all(1)
            if not sound.all():
                raise runners[index].non_finite(batch[~sound][0])
        results.append(result)
    return results


def _score_slice(runners: Sequence[Runner], kl_floor: float | None, targets: Tensor, *hidden: Tensor) -> Tensor:
    """The fields of `Scores` as rows."""
    log_p = [runner.logits(rows).log_softmax(-1) for runner, rows in zip(runners, hidden, strict=True)]
    losses = [-each.gather(1, targets[:, None])[:, 0] for each in log_p]
    if len(runners) == 1:
        return losses[0][None]
    ours, theirs = log_p
    same_top = ours.argmax(-1) == theirs.argmax(-1)
    # Without a floor, this still leaves out tokens that the baseline rules out, where 0 × ∞ would be NaN.
    ratio = torch.sub(theirs, ours, out=ours).masked_fill_(theirs <= (kl_floor or -1e4), 0.0)
    return torch.stack([*losses, ratio.mul_(theirs.exp_()).sum(-1), same_top.float()])


@contextmanager
def _reporting(runners: Sequence[Runner], batches: list[Tensor], progress: Progress | None) -> Iterator[None]:
    """Count each layer's work on each batch, which is even in either order."""
    layers = [layer for runner in runners for layer in runner.layers]
    total, done = len(layers) * len(batches), 0

    def count(*_: Any) -> None:
        nonlocal done
        done += 1
        if progress:
            progress(min(done, total), total)

    with ExitStack() as hooks:
        for layer in layers if progress else ():
            hooks.enter_context(layer.register_forward_hook(count))
        yield
