"""LFM2, where most layers have a short gated convolution in place of attention."""

from collections.abc import Sequence
from typing import ClassVar

from quantkit.architectures.gguf.architecture import EXPERT_GATING, SIGMOID, Architecture, GgufContents, Key
from quantkit.architectures.gguf.layer_lists import FULL, KV_HEADS, count_by_layer, layer_types, read_kv_heads
from quantkit.architectures.gguf.mamba import reshaped
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, linear, mixtral_name, norm, routed_experts
from quantkit.core import limits
from quantkit.core.checkpoint import Json

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6}
_DEFAULTS |= {"norm_eps": 1e-5, "conv_L_cache": 3}
_ADJUSTMENT = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}
_CONV = "conv"


def _renamed_mlp(slots: list[Slot]) -> list[Slot]:
    return [slot._replace(name=mixtral_name(slot.name.replace("mlp.", "feed_forward."))) for slot in slots]


class Lfm2(Architecture):
    name = "lfm2"
    models = {"lfm2": Model("Lfm2ForCausalLM", _DEFAULTS | _ADJUSTMENT)}
    shape_checks = False
    keys: ClassVar[Sequence[Key]] = (
        *(key._replace(config="norm_eps") if key.config == "rms_norm_eps" else key for key in Architecture.keys),
        Key("shortconv.l_cache", "conv_L_cache"),
    )
    fixed: ClassVar[Json] = {"conv_bias": False}
    norms = {"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}
    head_norms = True

    def __init__(self, config: Settings) -> None:
        super().__init__(config.with_values({"intermediate_size": self.width(config)}))
        limits.GGUF_LAYERS.check(self.layers, config.origin)
        if config.get("layer_types") is not None:
            self.attends = [
                x == FULL for x in layer_types(config, "layer_types", self.layers, {FULL: FULL, _CONV: _CONV})
            ]
        elif isinstance(indices := config.get("full_attn_idxs", range(self.layers)), list | range):
            self.attends = [layer in indices for layer in range(self.layers)]
        else:
            raise config.wrong("full_attn_idxs", "a list of layers")

    @staticmethod
    def width(config: Settings) -> int:
        """Return the width of the dense MLPs, which transformers derives from the stated one."""
        width = config.count("block_ff_dim" if config.get("block_ff_dim") else "intermediate_size")
        if not config.get("block_auto_adjust_ff_dim"):
            return width
        if config.get("block_ffn_dim_multiplier") is None:
            return 2 * width // 3
        width = int(config.real("block_ffn_dim_multiplier") * (2 * width // 3))
        return width + -width % config.count("block_multiple_of")

    def outer_slots(self, vocabulary: int) -> list[Slot]:
        embedding, _, head = super().outer_slots(vocabulary)
        return [embedding, norm("embedding_norm", "token_embd_norm", self.hidden), head]  # it is the final norm

    def attention_slots(self, layer: int) -> list[Slot]:
        hidden, kernel = self.hidden, self.setting("shortconv.l_cache")
        if self.attends[layer]:
            slots = super().attention_slots(layer)
            return [
                each._replace(name=each.name.replace("o_proj", "out_proj").replace("_norm", "_layernorm"))
                for each in slots
            ]
        return [
            *linear("conv.in_proj", "shortconv.in_proj", (3 * hidden, hidden)),
            reshaped(Slot("conv.conv.weight", "shortconv.conv.weight", (hidden, 1, kernel)), hidden, kernel),
            *linear("conv.out_proj", "shortconv.out_proj", (hidden, hidden)),
        ]

    def mlp_slots(self, layer: int) -> list[Slot]:
        return _renamed_mlp(super().mlp_slots(layer))

    def describe(self) -> Description:
        self.require_default_head_dim()
        self.config.require(self.config.get("is_causal", True), "is_causal", "would centre the convolutions too")
        out = super().describe()
        out.keys[KV_HEADS] = count_by_layer(self.kv_heads, self.attends)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, attends = read_kv_heads(found.keys)
        if not keys.get("attention.causal", True):
            raise keys.wrong("attention.causal", "true, since transformers' convolutions are always causal,")
        return super().rebuild_config(found._replace(keys=keys)) | {
            "layer_types": [FULL if each else _CONV for each in attends],
            "block_auto_adjust_ff_dim": False,
        }


class Lfm2Moe(Lfm2):
    name = "lfm2moe"
    models = {"lfm2_moe": Model("Lfm2MoeForCausalLM", _DEFAULTS | {"num_dense_layers": 2, "num_experts_per_tok": 4})}
    keys = (
        *Lfm2.keys,
        Key("leading_dense_block_count", "num_dense_layers", default=0),
        Key("expert_count", "num_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
        Key("expert_feed_forward_length", "moe_intermediate_size"),
    )
    fixed = Lfm2.fixed | {"use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
    fixed_keys = {EXPERT_GATING: SIGMOID}

    @staticmethod
    def width(config: Settings) -> int:
        return config.count("intermediate_size")

    def mlp_slots(self, layer: int) -> list[Slot]:
        if layer < self.config.count("num_dense_layers", least=0):
            return super().mlp_slots(layer)
        count = self.setting("expert_count")
        experts = routed_experts(count, self.hidden, self.setting("expert_feed_forward_length"))
        return _renamed_mlp([*experts, Slot("mlp.expert_bias", "exp_probs_b.bias", (count,))])
