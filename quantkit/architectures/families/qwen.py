"""Qwen2 and Qwen3: dense, with experts, and with vision."""

from collections.abc import Sequence
from typing import ClassVar

from quantkit.architectures.gguf.architecture import Architecture, GgufContents, Key
from quantkit.architectures.gguf.mrope import MultimodalRope
from quantkit.architectures.record import Model, Multimodal, Quirks
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, gated_mlp, linear, routed_experts
from quantkit.architectures.towers.qwen import Qwen3Tower
from quantkit.core.checkpoint import Json
from quantkit.core.engines import SGLANG, TRANSFORMERS, VLLM

DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 4096}
_VL2 = DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
_VL3 = {"max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 5e5}
MOE_QUIRKS = Quirks(loads_split_experts=True, unquantized_routers=(TRANSFORMERS,))
SHARED_EXPERT = Key("expert_shared_feed_forward_length", "shared_expert_intermediate_size")


class Qwen2(Architecture):
    name = "qwen2"
    models = {"qwen2": Model("Qwen2ForCausalLM", DEFAULTS)}
    untied = "qwen2"
    attention_bias = True
    bias_key: str | None = None

    def describe(self) -> Description:
        self.require_default_head_dim()
        return super().describe()


class Qwen3(Architecture):
    name = "qwen3"
    models = {"qwen3": Model("Qwen3ForCausalLM", DEFAULTS | {"head_dim": 128})}
    untied = "qwen3"
    head_norms = True


class QwenMoe(Architecture):
    """The base of Qwen's mixture-of-experts models. In llama.cpp, every one of their layers has experts."""

    keys: ClassVar[Sequence[Key]] = (
        *Architecture.keys,
        Key("expert_count", "num_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
        Key("expert_feed_forward_length", "moe_intermediate_size"),
    )
    renormalizes = True

    def __init__(self, config: Settings) -> None:
        # transformers saves the expert count under either name, and no layer uses the dense MLP's width.
        fallbacks = {"num_experts": "num_local_experts", "intermediate_size": "moe_intermediate_size"}
        filled = {key: config.get(key, config.get(other)) for key, other in fallbacks.items()}
        super().__init__(config.with_values(filled))

    def mlp_slots(self, layer: int) -> list[Slot]:
        slots = routed_experts(self.setting("expert_count"), self.hidden, self.setting("expert_feed_forward_length"))
        if SHARED_EXPERT in self.keys:
            slots += gated_mlp("mlp.shared_expert", "_shexp", self.hidden, self.setting(SHARED_EXPERT.gguf))
            [gate] = linear("mlp.shared_expert_gate", "ffn_gate_inp_shexp", (1, self.hidden))
            slots.append(gate._replace(pieces=((gate.tensor, (self.hidden,)),)))
        return slots

    def describe(self) -> Description:
        config = self.config
        how = f"{'always' if self.renormalizes else 'never'} renormalizes the chosen experts' weights"
        config.require(bool(config.get("norm_topk_prob")) == self.renormalizes, "norm_topk_prob", how)
        config.require(not config.get("mlp_only_layers"), "mlp_only_layers", "gives every layer experts")
        config.require(config.count("decoder_sparse_step", 1) == 1, "decoder_sparse_step", "gives every layer experts")
        return super().describe()

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys = found.keys
        dense = keys.count("feed_forward_length", keys.get("expert_feed_forward_length"))
        widths = {  # llama.cpp's defaults, for older files that lack these keys
            "feed_forward_length": dense,
            "expert_feed_forward_length": dense // keys.count("expert_used_count"),
            SHARED_EXPERT.gguf: dense,
        }
        filled = found._replace(keys=Settings({**widths, **keys.values}, keys.origin))
        return super().rebuild_config(filled) | {"norm_topk_prob": cls.renormalizes}


class Qwen2Moe(QwenMoe, Qwen2):
    name = "qwen2moe"
    models = {"qwen2_moe": Model("Qwen2MoeForCausalLM", DEFAULTS)}
    keys = (*QwenMoe.keys, SHARED_EXPERT)
    untied = "qwen2_moe"
    quirks = {"qwen2_moe": MOE_QUIRKS}
    bias_key = "qkv_bias"
    renormalizes = False
    head = "always"


class Qwen3Moe(QwenMoe, Qwen3):
    name = "qwen3moe"
    models = {"qwen3_moe": Model("Qwen3MoeForCausalLM", DEFAULTS)}
    untied = "qwen3_moe"
    quirks = {"qwen3_moe": MOE_QUIRKS}


class Qwen2Vl(MultimodalRope, Qwen2):
    name = "qwen2vl"
    models = {
        **dict.fromkeys(("qwen2_vl", "qwen2_vl_text"), Model("Qwen2VLForConditionalGeneration", _VL2)),
        **dict.fromkeys(("qwen2_5_vl", "qwen2_5_vl_text"), Model("Qwen2_5_VLForConditionalGeneration", _VL2)),
    }
    untied = " ".join(models)
    quirks = {"qwen2_vl qwen2_5_vl": Quirks(misses_model_prefix=True)}
    plain = Qwen2
    default_sections = [16, 24, 24]
    interleaved = False


class Qwen3Vl(MultimodalRope, Qwen3):
    name = "qwen3vl"
    models = {"qwen3_vl_text": Model("Qwen3VLForConditionalGeneration", _VL3 | {"head_dim": 128})}
    multimodal = {"qwen3_vl": Multimodal("Qwen3VLForConditionalGeneration", Qwen3Tower.shapes)}
    untied = "qwen3_vl qwen3_vl_text"
    quirks = {"qwen3_vl": Quirks(unquantized_towers=(SGLANG,), quantized_towers=(VLLM,), misses_model_prefix=True)}
    plain = Qwen3
    default_sections = [24, 20, 20]


class Qwen3VlMoe(MultimodalRope, Qwen3Moe):
    name = "qwen3vlmoe"
    models = {"qwen3_vl_moe_text": Model("Qwen3VLMoeForConditionalGeneration", _VL3 | {"norm_topk_prob": True})}
    untied = ""
    quirks = {
        "qwen3_vl_moe": MOE_QUIRKS._replace(
            stacks="transposed", transposed_at_load=True, unquantized_routers=(SGLANG, TRANSFORMERS)
        )
    }
    shape_checks = False
    plain = Qwen3Moe
    default_sections = Qwen3Vl.default_sections
