"""KV-cache scales: read under any exporter's names, and written as `….k_scale` and `….v_scale`."""

import re
from collections.abc import Collection, Mapping
from math import prod

from quantkit.architectures.config import integer
from quantkit.architectures.roles import is_mtp_tensor, tower_of
from quantkit.core.checkpoint import Checkpoint, Omission, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import refuse
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.constant import full_like

_LEAVES = frozenset(
    {"output_scale", "prob_output_scale", "prob_scale", "kv_scale", "scale", "offset"}
    | {f"{which}_{what}" for which in "qkv" for what in ("scale", "zero_point")}
)
"""The last components of all the names that the patterns below match, as a quick filter."""

_KV_SCALES = [
    re.compile(rf"(?P<attention>.+)\.{pattern}")
    for pattern in (
        r"(?:k|v|qkv|qkqkv)_proj\.(?P<which>k|v)_scale",
        r"(?P<which>k|v|kv)_scale",
        r"(?P<which>k|v)_proj\.output_scale",
        r"(?P<which>k|v)_cache\.scale",
        r"fa_(?P<which>k|v)\.scale",
    )
]
_QUERY_SCALE = re.compile(
    r".*(attn|attention|mixer)\.((q_proj\.)?q_scale|q_proj\.output_scale|prob_(output_)?scale|(fa_)?q\.scale)"
)
_ZERO_POINT = re.compile(r".+\.([qkv]_zero_point|fa_[qkv]\.offset)")


def take_kv_scales(tensors: dict[str, StoredTensor], fp8_cache: bool) -> tuple[dict[str, StoredTensor], list[Omission]]:
    """Remove the attention scales from `tensors`. Return the KV-cache scales to keep, and the dropped tensors."""
    scales: dict[str, StoredTensor] = {}
    dropped = []
    for name in [name for name in tensors if name.rpartition(".")[2] in _LEAVES]:
        if _QUERY_SCALE.fullmatch(name):
            dropped.append(Omission(name, "a scale for FP8 attention, which only some engines load"))
        elif _ZERO_POINT.fullmatch(name):
            dropped.append(Omission(name, "an attention zero point, which engines do not use"))
        elif match := next(filter(None, (pattern.fullmatch(name) for pattern in _KV_SCALES)), None):
            if not fp8_cache or tensors[name].dtype not in FLOATS:
                dropped.append(Omission(name, "a scale for a KV cache that is not FP8"))
            else:
                for which in match["which"]:
                    _add_scale(scales, f"{match['attention']}.{which}_scale", name, tensors[name])
        else:
            continue
        del tensors[name]
    return scales, dropped


def _add_scale(scales: dict[str, StoredTensor], canonical: str, name: str, tensor: StoredTensor) -> None:
    if canonical in scales:
        raise refuse("stray-scale", name, f"is a second value for {canonical}", "Remove one of the two.")
    count = prod(tensor.shape)
    scales[canonical] = tensor.reshaped((1,) if count == 1 else (count, 1, 1))


def is_per_head(scales: dict[str, StoredTensor]) -> bool:
    return any(scale.shape != (1,) for scale in scales.values())


def attention_modules(checkpoint: Checkpoint) -> list[str]:
    """Return the language model's attention modules, which are the ones with a KV cache."""
    names = [name.removesuffix(".o_proj.weight") for name in checkpoint.weights if name.endswith(".o_proj.weight")]
    layers = integer(checkpoint.config, "num_hidden_layers")
    return [name for name in names if not tower_of(name) and not is_mtp_tensor(name, layers)]


def has_own_projection(checkpoint: Checkpoint, projection: str) -> bool:
    """Return whether every attention module has this projection, alone or fused, rather than sharing another's."""
    leaves = projection, "qkv_proj"
    modules = attention_modules(checkpoint)
    return bool(modules) and all(any(f"{m}.{leaf}.weight" in checkpoint.weights for leaf in leaves) for m in modules)


def missing_scales(scales: Collection[str], checkpoint: Checkpoint) -> list[str]:
    """Return the names of the KV-cache scales that are missing, if the checkpoint has any scales at all."""
    expected = {f"{layer}.{which}_scale" for layer in attention_modules(checkpoint) for which in "kv"} if scales else ()
    return sorted(name for name in expected if name not in scales)


def default_scales(scales: Mapping[str, StoredTensor], checkpoint: Checkpoint) -> list[Weight]:
    """Return a scale of 1.0 for each missing one. Engines assume that value, but transformers assumes none."""
    like = next(iter(scales.values()), None)
    return [full_like(name, like, 1.0) for name in missing_scales(scales, checkpoint)] if like else []
