"""Tencent's Hunyuan, dense and with experts. The QK-norm comes after RoPE."""

from quantkit.architectures.gguf.architecture import Architecture, Key
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, gated_mlp, norm, routed_experts

_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 1e4}


class HunyuanDense(Architecture):
    name = "hunyuan-dense"
    models = {"hunyuan_v1_dense": Model("HunYuanDenseV1ForCausalLM", _DEFAULTS)}
    untied = "hunyuan_v1_dense"
    fixed = {"attention_bias": False, "use_qk_norm": True, "use_cla": False}
    shape_checks = False

    def attention_slots(self, layer: int) -> list[Slot]:
        norms = (norm(f"self_attn.{x}_layernorm", f"attn_{x[0]}_norm", self.head_size) for x in ("query", "key"))
        return [*super().attention_slots(layer), *norms]

    def rope(self) -> Settings:
        """Turn "dynamic" scaling with an `alpha` into what it is: a larger base, at every length."""
        parameters = super().rope()
        if parameters.get("rope_type") != "dynamic" or not parameters.get("alpha"):
            return parameters
        base = parameters.real("rope_theta") * parameters.real("alpha") ** (self.head_size / max(self.head_size - 2, 1))
        return parameters.with_values({"rope_type": "default", "rope_theta": base})


class HunyuanMoe(HunyuanDense):
    name = "hunyuan-moe"
    models = {"hunyuan_v1_moe": Model("HunYuanMoEV1ForCausalLM", _DEFAULTS)}
    untied = "hunyuan_v1_moe"
    keys = (*Architecture.keys, Key("expert_count", "num_experts"), Key("expert_used_count", "moe_topk"))
    other_keys = "expert_shared_count"

    def __init__(self, config: Settings) -> None:
        for key in ("num_experts", "moe_topk"):  # the published configs repeat these for each layer
            if isinstance(counts := config.get(key), list) and counts and counts.count(counts[0]) == len(counts):
                config = config.with_values({key: counts[0]})
        super().__init__(config)

    def mlp_slots(self, layer: int) -> list[Slot]:
        inner = self.setting("feed_forward_length")
        router, *experts = routed_experts(self.setting("expert_count"), self.hidden, inner)
        shared = gated_mlp("mlp.shared_mlp", "_shexp", self.hidden, inner)
        return [router._replace(name="mlp.gate.wg.weight"), *experts, *shared]

    def describe(self) -> Description:
        out = super().describe()
        for key in ("expert_feed_forward_length", "expert_shared_feed_forward_length"):
            out.keys[key] = out.keys["feed_forward_length"]
        return out
