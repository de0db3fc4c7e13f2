"""OLMo 2: post-norm layers, with a QK-norm across all the heads."""

from quantkit.architectures.families.llama import Llama
from quantkit.architectures.gguf.architecture import Architecture, GgufContents
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description
from quantkit.core.checkpoint import Json
from quantkit.core.errors import refuse


class Olmo2(Architecture):
    name = "olmo2"
    models = {"olmo2": Model("Olmo2ForCausalLM", Llama.models["llama"].defaults | {"rms_norm_eps": 1e-5})}
    untied = "olmo2"
    norms = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
    head_norms = qk_norm_across_heads = True
    head = "always"

    def describe(self) -> Description:
        self.require_default_head_dim()
        self.config.require(not self.config.get("attention_bias"), "attention_bias", "has no biases")
        return super().describe()

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        if found.keys.get("attention.sliding_window"):
            fault = "holds OLMo 3, which shares OLMo 2's architecture name but has a sliding window"
            raise refuse("unknown-architecture", found.keys.origin, fault, "Convert from the original model.")
        return super().rebuild_config(found)
