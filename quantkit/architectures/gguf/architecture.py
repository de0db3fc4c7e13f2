"""An architecture as tables that serve both directions: its keys, and its tensors with their shapes and changes.

The defaults describe Llama without its permutation. A plugin adds an architecture by returning a subclass from
the hook `quantkit_gguf_architectures`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from quantkit.architectures.gguf import rope
from quantkit.architectures.gguf.settings import Description, Settings
from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.core.stored_tensor import Shape
from quantkit.encodings.rearranged import Transform
from quantkit.io.containers.gguf import Value

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
BUFFER, MTP_LAYER = "a buffer that llama.cpp computes", "a layer for multi-token prediction"
"""Reasons to drop a tensor."""


class Key(NamedTuple):
    """A setting that only changes its name."""

    gguf: str
    config: str
    kind: str = "u32"


class Slot(NamedTuple):
    """A weight of the model, and its place in the file."""

    name: str
    """As transformers has it, less the model's prefix. `{}` stands for an expert's number."""
    tensor: str
    shape: Shape
    """In transformers, and of one expert."""
    transform: Transform | None = None
    optional: bool = False
    experts: int = 0
    pieces: tuple[tuple[str, Shape], ...] = ()
    """The tensors that it becomes, with their shapes, where that is not plain from the transform."""


class Model(NamedTuple):
    """A `model_type` of transformers."""

    class_name: str
    defaults: Json
    """What its config class assumes for keys that config.json leaves out."""


class Found(NamedTuple):
    """What a file offers to rebuild a config from."""

    keys: Settings
    """Without the architecture's prefix."""
    tensors: Collection[str]
    vectors: Mapping[str, Sequence[float]]


def linear(name: str, tensor: str, shape: Shape, bias: bool | None = False) -> list[Slot]:
    """A matrix, and its bias if `bias`. With None, the bias may be there or not."""
    biases = [Slot(f"{name}.bias", f"{tensor}.bias", shape[:1], optional=bias is None)] if bias is not False else []
    return [Slot(f"{name}.weight", f"{tensor}.weight", shape), *biases]


def norm(name: str, tensor: str, size: int, transform: Transform | None = None) -> Slot:
    return Slot(f"{name}.weight", f"{tensor}.weight", (size,), transform)


def gated_mlp(name: str, suffix: str, hidden: int, inner: int, bias: bool | None = False) -> list[Slot]:
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return [slot for x, shape in shapes.items() for slot in linear(f"{name}.{x}_proj", f"ffn_{x}{suffix}", shape, bias)]


def routed_experts(count: int, hidden: int, inner: int) -> list[Slot]:
    experts = [slot._replace(experts=count) for slot in gated_mlp("mlp.experts.{}", "_exps", hidden, inner)]
    return [*linear("mlp.gate", "ffn_gate_inp", (count, hidden)), *experts]


def changed(slots: Sequence[Slot], transform: Callable[[Slot], Transform | None]) -> list[Slot]:
    return [slot._replace(transform=transform(slot)) for slot in slots]


class Architecture:
    name: ClassVar[str]
    """`general.architecture`."""
    models: ClassVar[Mapping[str, Model]]
    keys: ClassVar[Sequence[Key]] = (
        Key("context_length", "max_position_embeddings"),
        Key("embedding_length", "hidden_size"),
        Key("block_count", "num_hidden_layers"),
        Key("feed_forward_length", "intermediate_size"),
        Key("attention.head_count", "num_attention_heads"),
        Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", "f32"),
    )
    prefix = "model."
    layer_prefix = "layers."
    activation: tuple[str, tuple[str, ...]] = "hidden_act", ("silu", "swish")
    scalings: tuple[str, ...] = ("linear", "yarn")
    head: str = "optional"
    """Whether the file has `output.weight`: "optional" (unless tied), "always" or "never"."""
    attention_bias: bool | None = False
    output_bias: bool | None = False
    head_norms = False
    norm_transform: Transform | None = None

    def __init__(self, config: Settings) -> None:
        """`config` is the language model's, with its defaults filled in."""
        self.config = config
        self.layers = self.setting("block_count")
        self.hidden = self.setting("embedding_length")
        self.heads = self.setting("attention.head_count")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim", self.hidden // self.heads)
        for key, limit in (("block_count", limits.GGUF_LAYERS), ("expert_count", limits.GGUF_EXPERTS)):
            for row in (row for row in self.keys if row.gguf == key):
                limit.check(config.count(row.config), config.origin)

    def setting(self, gguf_key: str) -> int:
        return self.config.count(next(key.config for key in self.keys if key.gguf == gguf_key))

    # Tensors

    def slots(self, vocabulary: int) -> Iterator[Slot]:
        limits.GGUF_TOKENS.check(vocabulary, "The embedding")
        yield from self.outer_slots(vocabulary)
        for layer in range(self.layers):
            for slot in self.layer_slots(layer):
                yield slot._replace(
                    name=f"{self.layer_prefix}{layer}.{slot.name}",
                    tensor=f"blk.{layer}.{slot.tensor}",
                    pieces=tuple((f"blk.{layer}.{name}", shape) for name, shape in slot.pieces),
                )

    def outer_slots(self, vocabulary: int) -> list[Slot]:
        return [
            Slot("embed_tokens.weight", EMBEDDING, (vocabulary, self.hidden)),
            norm("norm", "output_norm", self.hidden, self.norm_transform),
            Slot("lm_head.weight", OUTPUT, (vocabulary, self.hidden), optional=True),
        ]

    def layer_slots(self, layer: int) -> list[Slot]:
        return [*self.norm_slots(), *self.attention_slots(layer), *self.mlp_slots(layer)]

    def norm_slots(self) -> list[Slot]:
        names = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
        return [norm(*pair, self.hidden) for pair in names.items()]

    def attention_slots(self, layer: int) -> list[Slot]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        norms = [norm(f"self_attn.{x}_norm", f"attn_{x}_norm", self.head_size, self.norm_transform) for x in "qk"]
        return [
            *linear("self_attn.q_proj", "attn_q", (queries, self.hidden), self.attention_bias),
            *linear("self_attn.k_proj", "attn_k", (keys, self.hidden), self.attention_bias),
            *linear("self_attn.v_proj", "attn_v", (keys, self.hidden), self.attention_bias),
            *linear("self_attn.o_proj", "attn_output", (self.hidden, queries), self.output_bias),
            *(norms if self.head_norms else ()),
        ]

    def mlp_slots(self, layer: int) -> list[Slot]:
        return gated_mlp("mlp", "", self.hidden, self.config.count("intermediate_size"))

    def saved_name(self, name: str) -> str:
        """What transformers calls a slot's weight on disk."""
        return name if name.startswith("lm_head.") else self.prefix + name

    def reason_to_drop(self, name: str) -> str | None:
        """Why a weight that has no slot may be left out. Any other is an error."""
        return BUFFER if name.endswith("rotary_emb.inv_freq") else None

    # From the config to the file

    def describe(self) -> Description:
        """Refuses what llama.cpp would run as a different model."""
        config, out = self.config, Description()
        for gguf, key, kind in self.keys:
            if kind == "bool":
                out.keys[gguf] = Value(kind, bool(config.get(key)))
            else:
                out.keys[gguf] = Value(kind, config.real(key) if kind == "f32" else config.count(key, least=0))
        key, names = self.activation
        config.require(config.get(key, names[0]) in names, key, f"always uses {names[0]}")
        self.describe_attention(out)
        return out

    def describe_attention(self, out: Description) -> None:
        sizes = {"head_count_kv": self.kv_heads, "key_length": self.head_size, "value_length": self.head_size}
        out.keys |= {f"attention.{key}": Value("u32", size) for key, size in sizes.items()}
        context = self.setting("context_length")
        rope.describe_rope(self.rope(), self.rotary_size(), context, self.scalings, out)
        if (window := self.ignored_window()) and window < context:
            out.warnings.append(
                f"llama.cpp ignores this model's sliding window: results differ beyond {window:,} tokens."
            )

    def rope(self) -> Settings:
        return rope.rope_parameters(self.config)

    def rotary_size(self) -> int:
        parameters = self.rope()
        parameters.require(
            parameters.real("partial_rotary_factor", 1) == 1, "partial_rotary_factor", "turns whole heads"
        )
        return self.head_size

    def ignored_window(self) -> int:
        return self.config.count("sliding_window", 0, least=0) if self.config.get("use_sliding_window") else 0

    def require_full_heads(self) -> None:
        self.config.require(self.heads * self.head_size == self.hidden, "head_dim", "splits the hidden size evenly")

    # From a file to the config

    @classmethod
    def rebuild_config(cls, found: Found) -> Json:
        keys = found.keys
        config: Json = {"model_type": next(iter(cls.models))}
        for gguf, key, kind in cls.keys:
            if kind == "bool":
                config[key] = bool(keys.get(gguf))
            else:  # seven digits give back the 1e-5 that became a float32
                config[key] = float(f"{keys.real(gguf):.7g}") if kind == "f32" else keys.count(gguf, least=0)
        return config | cls.rebuild_attention(found)

    @classmethod
    def rebuild_attention(cls, found: Found) -> Json:
        keys = found.keys
        heads = keys.count("attention.head_count")
        head_size = keys.count("attention.key_length", keys.count("embedding_length") // heads)
        size = keys.count("rope.dimension_count", head_size)
        share = {"partial_rotary_factor": size / head_size} if size != head_size else {}
        return {
            "num_key_value_heads": keys.count("attention.head_count_kv", heads),
            "head_dim": head_size,
            "rope_parameters": rope.rebuild_rope(keys, size, found.vectors) | share,
        }
