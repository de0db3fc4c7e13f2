"""GLM-4, dense and with experts."""

from quantkit.architectures.record import Family, Model, Quirks
from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import Slot, deepseek_experts, fused_mlp
from quantkit.core.engines import FOLDER_ENGINES


class Glm4(Family):
    models = {"glm4": Model("Glm4ForCausalLM", {"head_dim": 128})}
    untied = "glm4"
    norms = {
        **Family.norms,
        "post_self_attn_layernorm": "post_attention_norm",
        "post_mlp_layernorm": "post_ffw_norm",
    }
    attention_bias = True

    def mlp_slots(self, layer: int) -> list[Slot]:
        return fused_mlp(self.hidden, self.config.count("intermediate_size"))


class Glm4Moe(Family):
    models = {"glm4_moe": Model("Glm4MoeForCausalLM", {"head_dim": None, "first_k_dense_replace": 1})}
    untied = "glm4_moe"
    quirks = {
        "glm4_moe glm_moe_dsa": Quirks(loads_split_experts=True, unquantized_routers=FOLDER_ENGINES),
        "glm4v_moe": Quirks(loads_split_experts=True),
    }

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.head_norms = bool(config.get("use_qk_norm"))
        self.attention_bias = bool(config.get("attention_bias"))

    def mlp_slots(self, layer: int) -> list[Slot]:
        if layer < self.config.count("first_k_dense_replace", least=0):
            return super().mlp_slots(layer)
        return deepseek_experts(self.config, self.hidden, correction_bias=True)
