"""`Architecture`, the record of a model family that maps to GGUF. Its keys and slots serve reading and writing.

The defaults describe Llama, without its permutation of the query and key rows. A plugin adds a family by returning a
subclass from the hook `quantkit_gguf_architectures`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from quantkit.architectures.gguf import rope
from quantkit.architectures.gguf.transforms import Interleave
from quantkit.architectures.record import Family
from quantkit.architectures.roles import is_mtp_tensor
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import MTP_PROJECTION, Slot, under
from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

# Reasons to drop a tensor.
BUFFER, MTP_LAYER = "a buffer that llama.cpp computes", "a layer for multi-token prediction"
MTP_COUNT = "nextn_predict_layers"


class Key(NamedTuple):
    """A setting that GGUF and config.json both hold, under different names."""

    gguf: str
    config: str
    kind: str = "u32"
    default: float | None = None
    """What llama.cpp assumes if a file lacks the key."""


EXPERT_GATING = "expert_gating_func"
SOFTMAX, SIGMOID = Value("u32", 1), Value("u32", 2)


class GgufContents(NamedTuple):
    """The parts of a GGUF file from which a config is rebuilt."""

    keys: Settings
    """The metadata, without the architecture's prefix, and as if the file had no MTP layers."""
    tensors: Collection[str]
    vectors: Mapping[str, Sequence[float]]
    """The values of the RoPE tensors."""


def read_float(keys: Settings, key: str) -> float:
    """Read an f32 key, rounded to seven digits so that a value such as 1e-5 comes back as it was written."""
    return float(f"{keys.real(key):.7g}")


def _in_block(slot: Slot, layer: int) -> Slot:
    pieces = tuple((f"blk.{layer}.{name}", shape) for name, shape in slot.pieces)
    return slot._replace(tensor=f"blk.{layer}.{slot.tensor}", pieces=pieces)


class Architecture(Family):
    """Its `name` is the value of `general.architecture`."""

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
    unscaled_tensors: tuple[str, ...] = ()
    """The layers' matrices whose `.scale` tensor llama.cpp loads but ignores here, so that they cannot be NVFP4."""
    reads_yarn_betas = False
    """Whether llama.cpp takes YaRN's beta_fast and beta_slow from the file."""
    partial_rotary = False
    """Whether llama.cpp can apply RoPE to a part of each head."""
    permutes_qk = False
    """Whether RoPE pairs element j of a head with j + D/2 in transformers, but element 2j with 2j + 1 in llama.cpp."""
    head: str = "optional"
    """Whether the file has `output.weight`: "optional" (unless tied), "always" or "never"."""
    fixed: ClassVar[Json] = {}
    """Config settings for which llama.cpp has only one value. A rebuilt config states them."""
    fixed_keys: ClassVar[Mapping[str, Value]] = {}
    """GGUF keys for which transformers' model has only one value. A file with another, or with none, is refused."""
    other_keys: ClassVar[str] = ""
    """Keys, separated by spaces, that files may have although `describe` does not write them. Others are refused."""
    fused_tensors: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }
    """Tensors that other converters may write in place of several of a layer's, whose rows they hold in this order."""
    scalar_keys: ClassVar[Collection[str]] = ()
    """Whole GGUF keys that hold a list of one number for each layer. A layer's slot names one as its `tensor`."""
    other_names: ClassVar[Mapping[str, str]] = {}
    """Parts of tensor names that some checkpoints have, each with the part that the slots have in its place."""
    mtp_key = "num_nextn_predict_layers"
    """The config key that counts the layers for multi-token prediction (MTP)."""
    mtp_layers = 0
    """How many MTP layers the file holds. `find_mtp_layers` sets this."""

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
            slots = under(f"{self.layer_prefix}{layer}.", self.layer_slots(layer))
            yield from (_in_block(each, layer) for each in slots if each.tensor not in self.scalar_keys)
        for index in range(self.mtp_layers):
            yield from (_in_block(each, self.layers + index) for each in self.mtp_slots(index, vocabulary))

    def scalar_slots(self) -> Iterator[tuple[int, Slot]]:
        """Yield the slots that are stored in `scalar_keys`, each with its layer."""
        for layer in range(self.layers if self.scalar_keys else 0):
            slots = under(f"{self.layer_prefix}{layer}.", self.layer_slots(layer))
            yield from ((layer, each) for each in slots if each.tensor in self.scalar_keys)

    def attention_slots(self, layer: int) -> list[Slot]:
        slots = super().attention_slots(layer)
        if not self.permutes_qk:
            return slots
        self.config.require(self.head_size % 2 == 0, "head_dim", "rotates pairs of elements")
        return [
            slot._replace(transform=Interleave(int(len(slot.shape) == 1), 2, self.head_size // 2))
            if slot.tensor.startswith(("attn_q.", "attn_k."))
            else slot
            for slot in slots
        ]

    def mtp_slots(self, index: int, vocabulary: int) -> list[Slot]:
        """Describe an MTP layer, if llama.cpp has a place for it. The names in transformers are the whole names."""
        return []

    def find_mtp_layers(self, is_stored: Callable[[Slot], bool]) -> None:
        """Count the MTP layers by their tensors, because many configs announce layers that were not saved."""
        while any(
            slot.tensor == MTP_PROJECTION and is_stored(_in_block(slot, self.layers + self.mtp_layers))
            for slot in self.mtp_slots(self.mtp_layers, 0)
        ):
            self.mtp_layers += 1
            limits.GGUF_LAYERS.check(self.layers + self.mtp_layers, self.config.origin)

    def saved_name(self, name: str) -> str:
        return name if name.startswith("mtp.") else super().saved_name(name)

    def stand_ins(self) -> dict[str, str]:
        """Name the weights that llama.cpp requires and never reads, each with the one to copy if a source lacks it."""
        return {}

    def check_limits(self) -> None:
        """Refuse more layers or experts than llama.cpp loads."""
        limits.GGUF_LAYERS.check(self.layers, self.config.origin)
        if any(key.gguf == "expert_count" for key in self.keys):
            limits.GGUF_EXPERTS.check(self.setting("expert_count"), self.config.origin)

    def reason_to_drop(self, name: str) -> str | None:
        """Say why a tensor that has no slot may be left out. None makes the tensor an error."""
        if is_mtp_tensor(name, None) or (self.mtp_slots(0, 0) and is_mtp_tensor(name, self.layers)):
            return MTP_LAYER
        return BUFFER if name.endswith("rotary_emb.inv_freq") else None

    # From the config to the file

    def describe(self) -> Description:
        """Turn the config into GGUF metadata. Refuse any setting that llama.cpp would run as a different model."""
        config, out = self.config, Description()
        for gguf, key, kind, _ in self.keys:
            if kind == "bool":
                out.keys[gguf] = Value(kind, bool(config.get(key)))
            else:
                out.keys[gguf] = Value(kind, config.real(key) if kind == "f32" else config.count(key, least=0))
        key, names = self.activation
        config.require(config.get(key, names[0]) in names, key, f"always uses {names[0]}")
        for key, value in self.fixed.items():
            config.require(config.get(key, value) == value, key, f"always uses {value}")
        out.keys |= self.fixed_keys
        if self.mtp_layers:
            out.keys["block_count"] = Value("u32", self.layers + self.mtp_layers)
            out.keys[MTP_COUNT] = Value("u32", self.mtp_layers)
        self.describe_attention(out)
        return out

    def describe_attention(self, out: Description) -> None:
        sizes = {"head_count_kv": self.kv_heads, "key_length": self.head_size, "value_length": self.head_size}
        out.keys |= {f"attention.{key}": Value("u32", size) for key, size in sizes.items()}
        context = self.setting("context_length")
        rope.describe_rope(self.rope(), self.rotary_size(), context, self.scalings, out, self.reads_yarn_betas)

    def rope(self) -> Settings:
        return rope.rope_parameters(self.config)

    def rotary_size(self) -> int:
        """Return how many elements of each head RoPE rotates."""
        factor = self.rope().real("partial_rotary_factor", 1)
        self.rope().require(self.partial_rotary or factor == 1, "partial_rotary_factor", "applies RoPE to whole heads")
        return int(self.head_size * factor)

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
        for key, value in cls.fixed_keys.items():
            if keys.get(key) != value.data:
                raise keys.wrong(key, f"{value.data}, as in transformers' model,")
        config: Json = {"model_type": next(iter(cls.models))}
        for gguf, key, kind, default in cls.keys:
            stated = keys.with_values({gguf: keys.get(gguf, default)})
            if kind == "bool":
                config[key] = bool(stated.get(gguf))
            else:
                config[key] = read_float(stated, gguf) if kind == "f32" else stated.count(gguf, least=0)
        return config | cls.fixed | cls.rebuild_attention(found)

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
