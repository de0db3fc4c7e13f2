"""Settings that differ by layer. In a hybrid model's GGUF, a layer without attention has 0 key-value heads."""

from collections.abc import Iterable, Mapping

from quantkit.architectures.settings import Settings
from quantkit.core import limits
from quantkit.io.containers.gguf import Value

KV_HEADS = "attention.head_count_kv"
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
HYBRID_TYPES = {FULL: FULL, LINEAR: LINEAR, "attention": FULL, "mamba": LINEAR}
"""The types of layers in transformers, by their current and older spellings."""


def layer_types(config: Settings, key: str, layers: int, spellings: Mapping[str, str]) -> list[str]:
    """Return the type of each layer, in the usual spelling, from a list or from a string of letters."""
    stated = config.get(key)
    entries = [str(each) for each in stated] if isinstance(stated, list | str) else []
    if len(entries) != layers or not spellings.keys() >= set(entries):
        raise config.wrong(key, f"one of {', '.join(spellings)} for each of the {layers} layers")
    return [spellings[each] for each in entries]


def count_by_layer(count: int, applies: Iterable[bool]) -> Value:
    return Value("u32", [count if each else 0 for each in applies])


def read_counts(settings: Settings, key: str, layers: int) -> list[int]:
    """Read a key that holds a count for each layer, or one for all."""
    limits.GGUF_LAYERS.check(layers, settings.origin)
    if not isinstance(counts := settings.get(key), list):
        return [settings.count(key)] * layers
    if len(counts) != layers:
        raise settings.wrong(key, f"a list of {layers} numbers")
    return [Settings({key: each}, settings.origin).count(key) for each in counts]


def read_by_layer(keys: Settings, key: str) -> tuple[int, list[bool]]:
    """Read a count that each layer either has or sets to 0. Return the count, and which layers have it."""
    layers, stated = keys.count("block_count"), keys.get(key)
    limits.GGUF_LAYERS.check(layers, keys.origin)
    counts = stated if isinstance(stated, list) else [stated] * layers
    if len(counts) != layers or not all(isinstance(each, int) for each in counts) or len({0, *counts}) > 2:
        raise keys.wrong(key, f"one value, or else 0, for each of the {layers} layers")
    return max(counts), [bool(each) for each in counts]


def read_kv_heads(keys: Settings) -> tuple[Settings, list[bool]]:
    """Return the keys with a single count of key-value heads, and which layers have attention."""
    heads = keys.get("attention.head_count")
    count, attends = read_by_layer(keys.with_values({KV_HEADS: keys.get(KV_HEADS, heads)}), KV_HEADS)
    return keys.with_values({KV_HEADS: count or heads}), attends
