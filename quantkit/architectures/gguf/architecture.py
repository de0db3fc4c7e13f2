"""`Architecture`, the record of a model family that maps to GGUF. Its keys and slots serve reading and writing.

The defaults describe Llama, without its permutation of the query and key rows. A plugin adds a family by returning a
subclass from the hook `quantkit_gguf_architectures`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from quantkit.architectures.gguf import rope
from quantkit.architectures.record import Family
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot
from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

# Reasons to drop a tensor.
BUFFER, MTP_LAYER = "a buffer that llama.cpp computes", "a layer for multi-token prediction"


class Key(NamedTuple):
    """A setting that GGUF and config.json both hold, under different names."""

    gguf: str
    config: str
    kind: str = "u32"


class GgufContents(NamedTuple):
    """The parts of a GGUF file from which a config is rebuilt."""

    keys: Settings
    """The metadata, without the architecture's prefix."""
    tensors: Collection[str]
    vectors: Mapping[str, Sequence[float]]
    """The values of the RoPE tensors."""


def read_float(keys: Settings, key: str) -> float:
    """Read an f32 key, rounded to seven digits so that a value such as 1e-5 comes back as it was written."""
    return float(f"{keys.real(key):.7g}")


class Architecture(Family):
    name: ClassVar[str]
    """The value of `general.architecture`."""
    in_gguf = True
    keys: ClassVar[Sequence[Key]] = (
        Key("context_length", "max_position_embeddings"),
        Key("embedding_length", "hidden_size"),
        Key("block_count", "num_hidden_layers"),
        Key("feed_forward_length", "intermediate_size"),
        Key("attention.head_count", "num_attention_heads"),
        Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", "f32"),
    )
    activation: tuple[str, tuple[str, ...]] = "hidden_act", ("silu", "swish")
    """The config key of the activation function, and its values that name the function that llama.cpp uses."""
    scalings: tuple[str, ...] = ("linear", "yarn")
    """The types of RoPE scaling that llama.cpp has for this architecture."""
    head: str = "optional"
    """Whether the file has `output.weight`: "optional" (unless tied), "always" or "never"."""

    def _config_key(self, gguf_key: str) -> str:
        return next(key.config for key in self.keys if key.gguf == gguf_key)

    def _size_keys(self) -> list[str]:
        return [self._config_key(key) for key in ("block_count", "embedding_length", "attention.head_count")]

    def setting(self, gguf_key: str) -> int:
        """Return the config's count for a GGUF key."""
        return self.config.count(self._config_key(gguf_key))

    def slots(self, vocabulary: int) -> Iterator[Slot]:
        """Yield all the model's slots in the file's order, with the layers' numbers in their names."""
        limits.GGUF_TOKENS.check(vocabulary, "The embedding")
        yield from self.outer_slots(vocabulary)
        for layer in range(self.layers):
            for slot in self.layer_slots(layer):
                yield slot._replace(
                    name=f"{self.layer_prefix}{layer}.{slot.name}",
                    tensor=f"blk.{layer}.{slot.tensor}",
                    pieces=tuple((f"blk.{layer}.{name}", shape) for name, shape in slot.pieces),
                )

    def check_limits(self) -> None:
        """Refuse more layers or experts than llama.cpp loads."""
        limits.GGUF_LAYERS.check(self.layers, self.config.origin)
        if any(key.gguf == "expert_count" for key in self.keys):
            limits.GGUF_EXPERTS.check(self.setting("expert_count"), self.config.origin)

    def reason_to_drop(self, name: str) -> str | None:
        """Say why a tensor that has no slot may be left out. None makes the tensor an error."""
        return BUFFER if name.endswith("rotary_emb.inv_freq") else None

    # From the config to the file

    def describe(self) -> Description:
        """Turn the config into GGUF metadata. Refuse any setting that llama.cpp would run as a different model."""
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

    def rope(self) -> Settings:
        return rope.rope_parameters(self.config)

    def rotary_size(self) -> int:
        """Return how many elements of each head RoPE rotates."""
        factor = self.rope().real("partial_rotary_factor", 1)
        self.rope().require(factor == 1, "partial_rotary_factor", "applies RoPE to whole heads")
        return self.head_size

    def ignored_window(self) -> int:
        """Return the size of a sliding window that transformers applies and llama.cpp does not, or 0."""
        config = self.config
        if not config.get("use_sliding_window"):
            return 0
        if isinstance(types := config.get("layer_types"), list):
            slides = "sliding_attention" in types
        else:  # in Qwen's dense models, the first layers have full attention
            has_experts = any(key.gguf == "expert_count" for key in self.keys)
            slides = has_experts or config.count("max_window_layers", 28, least=0) < self.layers
        return config.count("sliding_window", 0, least=0) if slides else 0

    def require_default_head_dim(self) -> None:
        self.config.require(self.heads * self.head_size == self.hidden, "head_dim", "splits the hidden size evenly")

    # From a file to the config

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys = found.keys
        config: Json = {"model_type": next(iter(cls.models))}
        for gguf, key, kind in cls.keys:
            if kind == "bool":
                config[key] = bool(keys.get(gguf))
            else:
                config[key] = read_float(keys, gguf) if kind == "f32" else keys.count(gguf, least=0)
        return config | cls.rebuild_attention(found)

    @classmethod
    def rebuild_attention(cls, found: GgufContents) -> Json:
        keys = found.keys
        heads = keys.count("attention.head_count")
        head_size = keys.count("attention.key_length", keys.count("embedding_length") // heads)
        size = keys.count("rope.dimension_count", head_size)
        partial = {"partial_rotary_factor": size / head_size} if size != head_size else {}
        return {
            "num_key_value_heads": keys.count("attention.head_count_kv", heads),
            "head_dim": head_size,
            "rope_parameters": rope.rebuild_rope(keys, size, found.vectors) | partial,
        }
