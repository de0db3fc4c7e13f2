"""The token embedding and the output head, and whether they share their weights."""

from collections.abc import Iterable, Mapping

from quantkit.architectures.config import model_type, text_config
from quantkit.architectures.roles import HEADS, tower_of
from quantkit.core.checkpoint import Json, Weight

_EMBEDDINGS = ("embed_tokens", "wte", "tok_embeddings", "word_embeddings", "embed_in", "embed")
# A multimodal model is untied only if its text model is too. Others, such as Mistral 3 and InternVL, tie over any.
_UNTIED_BY_DEFAULT = (
    "llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe phi3 deepseek_v3 "
    "llava llava_next llava_next_video llava_onevision vipllava video_llava idefics2 idefics3 smolvlm "
    "qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen3_vl qwen3_vl_text"
)


def ties_embeddings(config: Json, names: Iterable[str]) -> bool:
    """What the config says. Where it is silent the model class decides, and a missing head shows how."""
    return not has_head(names) if (said := says_tied(config)) is None else said


def says_tied(config: Json) -> bool | None:
    said = [each.get("tie_word_embeddings") for each in (config, text_config(config))]
    return None if said == [None, None] else any(said)


def has_head(names: Iterable[str]) -> bool:
    return any(not HEADS.isdisjoint(name.split(".")[-3:-1]) for name in names if _is_outermost(name))


def generates(config: Json) -> bool:
    """Whether the config names a class that has a head for tokens."""
    classes = str(config.get("architectures"))
    return any(word in classes for word in ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel"))


def lacks_head(config: Json, names: Iterable[str]) -> bool:
    """Whether a model that generates text has neither a head nor an embedding that is tied in its place."""
    by_default = all(model_type(each) in _UNTIED_BY_DEFAULT.split() for each in (config, text_config(config)))
    untied = by_default if (said := says_tied(config)) is None else not said
    return generates(config) and untied and not has_head(names)


def find_embedding(weights: Mapping[str, Weight]) -> Weight | None:
    return _find(weights, _EMBEDDINGS)


def find_head(weights: Mapping[str, Weight]) -> Weight | None:
    return _find(weights, ("lm_head",))


def _is_outermost(name: str) -> bool:
    """Layers, towers and multi-token prediction have embeddings and heads of their own."""
    return "layers." not in name and "mtp" not in name and not tower_of(name)


def _find(weights: Mapping[str, Weight], leaves: tuple[str, ...]) -> Weight | None:
    endings = tuple(f"{leaf}.weight" for leaf in leaves)
    names = [name for name in weights if name.endswith(endings) and name.split(".")[-2] in leaves]
    names = [name for name in names if _is_outermost(name)]
    return next((weights[name] for name in sorted(names, key=len) if len(weights[name].shape) == 2), None)
