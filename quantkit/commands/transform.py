"""Step 2 of `convert`, transform: functions from a `Checkpoint` to a `Checkpoint`, applied in turn.

A transform is lazy: it edits names, configs and views, and leaves the weights on disk. It lists whatever it removes
in `Checkpoint.dropped`, so that the report shows it.
"""

from dataclasses import replace

from quantkit.architectures import shapes
from quantkit.architectures.config import language_settings
from quantkit.architectures.roles import tower_of
from quantkit.architectures.shapes import may_have_bias
from quantkit.commands.validate.checks.scales import check_static_scales, read_floats
from quantkit.core.checkpoint import Checkpoint, Omission
from quantkit.core.dtypes import FLOATS
from quantkit.encodings.dense import VALUES, is_dense
from quantkit.io import remote


def transform(checkpoint: Checkpoint) -> Checkpoint:
    for step in (drop_zero_biases, drop_unusable_kv_scales):
        checkpoint = step(checkpoint)
    return checkpoint


def drop_unusable_kv_scales(checkpoint: Checkpoint) -> Checkpoint:
    """Drop all the KV-cache scales if any is not a positive, finite float. Engines then use their default scale."""
    if not any(check_static_scales(checkpoint.kv_scales)):
        return checkpoint
    dropped = [Omission(name, "not all the KV-cache scales are usable") for name in checkpoint.kv_scales]
    return replace(checkpoint, kv_scales={}, dropped=[*checkpoint.dropped, *dropped])


def drop_zero_biases(checkpoint: Checkpoint) -> Checkpoint:
    """Drop the all-zero biases that AutoGPTQ adds to quantized layers which have no bias in the model class."""
    settings, weights = language_settings(checkpoint.config), checkpoint.weights
    candidates = {
        name: bias.parts[VALUES]
        for name, bias in weights.items()
        if name.endswith(".bias")
        and (owner := weights.get(f"{name.removesuffix('.bias')}.weight"))
        and owner.encoding.quantized
        and is_dense(bias)
        and bias.encoding.value_dtype in FLOATS
        and not (tower_of(name) or may_have_bias(settings, owner.module))
    }
    if not candidates or not shapes.has_shape_checks(checkpoint.config, weights):
        return checkpoint
    remote.prefetch_ranges((each.path, each.offset, each.nbytes) for each in candidates.values())
    zeros = {name: bias for name, bias in candidates.items() if not any(part.any() for part in read_floats(bias))}
    dropped = [Omission(name, "a bias of zeros, which this model's layer does not have") for name in zeros]
    kept = {name: weight for name, weight in weights.items() if name not in zeros}
    return replace(checkpoint, weights=kept, dropped=[*checkpoint.dropped, *dropped])
