"""Step 3, measure: sample the calibration text, and measure the costs for `--size` and the default smoothing factors.

Only `--calibrate`, `--size`, `--check` and a format that smooths by default load the model here. Otherwise this step
imports neither torch nor transformers.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, compress
from typing import TYPE_CHECKING

from quantkit.calibration.corpus import Corpus
from quantkit.calibration.smoothing_text import built_in_corpus
from quantkit.commands.convert.args import ConvertArgs
from quantkit.commands.convert.plan import Measurements, Plan
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.core.layout import Layout
from quantkit.core.units import Costs
from quantkit.executor.outcome import Progress
from quantkit.runner.text import has_tokenizer

if TYPE_CHECKING:
    from quantkit.calibration.sampling import Sample
    from quantkit.calibration.smoothing_pass import Smoothed


def measure(trials: Sequence[Plan], progress: Progress | None) -> list[Measurements]:
    """Measure the model once for all the outputs. The destinations come first, so a refusal costs no waiting."""
    args, checkpoint = trials[0].args, trials[0].checkpoint
    strengths = [
        each.layout.is_quantized * each.args.format.default_smoothing(checkpoint, each.args.request) for each in trials
    ]
    if args.check or any(strengths) or (args.corpus and not args.dry_run):
        for trial in trials:
            trial.check_destination()
    for trial in compress(trials, strengths) if not has_tokenizer(checkpoint) else ():
        cause = "The source has no tokenizer, such as tokenizer.json, in its folder."
        raise _unsmoothable(trial.args, CheckpointError(cause))
    if args.check:
        _require_scorable(checkpoint, args.check)
    if args.dry_run:
        return [each.measurements for each in trials]
    if args.corpus:
        sample = _sample(checkpoint, args.corpus, args.calibrates_for)
        costs = _measure_costs(trials, sample, progress)
        return [
            each.measurements._replace(
                sample=sample, costs=costs.get(each.args.to, ()), sink_mlps=_sink_mlps(each, sample)
            )
            for each in trials
        ]
    return [
        each.measurements._replace(smoothed=_smooth(each.args, checkpoint, each.layout, strength) if strength else None)
        for each, strength in zip(trials, strengths, strict=True)
    ]


def _sample(checkpoint: Checkpoint, corpus: Corpus, calibrates_for: str | None) -> Sample:
    from quantkit.calibration.sampling import sample_for

    try:
        return sample_for(checkpoint, corpus)
    except CheckpointError as error:
        if not calibrates_for or type(error) is not CheckpointError:
            raise
        raise CheckpointError(
            f"{calibrates_for} needs calibration, which runs the model. {str(error).rstrip('.')}. Without it, give an "
            "importance matrix from llama-imatrix with --imatrix.",
            error.findings,
        ) from None


def _measure_costs(trials: Sequence[Plan], sample: Sample, progress: Progress | None) -> dict[str, list[Costs | None]]:
    """Return the costs of each format's units, in one pass. A format has the same units at every size."""
    if not (units := {each.args.to: each.units for each in trials if each.args.target.size and each.units}):
        return {}
    from quantkit.calibration.sensitivity import measure_costs

    device = trials[0].args.devices[0]
    costs = iter(measure_costs(trials[0].checkpoint, [*chain(*units.values())], sample.windows, device, progress))
    return {to: [next(costs) for _ in each] for to, each in units.items()}


def _sink_mlps(trial: Plan, sample: Sample) -> set[str]:
    from quantkit.calibration.massive_activations import find_sink_mlps

    return find_sink_mlps(trial.checkpoint, sample.windows, trial.args.devices[0]) if trial.spares_sink_mlps else set()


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
