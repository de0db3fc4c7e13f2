"""Converting sliding-window attention between transformers' `layer_types` and llama.cpp's keys."""

from quantkit.architectures.gguf.layer_lists import FULL, SLIDING, layer_types
from quantkit.architectures.settings import Description, Settings
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def periodic(layers: int, period: int) -> list[bool]:
    """Return a flag for each layer that is false in the last of every `period` layers."""
    return [bool((layer + 1) % period) for layer in range(layers)]


def sliding_layers(config: Settings, layers: int, period: int) -> list[bool]:
    """Return which layers have the window. Without `layer_types`, all but the last of every `period` layers do."""
    if config.get("layer_types") is None:
        return periodic(layers, period)
    return [each == SLIDING for each in layer_types(config, "layer_types", layers, {FULL: FULL, SLIDING: SLIDING})]


def stated_sliding_layers(config: Settings, layers: int, period: int) -> list[bool]:
    """Return which layers have the window, where the config's `sliding_window_pattern` may replace `period`."""
    stated = period if config.get("layer_types") else config.count("sliding_window_pattern", period)
    return sliding_layers(config, layers, stated)


def describe_windows(config: Settings, slides: list[bool], out: Description) -> None:
    out.keys |= {WINDOW: Value("u32", config.count("sliding_window")), PATTERN: Value("bool", slides)}


def rebuild_windows(keys: Settings, period: int) -> Json:
    layers, slides = keys.count("block_count"), keys.get(PATTERN)
    slides = slides if isinstance(slides, list) else periodic(layers, keys.count(PATTERN, period))
    return {
        "sliding_window": keys.count(WINDOW, 4096),
        "layer_types": [SLIDING if each else FULL for each in slides[:layers]],
    }
