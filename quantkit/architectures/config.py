"""Facts from config.json. It is edited as data and never passed through a model's config class."""

from collections.abc import Iterator
from typing import Any

from quantkit.checkpoint import Json
from quantkit.findings import Finding, refusal
from quantkit.inventory import CONFIG
from quantkit.jsonfiles import read_json
from quantkit.source import Source

MODELOPT_SIDECAR = "hf_quant_config.json"
QUANTIZATION_SIDECARS = (MODELOPT_SIDECAR, "quantize_config.json", "quant_config.json")

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_MOST_DIGITS = 100
_DTYPE_KEYS = ("dtype", "torch_dtype")
_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def language_settings(config: Json) -> Json:
    """The language model's own settings, wherever a multimodal config keeps them."""
    nested = config.get("text_config") or config.get("llm_config") or config.get("language_config")
    return nested if isinstance(nested, dict) else config


def text_config(config: Json) -> Json:
    """`language_settings`, over those of the whole model."""
    return config if (nested := language_settings(config)) is config else {**config, **nested}


def model_type(config: Json) -> str:
    return str(config.get("model_type") or "")


def integer(config: Json, *keys: str) -> int | None:
    """The first of the language model's `keys` that holds a positive integer."""
    settings = text_config(config)
    digits = (str(settings.get(key)).removesuffix(".0") for key in keys)  # hand-edited files have 576.0 and "576"
    return next((int(text) for text in digits if is_number(text) and int(text)), None)


def hidden_size(config: Json) -> int | None:
    return integer(config, "hidden_size", "d_model", "n_embd", "dim")


def is_number(text: str) -> bool:
    """Whether `int` takes it for a whole number. It raises on thousands of digits."""
    return text.isdecimal() and len(text) <= _MOST_DIGITS


def compute_dtype(config: Json) -> str | None:
    """The dtype that loaders will use, if the config names one."""
    names = [settings.get(key) for settings in (config, text_config(config)) for key in _DTYPE_KEYS]
    return next((dtype for name in names for dtype, known in _DTYPE_NAMES.items() if name == known), None)


def with_compute_dtype(config: Json, dtype: str) -> Json:
    """The config with every dtype key it has updated, its sub-models' too. One is added if it has none."""

    def update(settings: Json) -> Json:
        return {key: new_value(key, value) for key, value in settings.items()}

    def new_value(key: str, value: Any) -> Any:
        if key in _DTYPE_KEYS and value is not None:
            return _DTYPE_NAMES[dtype]
        return update(value) if key.endswith("_config") and isinstance(value, dict) else value

    named = any(config.get(key) for key in _DTYPE_KEYS)
    return update(config) if named else {**update(config), "dtype": _DTYPE_NAMES[dtype]}


def quantization_configs(source: Source) -> Iterator[tuple[str, Json]]:
    """Each with its key or file, looked for where and in the order that the engines look."""
    config = source.config
    nested = language_settings(config)
    for place, found in (
        ("quantization_config", config.get("quantization_config")),
        ("text_config.quantization_config", nested is not config and nested.get("quantization_config")),
        ("compression_config", config.get("compression_config")),
    ):
        if found:
            if not isinstance(found, dict):
                message = f"{place} in {source.folder / CONFIG} should be a JSON object."
                raise refusal(Finding("invalid-config", place, message, "Mend it."))
            yield place, found
    for name in QUANTIZATION_SIDECARS:
        if name in source.inventory.side_files:
            yield name, read_json(source.folder / name)


def find_quantization_config(source: Source) -> Json | None:
    """The one that engines follow."""
    return next((config for _, config in quantization_configs(source)), None)


def without_quantization(config: Json) -> Json:
    return {
        key: without_quantization(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _QUANTIZATION_KEYS
    }
