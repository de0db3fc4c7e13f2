"""Find a folder's quantization configs, in config.json and in sidecar files."""

from collections.abc import Iterator
from typing import TypeVar

from quantkit.architectures.config import language_settings
from quantkit.core.checkpoint import Json
from quantkit.core.errors import Finding, refusal
from quantkit.io.files import CONFIG
from quantkit.io.json_files import Config, parse_config, read_json
from quantkit.io.source import Source

QUANTIZATION_SIDECARS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_Config = TypeVar("_Config", bound=Config)


def quantization_config(source: Source) -> Json:
    """Return the config that engines follow, from config.json or a sidecar file, or {} if there is none."""
    return next((config for _, config in _find_configs(source)), {})


def quantization_configs(source: Source) -> dict[str, Json]:
    """Return every quantization config by its key or file name, starting with the one that engines follow."""
    return dict(_find_configs(source))


def quant_method(source: Source) -> str:
    """Return the config's `quant_method` in lower case, or an empty string if it has none."""
    return str(quantization_config(source).get("quant_method") or "").lower()


def read_config(source: Source, model: type[_Config]) -> _Config:
    """Parse the source's quantization config with a pydantic model."""
    return parse_config(model, quantization_config(source), f"The quantization config of {source.path}")


def _find_configs(source: Source) -> Iterator[tuple[str, Json]]:
    """Yield each quantization config with its key or file name, in the order in which engines search."""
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
                raise refusal(Finding("invalid-config", place, message, "Fix the config."))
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
