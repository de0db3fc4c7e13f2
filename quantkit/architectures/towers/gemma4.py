"""Gemma 4's vision tower, and the embedder that replaces it in the unified models."""

from collections.abc import Iterator
from typing import ClassVar

from quantkit.architectures.gguf.transforms import Interleave
from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import Slot, gated_mlp, linear, norm, under
from quantkit.architectures.towers.tower import GELUS, Tower, biased, counts
from quantkit.architectures.towers.transforms import AxesFirst
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Metadata

_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_NORMS = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_ATTENTION, _CAUSAL_WIDTHS = "use_bidirectional_attention", (1536, 2560)  # those of E2B and E4B
_PROJECTION = "mm.input_projection"


class _Gemma4(Tower):
    processor_defaults: ClassVar[Json] = {"image_mean": 0, "image_std": 1, "do_normalize": False}
    activation_key = "hidden_activation"
    epsilon = "rms_norm_eps"
    layer_prefix = "model.vision_tower.encoder.layers."

    def describe(self, processor: Settings) -> Metadata:
        pooling = self.vision.count("pooling_kernel_size")
        keys = super().describe(processor)
        self.vision.require("use_gelu" in keys, self.activation_key, f"always uses {GELUS[-1]}")
        is_unified = not self.layers
        stated = self.config.section("text_config").values.get(_ATTENTION, "vision" if is_unified else None)
        if (stated == "vision") != (both_ways := is_unified or self.text_hidden not in _CAUSAL_WIDTHS):
            self.differences.append(
                f"llama.cpp ignores {_ATTENTION} and goes by the model's width, so an image's tokens "
                f"{'would' if both_ways else 'would not'} attend to later ones, unlike in transformers."
            )
        return keys | counts({"image_size": 224, "projector.scale_factor": pooling})  # the size is required but unused


class Gemma4Tower(_Gemma4):
    name = "gemma4v"
    model_types = "gemma4"
    defaults = _DEFAULTS | {
        **{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "position_embedding_size": 10240},
        **{"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64},
    }
    rope_theta = 100.0

    def outer_slots(self) -> list[Slot]:
        hidden, patch = self.hidden, self.patch
        kernel = (("v.patch_embd.weight", (hidden, 3, patch, patch)),)
        by_channel, positions = Interleave(1, patch**2, 3), (2, self.vision.count("position_embedding_size"), hidden)
        tower = [
            Slot("patch_embedder.input_proj.weight", kernel[0][0], (hidden, 3 * patch**2), by_channel, pieces=kernel),
            Slot("patch_embedder.position_embedding_table", "v.position_embd.weight", positions),
            *(Slot(x, f"v.{x}", (hidden,)) for x in ("std_bias", "std_scale") if self.vision.get("standardize")),
        ]
        projection = linear("model.embed_vision.embedding_projection", _PROJECTION, (self.text_hidden, hidden))
        return [*under("model.vision_tower.", tower), *projection]

    def layer_slots(self) -> list[Slot]:
        hidden, size = self.hidden, self.vision.count("head_dim")
        queries, keys = self.heads * size, self.vision.count("num_key_value_heads") * size
        matrices = [
            *linear("self_attn.q_proj", "attn_q", (queries, hidden)),
            *biased({f"self_attn.{x}_proj": (f"attn_{x}", (keys, hidden)) for x in "kv"}, bias=False),
            *linear("self_attn.o_proj", "attn_out", (hidden, queries)),
            *gated_mlp("mlp", "", hidden, self.inner),
        ]
        return [
            *(norm(name, tensor, hidden) for name, tensor in _NORMS.items()),
            *(norm(f"self_attn.{x}_norm", f"attn_{x}_norm", size) for x in "qk"),
            *(slot for matrix in matrices for slot in self._clippable(matrix)),
        ]

    def _clippable(self, matrix: Slot) -> Iterator[Slot]:
        """Describe a linear layer that may clip its inputs and outputs."""
        module, tensor = (name.removesuffix("weight") for name in (matrix.name, matrix.tensor))
        yield matrix._replace(name=f"{module}linear.weight")
        for bound in _BOUNDS if self.vision.get("use_clipped_linears") else ():
            yield Slot(module + bound, tensor + bound, (), pieces=((tensor + bound, (1,)),))

    def describe(self, processor: Settings) -> Metadata:
        sizes = {"head_dim": "head_dim", "head_count_kv": "num_key_value_heads"}
        attention = {f"attention.{key}": self.vision.count(name) for key, name in sizes.items()}
        return super().describe(processor) | counts(attention)


class Gemma4UnifiedTower(_Gemma4):
    """It has no layers, and embeds each patch of pooled size directly."""

    name = "gemma4uv"
    model_types = "gemma4_unified"
    defaults = _DEFAULTS | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}
    size_keys = "", "mm_embed_dim", ""

    @property
    def inner(self) -> int:
        return 0

    def layer_slots(self) -> list[Slot]:
        return []

    def outer_slots(self) -> list[Slot]:
        hidden, positions = self.hidden, self.vision.count("mm_posemb_size")
        pixels = (self.patch * self.vision.count("pooling_kernel_size")) ** 2
        by_channel, by_axis = Interleave(1, pixels, 3), (("v.position_embd.weight", (2, positions, hidden)),)
        embedder = [
            *(Slot(f"patch_ln1.{x}", f"v.patch_norm.1.{x}", (3 * pixels,), by_channel) for x in ("weight", "bias")),
            Slot("patch_dense.weight", "v.patch_embd.weight", (hidden, 3 * pixels), by_channel),
            Slot("patch_dense.bias", "v.patch_embd.bias", (hidden,)),
            *biased({"patch_ln2": ("v.patch_norm.2", (hidden,)), "pos_norm": ("v.patch_norm.3", (hidden,))}),
            Slot("pos_embedding", by_axis[0][0], (positions, 2, hidden), AxesFirst(positions, hidden), pieces=by_axis),
        ]
        projection = linear("model.embed_vision.embedding_projection", _PROJECTION, (self.text_hidden, hidden))
        return [*under("model.vision_embedder.", embedder), *projection]
