"""Whether the output head shares the embedding's weights."""

from collections.abc import Iterable

from quantkit.architectures.config import text_config
from quantkit.architectures.roles import HEADS
from quantkit.checkpoint import Json


def ties_embeddings(config: Json, names: Iterable[str]) -> bool:
    """What the config says. Where it is silent the model class decides, and a missing head shows how."""
    said = [each.get("tie_word_embeddings") for each in (config, text_config(config))]
    return not has_head(names) if said == [None, None] else any(said)


def has_head(names: Iterable[str]) -> bool:
    return any(not HEADS.isdisjoint(name.split(".")[-3:-1]) for name in names if ".layers." not in name)
