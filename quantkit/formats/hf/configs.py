"""Find a folder's quantization configs, in config.json and in sidecar files."""

import re
from collections.abc import Iterator
from typing import TypeVar

from quantkit.architectures.config import language_settings
from quantkit.core.checkpoint import Json
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import Finding, refusal
from quantkit.io.files import CONFIG
from quantkit.io.json_files import Config, parse_config, read_json
from quantkit.io.source import Source

QUANTIZATION_SIDECARS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "_pre_quantization_dtype")
_ROTATION_KEYS = ("transform_config", "rotation_config", "spinquant_config", "hadamard_config")
_FOLDED_KEY = re.compile(r"prism[._]hadamard.*|hadamard(_(config|packing|manifest|fold\w*|block_size|signs))?")
_ROTATION_FILE = re.compile(r"hadamard(_packing)?\.json")
_INTEGER_BUFFER = re.compile(r"(_ids|index|mask|\.bias|num_batches_tracked)$")
# Some methods keep their codes in float tensors, such as bitsandbytes under FSDP. What is stored beside them tells.
_QUANTIZATION_STATE = re.compile(
    r"\.(absmax|quant_map|quant_state|SCB|W_q|d?qweight|scales|codebooks|(weight|input)_(\w+_)?(scale|quantizer))"
    r"|_scale_inv$|hadamard"
)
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


def has_leftover_config(source: Source) -> bool:
    """Whether there is a quantization config but no trace of quantization in the tensors, as after a QLoRA merge."""
    if not (configs := quantization_configs(source).values()) or any(map(_changes_the_model, configs)):
        return False
    tensors = source.shards.tensors.items()
    are_plain = (tensor.dtype in (*FLOATS, "F64", "BOOL") or _INTEGER_BUFFER.search(name) for name, tensor in tensors)
    return all(are_plain) and not any(_QUANTIZATION_STATE.search(name) for name, _ in tensors)


def _changes_the_model(config: Json) -> bool:
    """Whether the config matters even for float weights, as it does for BitNet and for rotated models."""
    return str(config.get("quant_method")).lower() == "bitnet" or any(
        has_settings(config.get(key)) for key in _ROTATION_KEYS
    )


def has_settings(value: object) -> bool:
    """Whether a config's value says anything, unlike `null`, `{}` or `{"config_groups": {}}`."""
    return any(map(has_settings, value.values())) if isinstance(value, dict) else bool(value)


def find_rotation(source: Source) -> str | None:
    """Name the file or config key which says that the weights are rotated, so that their inputs must be too."""
    files = (each.name for each in (*source.inventory.left_behind, *source.inventory.ignored))
    configs = source.config, language_settings(source.config)
    keys = [key for config in configs for key, value in config.items() if value and _FOLDED_KEY.fullmatch(key)]
    for config in quantization_configs(source).values():
        keys += [
            key for key, value in config.items() if has_settings(value) and (key in _ROTATION_KEYS or "hadamard" in key)
        ]
    found = [
        *filter(_ROTATION_FILE.fullmatch, (*files, *source.inventory.side_files)),
        *(f"the key {key:.80}" for key in keys),
    ]
    return next(iter(found), None)


def without_quantization(config: Json) -> Json:
    return {
        key: without_quantization(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _QUANTIZATION_KEYS and not (key == "quantization" and isinstance(value, dict) and "bits" in value)
    }
