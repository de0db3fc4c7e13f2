"""`Tower`, the record of a vision tower and its projector. GGUF keeps both in a file of their own, the mmproj.

The same slots serve the shape checks, writing the mmproj and reading it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import ClassVar

from quantkit.architectures.gguf import lookup
from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import Slot, linear
from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.core.stored_tensor import Shape
from quantkit.io.containers.gguf import Metadata, Value

CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
CENTRED_COLOURS = {"image_mean": 0.5, "image_std": 0.5}
GELUS = ("gelu", "gelu_new", "gelu_pytorch_tanh")  # llama.cpp computes them all with tanh
_ACTIVATION_KEYS = dict.fromkeys(GELUS, "use_gelu") | {"silu": "use_silu", "swish": "use_silu", "quick_gelu": None}


def biased(modules: Mapping[str, tuple[str, Shape]], bias: bool = True) -> list[Slot]:
    """Describe the weight and the bias of each module, given its GGUF name and its weight's shape."""
    return [slot for name, (tensor, shape) in modules.items() for slot in linear(name, tensor, shape, bias)]


def counts(values: Mapping[str, int]) -> Metadata:
    return {f"vision.{key}": Value("u32", value) for key, value in values.items()}


class Tower(ABC):
    """An instance describes the tower of one config. Slots have their whole names on disk."""

    name: ClassVar[str]
    """The value of `clip.projector_type`."""
    model_types: ClassVar[str]
    """The model types of the whole model, separated by spaces."""
    defaults: ClassVar[Json]
    """The values that transformers assumes for keys that `vision_config` leaves out."""
    processor_defaults: ClassVar[Json] = CENTRED_COLOURS
    """The values that transformers assumes for keys that the image processor's settings leave out."""
    usual_processor: ClassVar[Json] = {}
    """The published models' image settings, which apply if the source has no preprocessor_config.json."""
    size_keys: ClassVar[tuple[str, str, str]] = "num_hidden_layers", "hidden_size", "num_attention_heads"
    activation_key = "hidden_act"
    epsilon: str | float = "layer_norm_eps"
    """The config key of the norms' epsilon, or the value that transformers always uses."""
    rope_theta: float | None = None
    """The base that llama.cpp always uses, if the tower has RoPE."""
    layer_prefix: ClassVar[str]
    language_prefix = "model.language_model."
    """What replaces `model.` in the names of the language model's tensors."""
    head = "lm_head.weight"
    guesses_mlp_order = False
    """Whether llama.cpp swaps an ffn_up and an ffn_down that are square, taking them for an old file's mistake."""
    token_embeddings: ClassVar[Mapping[str, str]] = {}
    """The tensors that copy a row of the language model's embedding, each with its token."""

    def __init__(self, config: Settings) -> None:
        """`config` is the whole model's."""
        vision = config.section("vision_config")
        self.config, self.vision = config, Settings({**self.defaults, **vision.values}, vision.origin)
        self.layers, self.hidden, self.heads = (self.vision.count(key) if key else 0 for key in self.size_keys)
        self.patch = self.vision.count("patch_size")
        self.text_hidden = lookup.for_config(dict(config.values), config.origin).hidden
        self.differences: list[str] = []
        """How llama.cpp would treat an image differently, although it runs the same tower. `describe` fills this."""
        limits.GGUF_LAYERS.check(self.layers, vision.origin)

    @property
    def inner(self) -> int:
        return self.vision.count("intermediate_size")

    @abstractmethod
    def outer_slots(self) -> list[Slot]:
        """Describe the tensors outside the layers, including the projector's."""

    @abstractmethod
    def layer_slots(self) -> list[Slot]:
        """Describe one layer's tensors, by their names within the layer."""

    def slots(self) -> Iterator[Slot]:
        yield from self.outer_slots()
        swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if self.guesses_mlp_order else {}
        for layer in range(self.layers):
            for slot in self.layer_slots():
                module, _, leaf = slot.tensor.partition(".")
                yield slot._replace(
                    name=f"{self.layer_prefix}{layer}.{slot.name}",
                    tensor=f"v.blk.{layer}.{swaps.get(module, module) if self.inner == self.hidden else module}.{leaf}",
                    pieces=tuple((f"v.blk.{layer}.{name}", shape) for name, shape in slot.pieces),
                )

    @classmethod
    def shapes(cls, config: Settings) -> dict[str, Shape]:
        """Return the tensors that transformers builds for the whole model's `config`."""
        return {slot.name: slot.shape for slot in cls(config).slots()}

    def describe(self, processor: Settings) -> Metadata:
        """Return the keys, without `clip.`. Refuse any setting that llama.cpp would run as a different model."""
        vision, epsilon = self.vision, self.epsilon
        activation = str(vision.get(self.activation_key, GELUS[0]))
        vision.require(activation in _ACTIVATION_KEYS, self.activation_key, "has only GELU, quick GELU and SiLU")
        if self.rope_theta:
            rope = vision.section("rope_parameters")
            rope = rope if rope.get("rope_theta") else vision
            holds = rope.real("rope_theta", self.rope_theta) == self.rope_theta
            rope.require(holds, "rope_theta", f"always uses {self.rope_theta:g}")
        sizes = {"block_count": self.layers, "embedding_length": self.hidden, "attention.head_count": self.heads}
        sizes |= {"feed_forward_length": self.inner, "patch_size": self.patch, "projection_dim": self.text_hidden}
        epsilon = vision.real(epsilon) if isinstance(epsilon, str) else epsilon
        return {
            "has_vision_encoder": Value("bool", True),
            "projector_type": Value("string", self.name),
            **({key: Value("bool", True)} if (key := _ACTIVATION_KEYS[activation]) else {}),
            **counts(sizes),
            "vision.attention.layer_norm_epsilon": Value("f32", epsilon),
            **_describe_colours(processor),
        }


def _describe_colours(processor: Settings) -> Metadata:
    """llama.cpp always divides pixels by 255 and normalizes them, so another rescaling is folded into the keys."""
    scale = 255 * (processor.real("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    keys = {}
    for key, neutral in (("image_mean", 0), ("image_std", 1)):
        stated = processor.get(key) if processor.get("do_normalize", True) else neutral
        channels = stated if isinstance(stated, list) else [stated] * 3
        if len(channels) != 3:
            raise processor.wrong(key, "a number for each of 3 channels")
        values = [processor.with_values({key: each}).real(key) for each in channels]
        if not 1e-9 < scale < 1e9 or max(values) > 1e9 or (neutral and not all(values)):
            raise processor.wrong(key if 1e-9 < scale < 1e9 else "rescale_factor", "a usual positive number")
        keys[f"vision.{key}"] = Value("f32", [each / scale for each in values])
    return keys
