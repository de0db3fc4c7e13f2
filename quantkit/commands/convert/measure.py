"""Step 3, measure: load the importance matrix and the calibration text, before any output is laid out.

Only `--calibrate` and `--check` load the model here. Without them, this step imports neither torch nor transformers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from quantkit.commands.convert.args import ConvertArgs
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.core.stored_tensor import StoredTensor
from quantkit.formats.gguf.imatrix import read_imatrix

if TYPE_CHECKING:
    from quantkit.calibration.sampling import Sample


class Measurements(NamedTuple):
    importance: dict[str, StoredTensor]
    """The importance matrix of `--imatrix`: the summed squared inputs of each GGUF tensor."""
    sample: Sample | None
    """The token windows of `--calibrate`, which the execute step passes through the model. None in a dry run."""


def measure(args: ConvertArgs, checkpoint: Checkpoint, try_plan: Callable[[Measurements], object]) -> Measurements:
    """`try_plan` is called before the model is loaded, so that a refused format or destination costs no waiting."""
    importance = read_imatrix(args.request.imatrix) if args.request.imatrix else {}
    if args.check or (args.corpus and not args.dry_run):
        try_plan(Measurements(importance, None))
    if args.check:
        _require_scorable(checkpoint, args.check)
    if not args.corpus or args.dry_run:
        return Measurements(importance, None)
    from quantkit.calibration.sampling import sample_for

    return Measurements(importance, sample_for(checkpoint, args.corpus))


def _require_scorable(checkpoint: Checkpoint, check: PerplexityArgs) -> None:
    """Build the model and tokenize the text, so that a `--check` that cannot run fails before the conversion."""
    from quantkit.commands.perplexity.evaluate import check_scorable

    try:
        check_scorable(("the source", checkpoint), check)
    except CheckpointError as error:
        cause = str(error).replace("--weights-only", "`quantkit perplexity --weights-only` afterwards")
        raise CheckpointError(f"This model converts without --check, but cannot be checked: {cause}") from None
