"""Faults that show only once a conversion is planned or run. Each is refused unless `--allow` names its code."""

from collections.abc import Collection, Sequence

from quantkit.core.errors import CheckpointError, Finding

HEAD_LOST = "head-lost"
MODULE_LOST = "module-lost"
MODEL_DIFFERS = "model-differs"
TOKENIZER_DIFFERS = "tokenizer-differs"
LONG_CONTEXT = "long-context-differs"
ZERO_SCALE = "zero-scale"
MOSTLY_UNQUANTIZED = "mostly-unquantized"
LOSS_CODES = (MOSTLY_UNQUANTIZED, HEAD_LOST, MODULE_LOST, MODEL_DIFFERS, TOKENIZER_DIFFERS, LONG_CONTEXT, ZERO_SCALE)


def accept_losses(losses: Sequence[Finding], allow: Collection[str]) -> list[str]:
    """Return a warning for each loss. Refuse the conversion unless `allow` has all their codes."""
    if refused := [each for each in losses if each.code not in allow]:
        raise loss_error(*refused)
    return [each.message for each in losses]


def loss_error(*losses: Finding) -> CheckpointError:
    sentences = [*(each.message for each in losses), *dict.fromkeys(each.remedy for each in losses)]
    flags = dict.fromkeys(f"--allow {each.code}" for each in losses)
    return CheckpointError(f"{' '.join(sentences)} To convert it all the same, pass {' '.join(flags)}.", losses)
