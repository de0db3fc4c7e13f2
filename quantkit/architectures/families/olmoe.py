"""OLMoE."""

from quantkit.architectures.record import Family, Model, Quirks
from quantkit.architectures.slots import Slot, routed_experts
from quantkit.core.engines import TRANSFORMERS


class Olmoe(Family):
    models = {"olmoe": Model("OlmoeForCausalLM", {})}
    untied = "olmoe"
    quirks = {"olmoe": Quirks(loads_split_experts=True, unquantized_routers=(TRANSFORMERS,))}
    head_norms = qk_norm_across_heads = True

    def mlp_slots(self, layer: int) -> list[Slot]:
        count = self.config.count
        # The experts' width is intermediate_size, but the shape checks go only by moe_intermediate_size.
        inner = count("moe_intermediate_size", count("intermediate_size"))
        return routed_experts(count("num_experts"), self.hidden, inner)
