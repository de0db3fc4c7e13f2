"""Mamba-2, whose layers have only a state-space mixer."""

from quantkit.architectures.gguf.architecture import Architecture, GgufContents, Key
from quantkit.architectures.gguf.mamba import Mixer
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import Slot, norm, under
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

_SIZES = {"conv_kernel": 4, "state_size": 128, "n_groups": 8, "num_heads": 128}
_DEFAULTS = _SIZES | {"head_dim": 64, "layer_norm_epsilon": 1e-5}
_CONTEXT = 1 << 20  # the model has no limit, but llama.cpp requires one


class Backbone(Architecture):
    """The base of the families that name their tensors as Mamba does."""

    shape_checks = False
    prefix = "backbone."

    def outer_slots(self, vocabulary: int) -> list[Slot]:
        embedding, final, head = super().outer_slots(vocabulary)
        return [embedding._replace(name="embeddings.weight"), final._replace(name="norm_f.weight"), head]

    def block(self, mixer: list[Slot], norm_tensor: str = "attn_norm") -> list[Slot]:
        return [norm("norm", norm_tensor, self.hidden), *under("mixer.", mixer)]


class Mamba2(Backbone):
    name = "mamba2"
    models = {"mamba2": Model("Mamba2ForCausalLM", _DEFAULTS)}
    untied = "mamba2"
    keys = (
        Key("embedding_length", "hidden_size"),
        Key("block_count", "num_hidden_layers"),
        Key("attention.layer_norm_rms_epsilon", "layer_norm_epsilon", "f32"),
    )
    fixed = {"use_bias": False, "use_conv_bias": True}

    def _size_keys(self) -> list[str]:
        return ["num_hidden_layers", "hidden_size", "num_heads"]

    @property
    def mixer(self) -> Mixer:
        return Mixer._make([*map(self.config.count, _SIZES), self.heads * self.head_size])

    def layer_slots(self, layer: int) -> list[Slot]:
        return self.block(self.mixer.slots(self.hidden))

    def describe_attention(self, out: Description) -> None:
        counts = {"context_length": _CONTEXT, "feed_forward_length": 0, "attention.head_count": 0}
        out.keys |= {key: Value("u32", count) for key, count in counts.items()}
        self.mixer.describe(self.config, out)

    @classmethod
    def rebuild_attention(cls, found: GgufContents) -> Json:
        mixer, hidden = Mixer.read(found.keys), found.keys.count("embedding_length")
        if mixer.inner % hidden:
            raise found.keys.wrong("ssm.inner_size", "a multiple of embedding_length")
        sizes = dict(zip(_SIZES, mixer, strict=False))
        return sizes | {"head_dim": mixer.inner // mixer.heads, "expand": mixer.inner // hidden}
