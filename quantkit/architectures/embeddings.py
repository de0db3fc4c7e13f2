"""The token embedding and the output head, and whether they share their weights."""

from collections.abc import Iterable, Mapping

from quantkit.architectures.config import model_type, text_config, with_language_settings
from quantkit.architectures.registry import built_in_families
from quantkit.architectures.roles import HEADS, tower_of
from quantkit.core.checkpoint import Json, Weight

_EMBEDDINGS = ("embed_tokens", "wte", "tok_embeddings", "word_embeddings", "embed_in", "embed", "embeddings")


def ties_embeddings(config: Json, names: Iterable[str]) -> bool:
    """Whether the head shares the embedding. If the config does not say, a missing head implies that it does."""
    return not has_head(names) if (stated := declares_tied(config)) is None else stated


def declares_tied(config: Json) -> bool | None:
    """Return the config's `tie_word_embeddings`, or None if it has none."""
    stated = [each.get("tie_word_embeddings") for each in (config, text_config(config))]
    return None if stated == [None, None] else any(stated)


def is_tied_when_loaded(config: Json) -> bool:
    """Whether the config ties the head, or leaves it to a recorded family that does so by default."""
    if (stated := declares_tied(config)) is not None:
        return stated
    kind = model_type(config)
    return any(
        kind in (*each.models, *each.multimodal) and kind not in each.untied.split() for each in built_in_families()
    )


def with_tie(config: Json, is_tied: bool) -> Json:
    """Return the config with `tie_word_embeddings` at the top level and in the language model's settings."""
    tie = {"tie_word_embeddings": is_tied}
    return with_language_settings(config, tie) | tie


def has_head(names: Iterable[str]) -> bool:
    return any(not HEADS.isdisjoint(name.split(".")[-3:-1]) for name in names if _is_outermost(name))


def has_lm_class(config: Json) -> bool:
    """Whether the config names a model class with a language-modelling head."""
    classes = str(config.get("architectures"))
    return any(word in classes for word in ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel"))


def lacks_head(config: Json, names: Iterable[str]) -> bool:
    """Whether a model that generates text has neither a head nor a tied embedding to serve as one."""
    untied_types = [kind for family in built_in_families() for kind in family.untied.split()]
    by_default = all(model_type(each) in untied_types for each in (config, text_config(config)))
    untied = by_default if (stated := declares_tied(config)) is None else not stated
    return has_lm_class(config) and untied and not has_head(names)


def find_embedding(weights: Mapping[str, Weight]) -> Weight | None:
    return _find(weights, _EMBEDDINGS)


def find_head(weights: Mapping[str, Weight]) -> Weight | None:
    return _find(weights, ("lm_head", "output_projection"))


def _is_outermost(name: str) -> bool:
    """Whether a tensor is outside the layers, towers and MTP modules, which have embeddings and heads of their own."""
    return "layers." not in name and "mtp" not in name and not tower_of(name)


def _find(weights: Mapping[str, Weight], leaves: tuple[str, ...]) -> Weight | None:
    endings = tuple(f"{leaf}.weight" for leaf in leaves)
    names = [name for name in weights if name.endswith(endings) and name.split(".")[-2] in leaves]
    names = [name for name in names if _is_outermost(name)]
    return next((weights[name] for name in sorted(names, key=len) if len(weights[name].shape) == 2), None)
