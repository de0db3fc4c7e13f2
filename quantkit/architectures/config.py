"""Facts from config.json. It is edited as data and never passed through a model's config class."""

from typing import Any

from quantkit.checkpoint import Json
from quantkit.errors import CheckpointError
from quantkit.jsonfiles import read_json
from quantkit.source import Source

MODELOPT_SIDECAR = "hf_quant_config.json"
QUANTIZATION_SIDECARS = (MODELOPT_SIDECAR, "quantize_config.json", "quant_config.json")

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def text_config(config: Json) -> Json:
    """The language model's settings, wherever a multimodal config keeps them."""
    nested = config.get("text_config") or config.get("llm_config") or config.get("language_config")
    return {**config, **nested} if isinstance(nested, dict) else config


def model_type(config: Json) -> str:
    return str(config.get("model_type") or "")


def integer(config: Json, *keys: str) -> int | None:
    """The first of the language model's `keys` that holds a positive integer."""
    settings = text_config(config)
    digits = (str(settings.get(key)).removesuffix(".0") for key in keys)  # hand-edited files have 576.0 and "576"
    return next((int(text) for text in digits if text.isdecimal() and int(text)), None)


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


def find_quantization_config(source: Source) -> Json | None:
    """The quantization config, looked for where and in the order that the engines look."""
    config = source.config
    places = (config, "quantization_config"), (text_config(config), "quantization_config")
    for settings, key in (*places, (config, "compression_config")):
        if found := settings.get(key):
            if not isinstance(found, dict):
                raise CheckpointError(f"{key} in {source.folder / 'config.json'} should be a JSON object.")
            return found
    sidecars = (name for name in QUANTIZATION_SIDECARS if name in source.inventory.side_files)
    return next((read_json(source.folder / name) for name in sidecars), None)


def without_quantization(config: Json) -> Json:
    return {
        key: without_quantization(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _QUANTIZATION_KEYS
    }
