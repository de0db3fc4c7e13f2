"""Build transformers' model for a config on the meta device. No code from the checkpoint or the hub is run."""

import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError, QuantkitError
from quantkit.io.files import CONFIG
from quantkit.io.json_files import dump_json

# Config keys that can point to code: a Python file in the checkpoint, or a kernel on the hub.
_CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "configuration_files")
_MODULE_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|blocks|experts)|\w+_layers|depth")
_MAX_MODULES = 4096
_AUTO_CLASSES = (
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
    auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
)


@contextmanager
def wrap_errors(prefix: str) -> Iterator[None]:
    """Silence transformers, and re-raise its errors, of any type, as a `CheckpointError` that starts with `prefix`."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    except (QuantkitError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"{prefix}: {' '.join(str(error).split())} ({type(error).__name__})") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def config_folder(config: Json) -> Iterator[Path]:
    """Yield a temporary folder that holds the config, without the keys that point to code."""
    with TemporaryDirectory(prefix="quantkit-") as name:
        (Path(name) / CONFIG).write_bytes(dump_json(_without_code(config)))
        yield Path(name)


def _without_code(config: Json) -> Json:
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.lstrip("_").startswith(_CODE_KEYS)
    }


def model_classes(config: Json) -> list[str]:
    """Return the class that the config names if transformers has it, or else those that its Auto classes would load."""
    kind, named = config["model_type"], config.get("architectures")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        return []
    kind = transformers.CONFIG_MAPPING[kind].model_type
    candidates = (mapping.get(kind, ()) for mapping in _AUTO_CLASSES)
    by_type = [name for each in candidates for name in ([each] if isinstance(each, str) else each)]
    own = [name for name in named if name in _classes_of(kind) or name in by_type] if isinstance(named, list) else []
    return own[:1] or list(dict.fromkeys(by_type))


def _classes_of(kind: str) -> list[str]:
    package = getattr(transformers.models, model_type_to_module_name(kind), None)
    return list(getattr(package, "__all__", ()))


def build_meta_model(config: Json, class_name: str) -> PreTrainedModel:
    """Build the model without weights. If it needs a missing package, the `CheckpointError`'s cause says so."""
    _check_counts(config)
    return _build(json.dumps(config), class_name)


@lru_cache(maxsize=2)  # the output's model is the source's
def _build(config_text: str, class_name: str) -> PreTrainedModel:
    with wrap_errors(f"transformers cannot build {class_name} from {CONFIG}"), warnings.catch_warnings(action="ignore"):
        with config_folder(json.loads(config_text)) as folder:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model_class = getattr(transformers, class_name)
        with torch.device("meta"):
            return model_class._from_config(_config_for(model_class, config))  # type: ignore[no-any-return]


def _config_for(model_class: Any, config: PreTrainedConfig) -> PreTrainedConfig:
    """A text-only class takes the language model's part of a multimodal config."""
    parts = [config, *(getattr(config, key, None) for key in config.sub_configs)]
    return next((part for part in parts if part is not None and type(part) is model_class.config_class), config)


def _check_counts(config: Json) -> None:
    """Refuse a number of layers or experts that would take minutes and gigabytes to build."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_counts(value)
        elif isinstance(value, int) and value > _MAX_MODULES and _MODULE_COUNT.fullmatch(key):
            raise CheckpointError(f"{key} is {value:,} in {CONFIG}, more than the {_MAX_MODULES:,} that can be checked")
