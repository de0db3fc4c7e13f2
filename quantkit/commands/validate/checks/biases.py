"""Biases of zeros that a quantizer gave to layers which have none, as AutoGPTQ does to every one."""

from quantkit.architectures import shapes
from quantkit.architectures.config import language_settings
from quantkit.architectures.layer_parts import may_have_bias
from quantkit.architectures.roles import tower_of
from quantkit.commands.validate.checks.scales import read_floats
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.dtypes import FLOATS
from quantkit.encodings.dense import VALUES, is_plain
from quantkit.io import remote


def unused_zero_biases(checkpoint: Checkpoint) -> list[str]:
    settings, weights = language_settings(checkpoint.config), checkpoint.weights
    suspects = {
        name: bias.parts[VALUES]
        for name, bias in weights.items()
        if name.endswith(".bias")
        and (owner := weights.get(f"{name.removesuffix('.bias')}.weight"))
        and owner.encoding.quantized
        and is_plain(bias)
        and bias.encoding.value_dtype in FLOATS
        and not (tower_of(name) or may_have_bias(settings, owner.module))
    }
    if not suspects or not shapes.is_known(checkpoint.config, weights):
        return []
    remote.fetch_ahead((each.path, each.offset, each.nbytes) for each in suspects.values())
    return [name for name, stored in suspects.items() if not any(piece.any() for piece in read_floats(stored))]
