"""Finding the GGUF architecture for a config or for a file."""

from collections.abc import Iterator

from quantkit.architectures.config import language_settings, model_type
from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.gguf.mrope import SECTIONS, MultimodalRope
from quantkit.architectures.registry import all_families, built_in_families, collect_families
from quantkit.architectures.settings import Settings
from quantkit.core import plugins
from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError, refuse
from quantkit.io.files import CONFIG

_FROM_OUTER_CONFIG = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")
_LANGUAGE_MODELS = {"idefics3": "llama", "smolvlm": "llama", "llava": "llama", "mistral3": "mistral"}


def _architectures() -> Iterator[type[Architecture]]:
    return (family for family in all_families() if issubclass(family, Architecture))


def _unknown(origin: str, fault: str, remedy: str) -> CheckpointError:
    problems = [*plugins.load_failures(), *collect_families(False).problems]
    return refuse("unknown-architecture", origin, fault, " ".join([remedy, *problems]))


def by_name(name: object, origin: str) -> type[Architecture]:
    if found := next((each for each in _architectures() if each.name == name), None):
        return found
    remedy = f"quantkit reads {', '.join(each.name for each in _architectures())}."
    raise _unknown(origin, f"has the architecture {name!r:.60}", remedy)


def _with_multimodal_rope() -> Iterator[type[MultimodalRope]]:
    return (family for family in built_in_families() if issubclass(family, MultimodalRope))


def language_config(config: Json) -> Json:
    """Return the config of the language model alone, which is all that a model's GGUF file holds."""
    text = language_settings(config)
    if text is not config:
        outer = {key: config[key] for key in _FROM_OUTER_CONFIG if config.get(key) is not None}
        text = {**outer, **{key: value for key, value in text.items() if value is not None or key not in outer}}
        if not model_type(text) and (kind := model_type(config)):  # transformers then takes it from the outer type
            text["model_type"] = _LANGUAGE_MODELS.get(kind, f"{kind}_text")
    record = next((each for each in _with_multimodal_rope() if model_type(text) in each.models), None)
    return record.as_plain(text, config, CONFIG) if record else text


def class_name(config: Json) -> str:
    """Return the name of a language model's class in transformers."""
    return _record_of(model_type(config), CONFIG).models[model_type(config)].class_name


def for_config(config: Json, origin: str) -> Architecture:
    """Return the architecture for the config's language model."""
    config = language_config(config)
    record = _record_of(kind := model_type(config), origin)
    settings = Settings({**record.models[kind].defaults, **config}, origin)
    if SECTIONS in config:
        record = next((each for each in _with_multimodal_rope() if each.plain is record), record)
    architecture = record(settings)
    architecture.check_limits()
    return architecture


def _record_of(kind: str, origin: str) -> type[Architecture]:
    if record := next((each for each in _architectures() if kind in each.models), None):
        return record
    if not kind:
        raise _unknown(origin, "is missing or gives no model type", "Put the model's config.json beside the weights.")
    known = ", ".join(name for record in _architectures() for name in record.models)
    remedy = f"quantkit knows these in GGUF: {known}. A plugin can add others."
    raise _unknown(origin, f"gives the model type {kind!r}", remedy)
