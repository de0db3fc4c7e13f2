"""OLMoE: experts in every layer, and a QK-norm across all the heads."""

from quantkit.architectures.gguf.architecture import Architecture, Key
from quantkit.architectures.record import Model, Quirks
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import Slot, routed_experts
from quantkit.core.engines import TRANSFORMERS

_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 1e4}


class Olmoe(Architecture):
    name = "olmoe"
    models = {"olmoe": Model("OlmoeForCausalLM", _DEFAULTS)}
    untied = "olmoe"
    quirks = {"olmoe": Quirks(loads_split_experts=True, unquantized_routers=(TRANSFORMERS,))}
    keys = (*Architecture.keys, Key("expert_count", "num_experts"), Key("expert_used_count", "num_experts_per_tok"))
    fixed = {"attention_bias": False, "clip_qkv": None, "norm_topk_prob": False}
    head_norms = qk_norm_across_heads = True
    head = "always"

    def mlp_slots(self, layer: int) -> list[Slot]:
        count = self.config.count
        # The experts' width is intermediate_size, but the shape checks go only by moe_intermediate_size.
        inner = count("moe_intermediate_size", count("intermediate_size"))
        return routed_experts(count("num_experts"), self.hidden, inner)

    def describe(self) -> Description:
        self.require_default_head_dim()
        self.config.require(self.kv_heads == self.heads, "num_key_value_heads", "has as many as there are heads")
        return super().describe()
