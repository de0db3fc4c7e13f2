"""The rule that a conversion must quantize most of the model, unless the user asks for less."""

from collections import Counter
from collections.abc import Collection

from quantkit.core.checkpoint import Weight
from quantkit.core.errors import CheckpointError, Finding
from quantkit.core.losses import MOSTLY_UNQUANTIZED, accept_losses
from quantkit.formats.hf.selection import Selection


def covers_most(selection: Selection) -> bool:
    return bool(selection.quantized) and _share_left(selection) <= 0.5


def check_coverage(selection: Selection, allow: Collection[str]) -> list[str]:
    """Refuse to leave over half of the linear layers' weights unquantized. If that is allowed, return a warning."""
    if covers_most(selection):
        return []
    left = [(each, reason) for each in selection.others if (reason := selection.unasked.get(each.module))]
    if not selection.quantized:
        raise CheckpointError(_nothing_to_quantize(selection, left))
    share = _share_left(selection)
    message = f"{share:.0%} of the weights in linear layers and experts would stay unquantized: {_causes(left)}."
    return accept_losses([Finding(MOSTLY_UNQUANTIZED, left[0][0].module, message, _remedy(selection, left))], allow)


def _share_left(selection: Selection) -> float:
    left = sum(each.parameters for each in selection.others if each.module in selection.unasked)
    return left / selection.quantizable_parameters


def _nothing_to_quantize(selection: Selection, left: list[tuple[Weight, str]]) -> str:
    if left:
        return f"Nothing would be quantized: {_causes(left)}. {_remedy(selection, left)}"
    if selection.quantizable_parameters:
        return "Nothing would be quantized: --skip leaves out every layer that this conversion takes. Skip less."
    return "Nothing would be quantized: the source holds no linear layers. Is it a language model?"


def _by_size(left: list[tuple[Weight, str]]) -> list[str]:
    sizes: Counter[str] = Counter()
    for weight, reason in left:
        sizes[reason] += weight.parameters
    return [reason for reason, _ in sizes.most_common(3)]


def _causes(left: list[tuple[Weight, str]]) -> str:
    modules = {cause: [each.module for each, reason in left if reason == cause] for cause in _by_size(left)}
    return "; ".join(f"{cause} ({len(names):,}, such as {names[0]})" for cause, names in modules.items())


def _remedy(selection: Selection, left: list[tuple[Weight, str]]) -> str:
    return selection.remedies.get(_by_size(left)[0], "Try another block size or format: ct-fp8 takes the most shapes.")
