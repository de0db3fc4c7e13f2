"""Finding the GGUF architecture for a config or for a file."""

from collections.abc import Iterator

from quantkit.architectures.config import model_type, text_config
from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.registry import all_families, collect_families
from quantkit.architectures.settings import Settings
from quantkit.core import plugins
from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError, refuse

_FROM_OUTER_CONFIG = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")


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


def language_config(config: Json) -> Json:
    """Return the config of the language model alone, which is all that a GGUF file holds."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return config
    outer = {key: config[key] for key in _FROM_OUTER_CONFIG if config.get(key) is not None}
    return {**outer, **{key: value for key, value in nested.items() if value is not None or key not in outer}}


def for_config(config: Json, origin: str) -> tuple[Architecture, str]:
    """Return the architecture for a language model's config, and the name of the model's class in transformers."""
    kind = model_type(text_config(config))
    for record in _architectures():
        if model := record.models.get(kind):
            architecture = record(Settings({**model.defaults, **config}, origin))
            architecture.check_limits()
            return architecture, model.class_name
    if not kind:
        raise _unknown(origin, "is missing or gives no model type", "Put the model's config.json beside the weights.")
    known = ", ".join(name for record in _architectures() for name in record.models)
    remedy = f"quantkit knows these in GGUF: {known}. A plugin can add others."
    raise _unknown(origin, f"gives the model type {kind!r}", remedy)
