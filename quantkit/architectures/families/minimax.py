"""MiniMax-M2: experts under Mixtral's names, and a QK-norm across all the heads."""

from quantkit.architectures.gguf.architecture import EXPERT_GATING, SIGMOID, Architecture, GgufContents, Key
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import Slot, mixtral_name, routed_experts
from quantkit.core.checkpoint import Json

_DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 5e6}


class MiniMaxM2(Architecture):
    name = "minimax-m2"
    models = {"minimax_m2": Model("MiniMaxM2ForCausalLM", _DEFAULTS)}
    untied = "minimax_m2"
    keys = (
        *Architecture.keys,
        Key("expert_count", "num_local_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
    )
    fixed = {"scoring_func": "sigmoid"}
    fixed_keys = {EXPERT_GATING: SIGMOID}
    head_norms = qk_norm_across_heads = partial_rotary = True
    head = "always"
    shape_checks = False

    def mlp_slots(self, layer: int) -> list[Slot]:
        experts = self.setting("expert_count")
        bias = Slot("mlp.e_score_correction_bias", "exp_probs_b.bias", (experts,))
        return [*routed_experts(experts, self.hidden, self.setting("feed_forward_length")), bias]

    def saved_name(self, name: str) -> str:
        return super().saved_name(mixtral_name(name))

    def rotary_size(self) -> int:
        stated = self.rope().get("partial_rotary_factor")
        return super().rotary_size() if stated else self.config.count("rotary_dim", self.head_size)

    def describe(self) -> Description:
        out = super().describe()
        out.keys["expert_feed_forward_length"] = out.keys["feed_forward_length"]
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        return config | {"rotary_dim": found.keys.count("rope.dimension_count", config["head_dim"])}
