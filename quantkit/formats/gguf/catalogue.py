"""Finding the architecture of a config or of a file, among those that plugins provide."""

from quantkit import plugins
from quantkit.architectures.config import model_type, text_config
from quantkit.checkpoint import Json
from quantkit.errors import PluginError
from quantkit.formats.gguf.architecture import Architecture
from quantkit.formats.gguf.settings import Settings
from quantkit.inputs import refuse

_FROM_OUTER_CONFIG = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")


def installed_architectures() -> dict[str, type[Architecture]]:
    found: dict[str, type[Architecture]] = {}
    for provided in plugins.manager().hook.quantkit_gguf_architectures():
        for architecture in provided:
            if found.setdefault(architecture.name, architecture) is not architecture:
                raise PluginError(f"Two packages provide the GGUF architecture {architecture.name}. Uninstall one.")
    return found


def by_name(name: object, origin: str) -> type[Architecture]:
    architectures = installed_architectures()
    if not isinstance(name, str) or name not in architectures:
        remedy = f"quantkit reads {', '.join(architectures)}."
        raise refuse("unknown-architecture", origin, f"has the architecture {name!r:.60}", remedy)
    return architectures[name]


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
    architectures = installed_architectures().values()
    for architecture in architectures:
        if model := architecture.models.get(kind):
            return architecture(Settings({**model.defaults, **config}, origin)), model.class_name
    known = ", ".join(name for architecture in architectures for name in architecture.models)
    what = f"the model type {kind!r}" if kind else "no model type"
    remedy = f"quantkit knows these in GGUF: {known}. A plugin can add others."
    raise refuse("unknown-architecture", origin, f"gives {what}", remedy)
