"""Write the config for mlx-lm, which silently uses its own default for any setting that it does not find or know."""

import json
from collections.abc import Iterator
from copy import deepcopy

from pydantic import StrictInt

from quantkit.api import CheckpointError, Config, Json, parse_config, refuse
from quantkit_mlx.families import WRAPPERS, Family, family_of, text_settings

_FULL = "full_attention"


def config_for_mlx(config: Json, is_tied: bool) -> Json:
    """Add the keys that mlx-lm reads in place of those that transformers 5 saves. Refuse what it would ignore."""
    family, settings, tie = family_of(config), text_settings(config), {"tie_word_embeddings": is_tied}
    parse_config(_Types, settings, "config.json")
    if not ({"rope_theta", "rope_parameters"} & settings.keys() and settings.keys() >= set(family.needs)):
        settings = settings | _with_defaults(settings)
    hidden, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    if not family.has_head_dim and hidden and heads and (settings.get("head_dim") or hidden // heads) * heads != hidden:
        raise _unsupported("a head_dim of its own")
    activation = settings.get("hidden_activation") or settings.get("hidden_act") or family.activation
    if not str(activation).startswith(family.activation):
        raise _unsupported(f"the activation {activation}")
    for key in (key for key, is_set in family.fixed.items() if bool(settings.get(key, is_set)) != is_set):
        raise _unsupported(f"{key}: {json.dumps(settings[key])}")
    settings = _derived_sizes(settings) | settings | _rope(settings, family) | _period(settings, family) | tie
    if config["model_type"] in WRAPPERS:
        outer = {key: value for key, value in config.items() if key != "vision_config"}
        sizes = {"vocab_size": settings["vocab_size"]} if "vocab_size" in settings else {}  # Gemma 3 reads it here
        return outer | sizes | {"text_config": settings} | tie
    return {"model_type": family.wrapper, "text_config": settings} | tie if family.wrapper else settings


def long_context_warnings(config: Json) -> Iterator[str]:
    settings = text_settings(config)
    if _scaling(settings).get("rope_type") == "longrope":
        yield "mlx-lm always uses longrope's long factors, so it differs from transformers on short texts."
    window, kind = settings.get("sliding_window"), settings["model_type"]
    is_applied = kind == "gemma3_text" or (kind in ("llama", "mistral", "ministral3") and settings.get("layer_types"))
    if window and settings.get("use_sliding_window", True) and not is_applied:
        yield f"mlx-lm ignores this model's sliding window, so it differs from transformers after {window:,} tokens."


class _Types(Config):
    """The settings that this module computes with, which must have the right types."""

    rope_scaling: Json | None = None
    rope_parameters: Json | None = None
    sliding_window: StrictInt | None = None


def _with_defaults(settings: Json) -> Json:
    """Return the config as transformers resolves it. Importing that takes seconds, and few configs need it."""
    from transformers import AutoConfig

    resolved: Json = json.loads(AutoConfig.for_model(**deepcopy(settings)).to_json_string())
    return resolved


def _derived_sizes(settings: Json) -> Json:
    """Return the sizes that transformers derives, or saves under another name, and that mlx-lm requires."""
    kind, hidden, heads = settings["model_type"], settings.get("hidden_size"), settings.get("num_attention_heads")
    sizes = {"num_experts": settings["num_local_experts"]} if "num_local_experts" in settings else {}
    sizes |= {"head_dim": hidden // heads} if kind in ("glm4_moe", "qwen3_moe") and hidden and heads else {}
    return sizes | ({"block_dim": hidden} if kind == "lfm2" else {})


def _scaling(settings: Json) -> Json:
    rope: Json = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = rope.get(_FULL, rope)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    return {} if kind == "default" else {**rope, "type": kind, "rope_type": kind}


def _rope(settings: Json, family: Family) -> Json:
    rope: Json = settings.get("rope_parameters") or {}
    scaling = _scaling(settings)
    if scaling and scaling["type"] not in family.scalings:
        raise _unsupported(f"{scaling['type']} RoPE scaling")
    if scaling.get("attention_factor") is not None or scaling.get("truncate") is False:
        raise _unsupported("RoPE scaling with attention_factor or truncate")
    keys = {
        key: value for key, value in rope.get(_FULL, rope).items() if key in ("rope_theta", "partial_rotary_factor")
    }
    local = (rope.get("sliding_attention") or {}).get("rope_theta")
    return keys | ({"rope_local_base_freq": local} if local else {}) | {"rope_scaling": scaling or None}


def _period(settings: Json, family: Family) -> Json:
    if not (family.period_key and (types := settings.get("layer_types"))):
        return {}
    period = [*types, _FULL].index(_FULL) + 1
    if any((each == _FULL) != (layer % period == 0) for layer, each in enumerate(types, 1)):
        raise _unsupported("layer_types without a period")
    return {family.period_key: period}


def _unsupported(what: str) -> CheckpointError:
    fault = f"has {what}, which mlx-lm ignores in this model"
    return refuse("model-differs", "config.json", fault, "Convert to another format.")
