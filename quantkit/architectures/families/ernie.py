"""ERNIE 4.5, dense and with experts."""

from quantkit.architectures.gguf.architecture import MTP_LAYER, Architecture, GgufContents, Key
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import Slot, gated_mlp, routed_experts
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

_DEFAULTS = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
_EXPERTS = {"moe_num_shared_experts": 2, "moe_layer_start_index": 1, "moe_layer_interval": 1, "num_key_value_heads": 4}
_SHARED_WIDTH = "expert_shared_feed_forward_length"


class Ernie45(Architecture):
    name = "ernie4_5"
    models = {"ernie4_5": Model("Ernie4_5ForCausalLM", _DEFAULTS | {"head_dim": 128, "num_key_value_heads": 2})}
    fixed = {"use_bias": False}
    bias_key = "use_bias"


class Ernie45Moe(Ernie45):
    name = "ernie4_5-moe"
    models = {"ernie4_5_moe": Model("Ernie4_5_MoeForCausalLM", _DEFAULTS | _EXPERTS)}
    keys = (
        *Architecture.keys,
        Key("expert_count", "moe_num_experts"),
        Key("expert_used_count", "moe_k"),
        Key("expert_feed_forward_length", "moe_intermediate_size"),
        Key("leading_dense_block_count", "moe_layer_start_index", default=0),
        Key("interleave_moe_layer_step", "moe_layer_interval"),
    )
    other_keys = "expert_shared_count"
    shape_checks = False

    @property
    def shared_width(self) -> int:
        return self.config.count("moe_num_shared_experts", least=0) * self.setting("expert_feed_forward_length")

    def mlp_slots(self, layer: int) -> list[Slot]:
        if layer < self.config.count("moe_layer_start_index", least=0):
            return super().mlp_slots(layer)
        experts, bias = self.setting("expert_count"), "exp_probs_b.bias"
        return [
            *routed_experts(experts, self.hidden, self.setting("expert_feed_forward_length")),
            Slot("mlp.moe_statics.e_score_correction_bias", bias, (1, experts), pieces=((bias, (experts,)),)),
            *(gated_mlp("mlp.shared_experts", "_shexp", self.hidden, self.shared_width) if self.shared_width else ()),
        ]

    def reason_to_drop(self, name: str) -> str | None:
        return MTP_LAYER if name.startswith("mtp_") else super().reason_to_drop(name)

    def describe(self) -> Description:
        config, out, how = self.config, super().describe(), "gives experts to every layer after the dense ones"
        config.require(config.count("moe_layer_interval") == 1, "moe_layer_interval", how)
        to_the_end = (
            config.get("moe_layer_end_index", -1) == -1 or config.count("moe_layer_end_index") >= self.layers - 1
        )
        config.require(to_the_end, "moe_layer_end_index", how)
        out.keys[_SHARED_WIDTH] = Value("u32", self.shared_width)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        shared = found.keys.count(_SHARED_WIDTH, 0, least=0) // found.keys.count("expert_feed_forward_length")
        return super().rebuild_config(found) | {"moe_num_shared_experts": shared}
