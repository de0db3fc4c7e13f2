"""Finding the records of model families, which the hook `quantkit_gguf_architectures` provides."""

from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

from quantkit.architectures.config import integer, model_type, text_config
from quantkit.architectures.experts import STACKINGS, Stacking
from quantkit.architectures.record import Family, Modules, Quirks
from quantkit.core import plugins
from quantkit.core.checkpoint import Json
from quantkit.core.errors import PluginError

_BASE_MODELS = {
    "model": ("layers.", "decoder.layers.", "language_model.layers."),
    "transformer": ("h.", "blocks."),
}


def _check_record(item: Any) -> None:
    if not (isinstance(item, type) and issubclass(item, Family) and item.name and (item.models or not item.in_gguf)):
        raise PluginError(f"it returned {item!r}, which is not a subclass of Architecture with a name and models")


def collect_families(built_in_only: bool) -> plugins.Collected[type[Family]]:
    return plugins.collect("quantkit_gguf_architectures", "GGUF architecture", _check_record, built_in_only)


def built_in_families() -> list[type[Family]]:
    """Return quantkit's own records. Only they give roles, ties and quirks, so that `inspect` imports no plugin."""
    return [each.item for each in collect_families(True).by_name.values()]


def all_families() -> Iterator[type[Family]]:
    """Yield the built-in records first. Other packages are imported only if the caller reads past them."""
    yield from (built_in := built_in_families())
    yield from (each.item for each in collect_families(False).by_name.values() if each.item not in built_in)


def known_modules() -> list[Modules]:
    return list(dict.fromkeys([Family.modules, *(family.modules for family in built_in_families())]))


def quirks_of(config: Json) -> Quirks:
    """Merge the quirks of the model's type over those of its language model's type."""
    return _merged_quirks(model_type(text_config(config)), model_type(config))


def stacking_of(config: Json) -> Stacking:
    """Return the stacks in which transformers loads the model's experts."""
    return STACKINGS[quirks_of(config).stacks or "plain"]


def server_name(config: Json, engine: str, module: str) -> str:
    """Return the name under which vLLM or SGLang looks a module up in the skip list."""
    rename = quirks_of(config).server_name
    return rename(engine, module, integer(config, "num_hidden_layers") or 0) if rename else module


@cache
def _merged_quirks(*kinds: str) -> Quirks:
    merged = Quirks()
    for kind in kinds:
        for prefixes, quirks in (item for family in built_in_families() for item in family.quirks.items()):
            if kind.startswith(tuple(prefixes.split())):
                stated = {key: value for key, value in quirks._asdict().items() if value != Quirks._field_defaults[key]}
                merged = merged._replace(**stated)
    return merged


def missing_prefix(config: Json, names: Collection[str]) -> str:
    """Return the prefix, such as `model.`, that loaders add if a base model was saved without its head, or else ""."""
    for base, starts in _BASE_MODELS.items():
        if any(name.startswith(starts) for name in names):
            return f"{quirks_of(config).base_model or base}."
    return ""
