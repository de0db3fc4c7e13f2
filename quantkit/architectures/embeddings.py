"""The token embedding and the output head, and whether they share their weights."""

from collections.abc import Iterable, Mapping

from quantkit.architectures.config import language_settings, model_type, text_config
from quantkit.architectures.roles import HEADS, tower_of
from quantkit.checkpoint import Json, Weight

_EMBEDDINGS = ("embed_tokens", "wte", "tok_embeddings", "word_embeddings", "embed_in", "embed")
_UNTIED_BY_DEFAULT = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3", "deepseek_v3")


def ties_embeddings(config: Json, names: Iterable[str]) -> bool:
    """What the config says. Where it is silent the model class decides, and a missing head shows how."""
    return not has_head(names) if (said := says_tied(config)) is None else said


def says_tied(config: Json) -> bool | None:
    said = [each.get("tie_word_embeddings") for each in (config, text_config(config))]
    return None if said == [None, None] else any(said)


def has_head(names: Iterable[str]) -> bool:
    return any(not HEADS.isdisjoint(name.split(".")[-3:-1]) for name in names if ".layers." not in name)


def lacks_head(config: Json, names: Iterable[str]) -> bool:
    """Whether a model that generates text has neither a head nor an embedding that is tied in its place."""
    classes = str(config.get("architectures"))
    generates = any(word in classes for word in ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel"))
    plain_model = language_settings(config) is config
    untied = says_tied(config) is False or (
        says_tied(config) is None and plain_model and model_type(config) in _UNTIED_BY_DEFAULT
    )
    return generates and untied and not has_head(names)


def find_embedding(weights: Mapping[str, Weight]) -> Weight | None:
    return _find(weights, _EMBEDDINGS)


def find_head(weights: Mapping[str, Weight]) -> Weight | None:
    return _find(weights, ("lm_head",))


def _find(weights: Mapping[str, Weight], leaves: tuple[str, ...]) -> Weight | None:
    """The outermost matrix of that name: towers and multi-token prediction have their own."""
    endings = tuple(f"{leaf}.weight" for leaf in leaves)
    names = [name for name in weights if name.endswith(endings) and name.split(".")[-2] in leaves]
    names = [name for name in names if "layers." not in name and "mtp" not in name and not tower_of(name)]
    return next((weights[name] for name in sorted(names, key=len) if len(weights[name].shape) == 2), None)
