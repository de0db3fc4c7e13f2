"""SigLIP, with the projectors of Gemma 3 and of Idefics 3, which SmolVLM shares."""

from math import isqrt
from typing import ClassVar

from quantkit.architectures.gguf.transforms import Plus
from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import Slot, linear, norm, under
from quantkit.architectures.towers.tower import Tower, biased, counts
from quantkit.core.stored_tensor import Shape
from quantkit.io.containers.gguf import Metadata

_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224, "layer_norm_eps": 1e-6}


class _Siglip(Tower):
    prefix: ClassVar[str]
    guesses_mlp_order = True

    @property
    def side(self) -> int:
        """The number of patches along each side of an image."""
        return self.vision.count("image_size") // self.patch

    def outer_slots(self) -> list[Slot]:
        kernel = self.hidden, self.vision.count("num_channels", 3), self.patch, self.patch
        slots = [
            *linear("embeddings.patch_embedding", "v.patch_embd", kernel, True),
            *linear("embeddings.position_embedding", "v.position_embd", (self.side**2, self.hidden)),
            *linear("post_layernorm", "v.post_ln", (self.hidden,), True),
        ]
        return under(self.prefix, slots)

    def layer_slots(self) -> list[Slot]:
        hidden = self.hidden
        return biased(
            {
                **{f"layer_norm{x}": (f"ln{x}", (hidden,)) for x in "12"},
                **{f"self_attn.{x}_proj": (f"attn_{x}", (hidden, hidden)) for x in ("q", "k", "v", "out")},
                "mlp.fc1": ("ffn_up", (self.inner, hidden)),
                "mlp.fc2": ("ffn_down", (hidden, self.inner)),
            }
        )

    def describe(self, processor: Settings) -> Metadata:
        self.vision.require(self.vision.count("num_channels", 3) == 3, "num_channels", "takes RGB images")
        return super().describe(processor) | counts({"image_size": self.vision.count("image_size")})


class Idefics3Tower(_Siglip):
    name = "idefics3"
    model_types = "idefics3 smolvlm"
    defaults = _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    prefix = "model.vision_model."
    layer_prefix = prefix + "encoder.layers."
    language_prefix = "model.text_model."

    def outer_slots(self) -> list[Slot]:
        shape = self.text_hidden, self.hidden * self.config.count("scale_factor", 2) ** 2
        return [*super().outer_slots(), *linear("model.connector.modality_projection.proj", "mm.model.fc", shape)]

    def describe(self, processor: Settings) -> Metadata:
        tile, tiles = self.vision.count("image_size"), processor.section("max_image_size")
        tiles.require(tiles.count("longest_edge", tile) == tile, "longest_edge", f"cuts tiles of {tile} pixels")
        edge = processor.section("size").count("longest_edge", 4 * tile)
        if not processor.get("do_image_splitting", True) or edge <= tile:
            edge = tile
            self.differences.append(
                "This model takes each image whole. llama.cpp always adds tiles, so it would show each image twice."
            )
        sizes = {"projector.scale_factor": self.config.count("scale_factor", 2), "preproc_image_size": edge}
        return super().describe(processor) | counts(sizes)


class Gemma3Tower(_Siglip):
    name = "gemma3"
    model_types = "gemma3"
    defaults = _DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    prefix = "vision_tower.vision_model."
    layer_prefix = prefix + "encoder.layers."
    language_prefix = "language_model.model."
    head = "language_model.lm_head.weight"

    def outer_slots(self) -> list[Slot]:
        shape = self.hidden, self.text_hidden
        return [
            *super().outer_slots(),
            norm("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm", self.hidden, Plus(1.0)),
            Slot("multi_modal_projector.mm_input_projection_weight", "mm.input_projection.weight", shape),
        ]

    @classmethod
    def shapes(cls, config: Settings) -> dict[str, Shape]:
        vision = config.section("vision_config")
        vision.require(vision.get("vision_use_head") is False, "vision_use_head", "has no pooling head")
        return super().shapes(config)

    def describe(self, processor: Settings) -> Metadata:
        pooling = self.side // isqrt(self.config.count("mm_tokens_per_image", 256))
        self.config.require(pooling > 0, "mm_tokens_per_image", "gives at most one token for each patch")
        return super().describe(processor) | counts({"projector.scale_factor": pooling})
