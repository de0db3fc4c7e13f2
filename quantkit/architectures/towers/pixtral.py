"""Pixtral's tower, with the projector of Mistral 3."""

from quantkit.architectures.gguf.transforms import Interleave
from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import Slot, gated_mlp, linear, norm, under
from quantkit.architectures.towers.tower import CLIP_COLOURS, GELUS, Tower, biased, counts
from quantkit.io.containers.gguf import Metadata


class PixtralTower(Tower):
    name = "pixtral"
    model_types = "mistral3"
    defaults = {
        **{"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16},
        **{"patch_size": 16, "image_size": 1024},
    }
    processor_defaults = CLIP_COLOURS
    epsilon = 1e-5
    rope_theta = 1e4
    layer_prefix = "vision_tower.transformer.layers."
    language_prefix = "language_model.model."
    head = "language_model.lm_head.weight"
    token_embeddings = {"v.token_embd.img_break": "[IMG_BREAK]"}

    def outer_slots(self) -> list[Slot]:
        hidden, text, merge = self.hidden, self.text_hidden, self.config.count("spatial_merge_size", 2)
        mlp = {"linear_1": ("mm.1", (text, hidden)), "linear_2": ("mm.2", (text, text))}
        projector = [
            norm("norm", "mm.input_norm", hidden),
            *linear("patch_merger.merging_layer", "mm.patch_merger", (hidden, hidden * merge**2)),
            *biased(mlp, bool(self.config.get("multimodal_projector_bias"))),
        ]
        return [
            *linear("vision_tower.patch_conv", "v.patch_embd", (hidden, 3, self.patch, self.patch)),
            norm("vision_tower.ln_pre", "v.pre_ln", hidden),
            *under("multi_modal_projector.", projector),
        ]

    def layer_slots(self) -> list[Slot]:
        square, pairs = (self.hidden, self.hidden), Interleave(0, 2, self.hidden // self.heads // 2)
        return [
            norm("attention_norm", "ln1", self.hidden),
            norm("ffn_norm", "ln2", self.hidden),
            *(Slot(f"attention.{x}_proj.weight", f"attn_{x}.weight", square, pairs) for x in "qk"),
            *linear("attention.v_proj", "attn_v", square),
            *linear("attention.o_proj", "attn_out", square),
            *gated_mlp("feed_forward", "", self.hidden, self.inner),
        ]

    def describe(self, processor: Settings) -> Metadata:
        config, size = self.config, self.vision.count("image_size")
        config.require(config.get("projector_hidden_act", "gelu") in GELUS, "projector_hidden_act", "always uses GELU")
        last = config.get("vision_feature_layer", -1) in (-1, [-1], self.layers, [self.layers])
        config.require(last, "vision_feature_layer", "projects the last layer's output")
        self.vision.require(self.hidden % (4 * self.heads) == 0, "hidden_size", "rotates heads in four equal parts")
        sizes = {"image_size": size, "preproc_image_size": processor.section("size").count("longest_edge", size)}
        return super().describe(processor) | counts(
            sizes | {"spatial_merge_size": config.count("spatial_merge_size", 2)}
        )
