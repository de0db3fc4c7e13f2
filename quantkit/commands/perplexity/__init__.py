"""`perplexity`: score checkpoints on a text, and optionally compare them with a baseline."""

import os
from collections.abc import Sequence
from typing import Any, overload

from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.commands.perplexity.report import ComparisonReport, PerplexityReport, describe_failed_gates
from quantkit.commands.transform import open_repaired
from quantkit.core.errors import QualityError, UsageError
from quantkit.core.sizes import parse_optional_size
from quantkit.executor.devices import check_device_name
from quantkit.executor.outcome import Progress
from quantkit.io.files import File
from quantkit.runner.text import FULL, read_text


@overload
def perplexity(src: File, **arguments: Any) -> PerplexityReport: ...
@overload
def perplexity(src: list[File] | list[str] | tuple[File, ...], **arguments: Any) -> ComparisonReport: ...
def perplexity(  # type: ignore[misc]
    src: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    text: str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    context: int | None = None,
    windows: int | None = None,
    protocol: str = FULL,
    weights_only: bool = False,
    max_increase: float | None = None,
    max_kl: float | None = None,
    device: str = "auto",
    max_memory: int | str | None = None,
    lora: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    token: str | None = None,
    progress: Progress | None = None,
) -> PerplexityReport | ComparisonReport:
    """Score `src` on the file `text` as an engine would serve it, straight from its stored weights.

    Without `text`, runs a smoke check on a short bundled text. Raises `QualityError`, which holds the report, if
    the perplexity is more than `max_increase` percent above that of `baseline`, or the KL divergence is above `max_kl`.
    For a list of models, the baseline runs once, and the result is a `ComparisonReport`.
    `lora` and `revision` apply to `src` only. Put the baseline's revision in its id, as in "owner/model@v2".
    """
    sources = [src] if isinstance(src, str | os.PathLike) else list(src)
    if not sources:
        raise UsageError("Name a model to score.")
    if revision and len(sources) > 1:
        raise UsageError("--revision is for one model. Put each revision in its id, as in owner/model@v2.")
    if baseline is None and (max_increase is not None or max_kl is not None):
        raise UsageError(f"{'--max-increase' if max_kl is None else '--max-kl'} needs a --baseline to compare with.")
    budget_bytes = parse_optional_size(max_memory, "--max-memory")
    settings = protocol.strip().lower(), context, windows, weights_only, max_increase, max_kl
    args = PerplexityArgs(read_text(text), check_device_name(device), budget_bytes, *settings).checked()
    subjects = [(str(each), open_repaired(each, revision, token, lora)) for each in sources]
    reference = None if baseline is None else (str(baseline), open_repaired(baseline, None, token))

    from quantkit.commands.perplexity.evaluate import evaluate  # imports torch and transformers

    reports = evaluate(subjects, reference, args, progress)
    warnings = list(dict.fromkeys(warning for each in reports for warning in each.warnings))
    failures = " ".join(filter(None, map(describe_failed_gates, reports)))
    is_one = isinstance(src, str | os.PathLike)
    report = reports[0] if is_one else ComparisonReport(ok=not failures, models=reports, warnings=warnings)
    if failures:
        raise QualityError(f"{failures} `quantkit diff` shows which tensors differ most.", report)
    return report
