"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped SwiGLU."""

from quantkit.architectures.gguf.architecture import Architecture, GgufContents, Key
from quantkit.architectures.gguf.rope import rope_parameters
from quantkit.architectures.gguf.windows import describe_windows, rebuild_windows, sliding_layers
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, gated_mlp, linear
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

_DEFAULTS = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_TRUNCATE = "rope.scaling.yarn_truncate"
_PERIOD = 2


class GptOss(Architecture):
    name = "gpt-oss"
    models = {"gpt_oss": Model("GptOssForCausalLM", _DEFAULTS)}
    untied = "gpt_oss"
    shape_checks = False  # the checks know nothing of stacked biases
    keys = (
        *Architecture.keys,
        Key("expert_count", "num_local_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
        Key("expert_feed_forward_length", "intermediate_size"),
    )
    fixed = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": True}
    norms = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
    attention_bias = output_bias = True
    head = "always"

    def attention_slots(self, layer: int) -> list[Slot]:
        return [*super().attention_slots(layer), Slot("self_attn.sinks", "attn_sinks.weight", (self.heads,))]

    def mlp_slots(self, layer: int) -> list[Slot]:
        count, inner = self.config.count("num_local_experts"), self.config.count("intermediate_size")
        experts = gated_mlp("mlp.experts.{}", "_exps", self.hidden, inner, bias=True)
        router = linear("mlp.router", "ffn_gate_inp", (count, self.hidden), bias=True)
        return [*router, *(slot._replace(experts=count) for slot in experts)]

    def rope(self) -> Settings:
        """Return the parameters as llama.cpp applies them. It always rounds the bounds of YaRN's ramp."""
        return self._stated_rope().with_values({"truncate": True})

    def _stated_rope(self) -> Settings:
        stated = self.config.get("rope_parameters", self.config.get("rope_scaling")) is not None
        return rope_parameters(self.config if stated else self.config.with_values({"rope_parameters": _YARN}))

    def describe(self) -> Description:
        out, rope = super().describe(), self._stated_rope()
        describe_windows(self.config, sliding_layers(self.config, self.layers, _PERIOD), out)
        if rope.get("rope_type") == "yarn":
            out.keys[_TRUNCATE] = Value("bool", bool(rope.get("truncate", True)))
            if not out.keys[_TRUNCATE].data:
                out.warnings.append(
                    "llama.cpp ignores YaRN's truncate: false, so some RoPE frequencies differ from "
                    "transformers'. Every GGUF of gpt-oss runs that way."
                )
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, config = found.keys, super().rebuild_config(found)
        if config["rope_parameters"]["rope_type"] == "yarn":  # older files lack the key, and come from such models
            config["rope_parameters"]["truncate"] = bool(keys.get(_TRUNCATE, False))
        return config | rebuild_windows(keys, _PERIOD)
