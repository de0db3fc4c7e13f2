"""Phi-3 and Phi-4, whose projections stay fused, and Phi-3.5-MoE."""

from quantkit.architectures.gguf.architecture import Architecture, GgufContents, Key
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, fused_mlp, linear, mixtral_name, routed_experts
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

_ORIGINAL = "original_max_position_embeddings"
_DEFAULTS = {"max_position_embeddings": 4096, _ORIGINAL: 4096, "rms_norm_eps": 1e-5, "rope_theta": 1e4}


class Phi3(Architecture):
    name = "phi3"
    models = {"phi3": Model("Phi3ForCausalLM", _DEFAULTS)}
    untied = "phi3"
    scalings = ("longrope",)
    bias_key = None
    partial_rotary = True

    def attention_slots(self, layer: int) -> list[Slot]:
        return self.fused_attention_slots()

    def mlp_slots(self, layer: int) -> list[Slot]:
        return fused_mlp(self.hidden, self.config.count("intermediate_size"))

    def rope(self) -> Settings:
        rope = super().rope()
        is_older_name = rope.get("rope_type") in ("su", "yarn")
        return rope.with_values({"rope_type": "longrope"}) if is_older_name else rope

    def ignored_window(self) -> int:
        return self.config.count("sliding_window", 0, least=0)

    def describe(self) -> Description:
        self.require_default_head_dim()
        out = super().describe()
        out.keys["rope.scaling.original_context_length"] = Value("u32", self.config.count(_ORIGINAL))
        out.keys["attention.sliding_window"] = Value("u32", self.ignored_window())
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys = found.keys
        return super().rebuild_config(found) | {
            _ORIGINAL: keys.count("rope.scaling.original_context_length", keys.count("context_length")),
            "sliding_window": keys.count("attention.sliding_window", 0, least=0) or None,
        }


class PhiMoe(Architecture):
    name = "phimoe"
    models = {"phimoe": Model("PhimoeForCausalLM", {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6})}
    untied = "phimoe"
    keys = (
        *Architecture.keys,
        Key("expert_count", "num_local_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
    )
    fixed = {"attention_bias": True, "lm_head_bias": True}
    other_keys = "attention.sliding_window"
    scalings = ("longrope",)
    attention_bias = output_bias = True
    head = "always"
    shape_checks = False

    def outer_slots(self, vocabulary: int) -> list[Slot]:
        biases = (
            Slot("norm.bias", "output_norm.bias", (self.hidden,)),
            Slot("lm_head.bias", "output.bias", (vocabulary,)),
        )
        return [*super().outer_slots(vocabulary), *biases]

    def norm_slots(self) -> list[Slot]:
        return [slot for name, tensor in self.norms.items() for slot in linear(name, tensor, (self.hidden,), bias=True)]

    def mlp_slots(self, layer: int) -> list[Slot]:
        return routed_experts(self.setting("expert_count"), self.hidden, self.setting("feed_forward_length"))

    def saved_name(self, name: str) -> str:
        return super().saved_name(mixtral_name(name))

    def rope(self) -> Settings:
        rope = super().rope()
        return rope.with_values({"attention_factor": rope.get("short_mscale")})

    def ignored_window(self) -> int:
        return self.config.count("sliding_window", 0, least=0)

    def describe(self) -> Description:
        self.require_default_head_dim()
        rope, out = self.rope(), super().describe()
        rope.require(rope.get("long_mscale") == rope.get("short_mscale"), "long_mscale", "uses short_mscale throughout")
        out.differences.append(
            "llama.cpp runs PhiMoE with RMSNorm in place of LayerNorm, and weights the chosen experts by a softmax "
            "in place of SparseMixer."
        )
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        if scale := config["rope_parameters"].pop("attention_factor", None):
            config["rope_parameters"] |= {"short_mscale": scale, "long_mscale": scale}
        return config
