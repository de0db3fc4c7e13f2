"""A folder's quantization configs, in config.json and in the files beside it."""

from collections.abc import Iterator
from typing import TypeVar

from quantkit.architectures.config import language_settings
from quantkit.core.checkpoint import Json
from quantkit.core.errors import Finding, refusal
from quantkit.io.inventory import CONFIG
from quantkit.io.json_files import Config, parse_config, read_json
from quantkit.io.source import Source

QUANTIZATION_SIDECARS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_Config = TypeVar("_Config", bound=Config)


def quantization_config(source: Source) -> Json:
    """The one that engines follow, from config.json or a sidecar file. It is empty if there is none."""
    return next((config for _, config in _search(source)), {})


def quantization_configs(source: Source) -> dict[str, Json]:
    """That one first, and then any other, each by its key or file."""
    return dict(_search(source))


def quant_method(source: Source) -> str:
    """In lower case. Empty if the config names none."""
    return str(quantization_config(source).get("quant_method") or "").lower()


def read_config(source: Source, model: type[_Config]) -> _Config:
    """`quantization_config`, checked by a pydantic model."""
    return parse_config(model, quantization_config(source), f"The quantization config of {source.path}")


def _search(source: Source) -> Iterator[tuple[str, Json]]:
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


def without_quantization(config: Json) -> Json:
    return {
        key: without_quantization(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _QUANTIZATION_KEYS
    }
