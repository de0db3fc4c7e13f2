"""Cohere 2: the attention and the MLP side by side after one LayerNorm, with RoPE only in the sliding layers."""

from quantkit.architectures.gguf.architecture import Architecture, GgufContents, Key
from quantkit.architectures.gguf.windows import describe_windows, rebuild_windows, stated_sliding_layers
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description
from quantkit.core.checkpoint import Json

_DEFAULTS = {"logit_scale": 0.0625, "layer_norm_eps": 1e-5, "rope_theta": 1e4, "sliding_window": 4096}


class Cohere2(Architecture):
    name = "cohere2"
    models = {"cohere2": Model("Cohere2ForCausalLM", _DEFAULTS | {"max_position_embeddings": 8192})}
    keys = (
        *(key for key in Architecture.keys if key.config != "rms_norm_eps"),
        Key("attention.layer_norm_epsilon", "layer_norm_eps", "f32"),
        Key("logit_scale", "logit_scale", "f32"),
    )
    fixed = {"attention_bias": False}
    norms = {"input_layernorm": "attn_norm"}
    head = "never"
    shape_checks = False

    def describe(self) -> Description:
        self.require_default_head_dim()
        self.config.require(self.config.real("logit_scale") > 0, "logit_scale", "treats 0 as 1")
        out = super().describe()
        describe_windows(self.config, stated_sliding_layers(self.config, self.layers, 4), out)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        return super().rebuild_config(found) | rebuild_windows(found.keys, 4)
