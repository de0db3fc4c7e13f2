"""Reading config.json, as plain data and never through a config class of transformers, and the model's float dtype."""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any

from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.dtypes import FLOATS
from quantkit.core.stored_tensor import Shape

_MAX_DIGITS = 100
_COUNTS = ("_size", "_layers", "_heads", "head_dim", "_experts", "_per_tok", "max_position_embeddings")
EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
PER_LAYER_LISTS = ("layer_types", "mlp_layer_types")
"""The keys whose lists transformers requires to have one entry for each layer."""


def language_settings(config: Json) -> Json:
    """Return the language model's own settings, wherever a multimodal config keeps them."""
    nested = config.get("text_config") or config.get("llm_config") or config.get("language_config")
    return nested if isinstance(nested, dict) else config


def text_config(config: Json) -> Json:
    """Return the whole config, with the language model's settings taking precedence."""
    return config if (nested := language_settings(config)) is config else {**config, **nested}


def model_type(config: Json) -> str:
    return str(config.get("model_type") or "")


def integer(config: Json, *keys: str) -> int | None:
    """Return the value of the first of these keys that holds a positive integer in `text_config`."""
    settings = text_config(config)
    digits = (str(settings.get(key)).removesuffix(".0") for key in keys)  # hand-edited files have 576.0 and "576"
    return next((int(text) for text in digits if is_number(text) and int(text)), None)


def hidden_size(config: Json) -> int | None:
    return integer(config, "hidden_size", "d_model", "n_embd", "dim")


def hidden_rope_parameters(config: Json) -> Json:
    """Return the settings that are lost because `rope_scaling` makes transformers ignore `rope_parameters`.

    Model cards tell users to add `rope_scaling` for a longer context.
    """
    settings = language_settings(config)
    scaling, parameters = settings.get("rope_scaling"), settings.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return {}
    keys = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
    return {
        key: parameters[key] for key in keys if parameters.get(key) and key not in scaling and not settings.get(key)
    }


def misspelled_counts(config: Json) -> dict[str, int]:
    """Return the language model's sizes that are written as 576.0 or "576", which transformers rejects."""
    settings = language_settings(config)
    counts = {
        key: integer(settings, key) for key in settings if key.endswith(_COUNTS) and type(settings[key]) is not int
    }
    return {key: count for key, count in counts.items() if count}


def is_number(text: str) -> bool:
    """Whether the text is a whole number that `int` can parse. `int` raises an error on thousands of digits."""
    return text.isdecimal() and len(text) <= _MAX_DIGITS


_DTYPE_KEYS = ("dtype", "torch_dtype")
_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def compute_dtype(config: Json) -> str | None:
    """Return the dtype that engines will compute in, if the config names one."""
    names = [settings.get(key) for settings in (config, text_config(config)) for key in _DTYPE_KEYS]
    return next((dtype for name in names for dtype, known in _DTYPE_NAMES.items() if name == known), None)


def with_compute_dtype(config: Json, dtype: str) -> Json:
    """Return the config with all its dtype keys set, sub-configs' too. Add `dtype` if the top level has none."""

    def update(settings: Json) -> Json:
        return {key: new_value(key, value) for key, value in settings.items()}

    def new_value(key: str, value: Any) -> Any:
        if key in _DTYPE_KEYS and value is not None:
            return _DTYPE_NAMES[dtype]
        return update(value) if key.endswith("_config") and isinstance(value, dict) else value

    named = any(config.get(key) for key in _DTYPE_KEYS)
    return update(config) if named else {**update(config), "dtype": _DTYPE_NAMES[dtype]}


def main_dtype(tensors: Iterable[tuple[str | None, Shape]]) -> str | None:
    """Return the float dtype that has the most elements among these tensors."""
    counts: Counter[str] = Counter()
    for dtype, shape in tensors:
        if dtype in FLOATS:
            counts[str(dtype)] += prod(shape)
    return max(counts, key=counts.__getitem__, default=None)


def stored_dtype(checkpoint: Checkpoint) -> str:
    """Return the dtype of most unquantized elements, or BF16 if there are none."""
    return main_dtype((weight.encoding.value_dtype, weight.shape) for weight in checkpoint.weights.values()) or "BF16"


def model_dtype_of(checkpoint: Checkpoint) -> str:
    """Return the dtype that engines compute in: the config's, or else the stored one."""
    return compute_dtype(checkpoint.config) or stored_dtype(checkpoint)


def with_language_settings(config: Json, changes: Json) -> Json:
    settings = language_settings(config)
    if settings is config:
        return config | changes
    return {key: value | changes if value is settings else value for key, value in config.items()}
