"""Step 3, measure: load the importance matrix and the calibration text, and choose the default smoothing factors.

Only `--calibrate`, `--check` and a format that smooths by default load the model here. Otherwise this step imports
neither torch nor transformers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from quantkit.calibration.smoothing_text import built_in_corpus
from quantkit.commands.convert.args import ConvertArgs
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.core.layout import Layout
from quantkit.core.stored_tensor import StoredTensor
from quantkit.formats.gguf.imatrix import read_imatrix
from quantkit.runner.text import has_tokenizer

if TYPE_CHECKING:
    from quantkit.calibration.sampling import Sample
    from quantkit.calibration.smoothing_pass import Smoothed


class Measurements(NamedTuple):
    importance: dict[str, StoredTensor]
    """The importance matrix of `--imatrix`: the summed squared inputs of each GGUF tensor."""
    sample: Sample | None = None
    """The token windows of `--calibrate`, which the execute step passes through the model. None in a dry run."""
    smoothed: Smoothed | None = None
    """The factors of a format that smooths by default, which the executor applies. None in a dry run."""


def measure(args: ConvertArgs, checkpoint: Checkpoint, try_plan: Callable[[Measurements], Layout]) -> Measurements:
    """`try_plan` is called before the model is loaded, so that a refused format or destination costs no waiting."""
    early = Measurements(read_imatrix(args.request.imatrix) if args.request.imatrix else {})
    strength = args.format.default_smoothing(checkpoint, args.request)
    if not (args.check or strength or (args.corpus and not args.dry_run)):
        return early
    layout = try_plan(early)
    if strength and not has_tokenizer(checkpoint):
        raise _unsmoothable(
            args, CheckpointError("The source has no tokenizer, such as tokenizer.json, in its folder.")
        )
    if args.check:
        _require_scorable(checkpoint, args.check)
    if args.dry_run:
        return early
    if args.corpus:
        from quantkit.calibration.sampling import sample_for

        return early._replace(sample=sample_for(checkpoint, args.corpus))
    return early._replace(smoothed=_smooth(args, checkpoint, layout, strength)) if strength else early


def _smooth(args: ConvertArgs, checkpoint: Checkpoint, layout: Layout, strength: float) -> Smoothed:
    from quantkit.calibration.smoothing_pass import measure_smoothing

    device = "auto" if args.ray and args.devices[0] != "cpu" else args.devices[0]  # Ray's driver may have no GPU
    try:
        smoothed = measure_smoothing(
            checkpoint, layout.transfers, built_in_corpus(), strength, device, args.budget_bytes
        )
    except CheckpointError as error:
        if type(error) is not CheckpointError:  # a file that cannot be read stops any conversion
            raise
        raise _unsmoothable(args, error) from None
    if not smoothed.report.smoothed:
        cause = "No layer has a norm or a projection that can take over the outliers of a quantized module's inputs."
        raise _unsmoothable(args, CheckpointError(cause))
    return smoothed


def _unsmoothable(args: ConvertArgs, error: CheckpointError) -> CheckpointError:
    return CheckpointError(
        f"{args.to} runs the model to smooth its activations, and this one cannot be smoothed. "
        f"{str(error).rstrip('.')}. Use --to int8:w8a16, which quantizes only the weights, or --calibrate none, which "
        "leaves the activations unsmoothed and ruins some models.",
        error.findings,
    )


def _require_scorable(checkpoint: Checkpoint, check: PerplexityArgs) -> None:
    """Build the model and tokenize the text, so that a `--check` that cannot run fails before the conversion."""
    from quantkit.commands.perplexity.evaluate import check_scorable

    try:
        check_scorable(("the source", checkpoint), check)
    except CheckpointError as error:
        cause = str(error).replace("--weights-only", "`quantkit perplexity --weights-only` afterwards")
        raise CheckpointError(f"This model converts without --check, but cannot be checked: {cause}") from None
