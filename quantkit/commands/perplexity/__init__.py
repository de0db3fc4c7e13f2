"""`perplexity`: score a checkpoint on a text, and optionally compare it with a baseline."""

import os

from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.commands.perplexity.report import PerplexityReport, describe_failed_gate
from quantkit.commands.transform import open_repaired
from quantkit.core.errors import QualityError, UsageError
from quantkit.core.sizes import parse_optional_size
from quantkit.executor.devices import check_device_name
from quantkit.executor.outcome import Progress
from quantkit.io.source import resolve
from quantkit.runner.text import FULL, read_text


def perplexity(
    src: str | os.PathLike[str],
    *,
    text: str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    context: int | None = None,
    windows: int | None = None,
    protocol: str = FULL,
    weights_only: bool = False,
    max_increase: float | None = None,
    device: str = "auto",
    max_memory: int | str | None = None,
    revision: str | None = None,
    token: str | None = None,
    progress: Progress | None = None,
) -> PerplexityReport:
    """Score `src` on the file `text` as an engine would serve it, straight from its stored weights.

    Without `text`, runs a smoke check on a short bundled text. Raises `QualityError`, which holds the report, if
    the perplexity is more than `max_increase` percent above that of `baseline`.
    `revision` applies to `src` only. Put the baseline's revision in its id, as in "owner/model@v2".
    """
    if max_increase is not None and baseline is None:
        raise UsageError("--max-increase needs a --baseline to compare with.")
    budget_bytes = parse_optional_size(max_memory, "--max-memory")
    settings = protocol.strip().lower(), context, windows, weights_only, max_increase
    args = PerplexityArgs(read_text(text), check_device_name(device), budget_bytes, *settings).checked()
    checkpoints = [(str(src), open_repaired(resolve(src, revision, token)))]
    if baseline is not None:
        checkpoints.append((str(baseline), open_repaired(resolve(baseline, token=token))))

    from quantkit.commands.perplexity.evaluate import evaluate  # imports torch and transformers

    report = evaluate(checkpoints, args, progress)
    if report.passed is False:
        raise QualityError(f"{describe_failed_gate(report)}. `quantkit diff` shows which tensors differ most.", report)
    return report
