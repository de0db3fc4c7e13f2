"""The language models of Qwen-VL, whose multimodal RoPE gives each image token a time, a row and a column.

On text it is ordinary RoPE. transformers has no causal-LM class for these models, so without its tower such a model is
the plain Qwen that computes the same. Its config then has two keys of quantkit's own, which keep what GGUF needs.
"""

from typing import ClassVar

from quantkit.architectures.gguf import rope
from quantkit.architectures.gguf.architecture import Architecture, GgufContents
from quantkit.architectures.settings import Description, Settings
from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

SECTIONS, _DEEPSTACK = "gguf_mrope_section", "gguf_deepstack_layers"
_MULTIMODAL_KEYS = ("vision_config", "rope_scaling", "mrope_section", "mrope_interleaved", "type")
_SECTIONS_KEY = "rope.dimension_sections"
_HARMLESS_ANGLE = 0.25  # in radians, between the first token and the last
_IMAGE_SIDE = 1024  # in tokens, and far more than any image has


def deepstack_layers(config: Settings) -> list[int]:
    """Return the tower's layers whose outputs are also added to the language model's first layers, in that order."""
    if not str(config.get("model_type")).startswith("qwen3_vl"):  # Qwen3.5 ignores the key
        return []
    vision = config.section("vision_config")
    layers = vision.get(key := "deepstack_visual_indexes", [8, 16, 24])
    if (
        not isinstance(layers, list)
        or len(layers) > limits.GGUF_LAYERS.max
        or any(type(each) is not int for each in layers)
    ):
        raise vision.wrong(key, "a list of layer numbers")
    return sorted(layers)


def describe_sections(model: Architecture, sections: object, interleaved: bool, out: Description) -> None:
    """Add the key that says how many rotated pairs follow the time, the row and the column."""
    stated, pairs = model.config.with_values({"mrope_section": sections}), model.rotary_size() // 2
    if not isinstance(sections, list) or len(sections) != 3 or any(each not in range(1024) for each in sections):
        raise stated.wrong("mrope_section", "a list of 3 counts")
    counts = [int(each) for each in sections]
    if interleaved:
        counts = _interleaved_sections(model, counts[1], counts[2], pairs, out)
    elif sum(counts) != pairs:
        raise stated.wrong("mrope_section", f"a list of counts that add up to {pairs}")
    out.keys[_SECTIONS_KEY] = Value("i32", [*counts, 0])


def _interleaved_sections(model: Architecture, rows: int, columns: int, pairs: int, out: Description) -> list[int]:
    """Return the sections for interleaved M-RoPE, whose pairs cycle through the time, the row and the column.

    Once the rows or the columns have had their share, transformers gives their turns to the time, and llama.cpp leaves
    those pairs unrotated. Where that would change a text's result, use equal sections, which llama.cpp repeats.
    """
    rows, columns = min(rows, (pairs + 1) // 3), min(columns, pairs // 3)
    first = min(3 * rows + 1, 3 * columns + 2)
    frequency = max(model.rope().real("rope_theta"), 1) ** (-first / pairs)
    if first >= pairs or frequency * model.setting("context_length") < _HARMLESS_ANGLE:
        return [pairs - rows - columns, rows, columns]
    if frequency * _IMAGE_SIDE >= _HARMLESS_ANGLE:
        out.image_differences.append(
            f"llama.cpp cannot follow this mrope_section. In an image, some of the last {pairs - first} rotated pairs "
            "would follow the row or the column, where transformers has them follow the time."
        )
    return [max(min(rows, columns), 1)] * 3


def read_sections(keys: Settings) -> list[int]:
    if not isinstance(sections := keys.get(_SECTIONS_KEY), list):
        raise keys.wrong(_SECTIONS_KEY, "a list")
    return sections[:3]


class MultimodalRope(Architecture):
    plain: ClassVar[type[Architecture]]
    """The record of the same model without multimodal RoPE."""
    default_sections: ClassVar[list[int]]
    interleaved = True
    """Whether the rotated pairs follow the three axes in turn, and not in three runs."""

    @classmethod
    def as_plain(cls, text: Json, whole: Json, origin: str) -> Json:
        """Return the config of the plain model. `text` is the language model's part of `whole`."""
        text = cls.models[text["model_type"]].defaults | text
        stated = rope.rope_parameters(Settings(text, origin))
        kept = {key: value for key, value in stated.values.items() if key not in _MULTIMODAL_KEYS and value is not None}
        if kept["rope_type"] in ("mrope", "default"):
            kept = {"rope_type": "default", "rope_theta": stated.get("rope_theta")}
        return {
            **{key: value for key, value in text.items() if key not in _MULTIMODAL_KEYS},
            **rope.legacy_rope_keys(kept),
            "rope_parameters": kept,
            "model_type": next(iter(cls.plain.models)),
            SECTIONS: stated.get("mrope_section", cls.default_sections),
            _DEEPSTACK: len(deepstack_layers(Settings(whole, origin))),
        }

    def describe(self) -> Description:
        out = super().describe()
        describe_sections(self, self.config.get(SECTIONS), self.interleaved, out)
        if self.interleaved:
            out.keys["n_deepstack_layers"] = Value("u32", self.config.count(_DEEPSTACK, 0, least=0))
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        own = {SECTIONS: read_sections(found.keys), _DEEPSTACK: found.keys.count("n_deepstack_layers", 0, least=0)}
        return super().rebuild_config(found) | own | {"model_type": next(iter(cls.plain.models))}
