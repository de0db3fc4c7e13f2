"""Leave out tensors that no loader uses. Each is listed in `Checkpoint.dropped`."""

from dataclasses import replace

from quantkit.architectures.embeddings import has_lm_class
from quantkit.architectures.reference import compare_with_transformers
from quantkit.architectures.side_files import has_own_code
from quantkit.commands.checks.scales import check_static_scales, read_floats
from quantkit.core.checkpoint import Checkpoint, Omission
from quantkit.core.dtypes import FLOATS
from quantkit.encodings.dense import VALUES, is_dense
from quantkit.io import remote

_TRL_VALUE_HEAD = ("v_head.summary",)
_VALUE_HEADS = (*_TRL_VALUE_HEAD, "v_head", "value_head")


def drop_value_head(checkpoint: Checkpoint) -> Checkpoint:
    """Drop the value head that TRL adds for PPO. Generation never uses it, and vLLM stops at it."""
    # In a reward model, the value head is the output. Such a model names a class of its own, or brings its own code.
    config = checkpoint.config
    if (config.get("architectures") and not has_lm_class(config)) or "value_head_prefix" in config:
        return checkpoint
    heads = _TRL_VALUE_HEAD if has_own_code(checkpoint) else _VALUE_HEADS
    names = (name for name in checkpoint.weights if name.rpartition(".")[0] in heads)
    return _without(checkpoint, [Omission(name, "a value head from training") for name in names])


def drop_unusable_kv_scales(checkpoint: Checkpoint) -> Checkpoint:
    """Drop all the KV-cache scales if any is not a positive, finite float. Engines then use their default scale."""
    if not any(check_static_scales(checkpoint.kv_scales)):
        return checkpoint
    dropped = [Omission(name, "not all the KV-cache scales are usable") for name in checkpoint.kv_scales]
    return replace(checkpoint, kv_scales={}, dropped=[*checkpoint.dropped, *dropped])


def drop_zero_biases(checkpoint: Checkpoint) -> Checkpoint:
    """Drop the all-zero biases that AutoGPTQ adds to quantized layers which have no bias in the model class."""
    weights = checkpoint.weights
    candidates = {
        name: bias.parts[VALUES]
        for name, bias in weights.items()
        if name.endswith(".bias")
        and (owner := weights.get(f"{name.removesuffix('.bias')}.weight"))
        and owner.encoding.quantized
        and is_dense(bias)
        and bias.encoding.value_dtype in FLOATS
    }
    found = compare_with_transformers(checkpoint) if candidates else None
    candidates = {name: candidates[name] for name in (found.unexpected if found else ()) if name in candidates}
    remote.prefetch_ranges((each.path, each.offset, each.nbytes) for each in candidates.values())
    zeros = {name: bias for name, bias in candidates.items() if not any(part.any() for part in read_floats(bias))}
    reason = "a bias of zeros, which this model's layer does not have"
    return _without(checkpoint, [Omission(name, reason) for name in zeros])


def _without(checkpoint: Checkpoint, dropped: list[Omission]) -> Checkpoint:
    names = {each.name for each in dropped}
    kept = {name: weight for name, weight in checkpoint.weights.items() if name not in names}
    return replace(checkpoint, weights=kept, dropped=[*checkpoint.dropped, *dropped])
