"""Finding the architecture of a config or of a file, among those that plugins provide."""

from collections.abc import Iterator

from quantkit.architectures.config import model_type, text_config
from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.gguf.settings import Settings
from quantkit.core import plugins
from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError, refuse

_FROM_OUTER_CONFIG = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")


def _installed() -> dict[str, type[Architecture]]:
    return {each.item.name: each.item for each in plugins.gguf_architectures().by_name.values()}


def _candidates() -> Iterator[type[Architecture]]:
    """The built-in ones first, so that no other package is imported for their sake."""
    for built_in_only in (True, False):
        yield from (each.item for each in plugins.gguf_architectures(built_in_only).by_name.values())


def _unknown(origin: str, fault: str, remedy: str) -> CheckpointError:
    problems = [*plugins.load_failures(), *plugins.gguf_architectures().problems]
    return refuse("unknown-architecture", origin, fault, " ".join([remedy, *problems]))


def by_name(name: object, origin: str) -> type[Architecture]:
    if found := next((each for each in _candidates() if each.name == name), None):
        return found
    remedy = f"quantkit reads {', '.join(_installed())}."
    raise _unknown(origin, f"has the architecture {name!r:.60}", remedy)


def language_config(config: Json) -> Json:
    """The config of the language model alone, which is all that a GGUF file holds."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return config
    outer = {key: config[key] for key in _FROM_OUTER_CONFIG if config.get(key) is not None}
    return {**outer, **{key: value for key, value in nested.items() if value is not None or key not in outer}}


def for_config(config: Json, origin: str) -> tuple[Architecture, str]:
    """The architecture set up for a language model's config, and the name of its class in transformers."""
    kind = model_type(text_config(config))
    for architecture in _candidates():
        if model := architecture.models.get(kind):
            return architecture(Settings({**model.defaults, **config}, origin)), model.class_name
    if not kind:
        raise _unknown(origin, "is missing or gives no model type", "Put the model's config.json beside the weights.")
    known = ", ".join(name for architecture in _installed().values() for name in architecture.models)
    remedy = f"quantkit knows these in GGUF: {known}. A plugin can add others."
    raise _unknown(origin, f"gives the model type {kind!r}", remedy)
