"""KV-cache scales: found under every spelling, and written as `….k_scale` and `….v_scale`."""

import re
from collections.abc import Collection
from math import prod

from quantkit.architectures.config import integer
from quantkit.architectures.roles import is_mtp_tensor, tower_of
from quantkit.core.checkpoint import Checkpoint, Omission
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import Finding, refusal
from quantkit.core.stored_tensor import StoredTensor

LEAVES = frozenset(
    {"output_scale", "prob_output_scale", "prob_scale", "kv_scale", "scale", "offset"}
    | {f"{which}_{what}" for which in "qkv" for what in ("scale", "zero_point")}
)
"""The last name component of everything below, as a quick first test."""

_SPELLINGS = [
    re.compile(rf"(?P<attention>.+)\.{spelling}")
    for spelling in (
        r"(?:k|v|qkv|qkqkv)_proj\.(?P<which>k|v)_scale",
        r"(?P<which>k|v|kv)_scale",
        r"(?P<which>k|v)_proj\.output_scale",
        r"(?P<which>k|v)_cache\.scale",
        r"fa_(?P<which>k|v)\.scale",
    )
]
_QUERY = re.compile(
    r".*(attn|attention|mixer)\.((q_proj\.)?q_scale|q_proj\.output_scale|prob_(output_)?scale|(fa_)?q\.scale)"
)
_ZERO_POINT = re.compile(r".+\.([qkv]_zero_point|fa_[qkv]\.offset)")


def take_kv_scales(
    tensors: dict[str, StoredTensor], names: list[str], fp8_cache: bool
) -> tuple[dict[str, StoredTensor], list[Omission]]:
    """Remove the attention scales among `names` from `tensors`. Returns those to carry, and the others."""
    scales: dict[str, StoredTensor] = {}
    dropped = []
    for name in names:
        if _QUERY.fullmatch(name):
            dropped.append(Omission(name, "a scale for FP8 attention, which only some engines load"))
        elif _ZERO_POINT.fullmatch(name):
            dropped.append(Omission(name, "an attention zero point, which engines do not use"))
        elif match := next(filter(None, (spelling.fullmatch(name) for spelling in _SPELLINGS)), None):
            if not fp8_cache or tensors[name].dtype not in FLOATS:
                dropped.append(Omission(name, "a scale for a KV cache that is not FP8"))
            else:
                for which in match["which"]:
                    _add(scales, f"{match['attention']}.{which}_scale", name, tensors[name])
        else:
            continue
        del tensors[name]
    return scales, dropped


def _add(scales: dict[str, StoredTensor], canonical: str, name: str, tensor: StoredTensor) -> None:
    if canonical in scales:
        raise refusal(
            Finding("stray-scale", name, f"{name} is a second value for {canonical}.", "Remove one of the two.")
        )
    count = prod(tensor.shape)
    scales[canonical] = tensor.reshaped((1,) if count == 1 else (count, 1, 1))


def per_head(scales: dict[str, StoredTensor]) -> bool:
    return any(scale.shape != (1,) for scale in scales.values())


def attention_modules(checkpoint: Checkpoint) -> list[str]:
    """Those of the language model, which have a KV cache."""
    names = [name.removesuffix(".o_proj.weight") for name in checkpoint.weights if name.endswith(".o_proj.weight")]
    layers = integer(checkpoint.config, "num_hidden_layers")
    return [name for name in names if not tower_of(name) and not is_mtp_tensor(name, layers)]


def has_own(checkpoint: Checkpoint, projection: str) -> bool:
    """Whether every attention module has this projection, alone or fused, and so takes it from no other."""
    leaves = projection, "qkv_proj"
    modules = attention_modules(checkpoint)
    return bool(modules) and all(any(f"{m}.{leaf}.weight" in checkpoint.weights for leaf in leaves) for m in modules)


def missing_scales(scales: Collection[str], checkpoint: Checkpoint) -> list[str]:
    """Where some attention layers have scales, those that the others lack."""
    expected = {f"{layer}.{which}_scale" for layer in attention_modules(checkpoint) for which in "kv"} if scales else ()
    return sorted(name for name in expected if name not in scales)
