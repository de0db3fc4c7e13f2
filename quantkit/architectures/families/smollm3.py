"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.gguf.windows import periodic
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description

_DEFAULTS = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 2e6}


class SmolLm3(Architecture):
    name = "smollm3"
    models = {"smollm3": Model("SmolLM3ForCausalLM", _DEFAULTS)}
    permutes_qk = True
    fixed = {"attention_bias": False, "mlp_bias": False}

    def describe(self) -> Description:
        config, how = self.config, "leaves RoPE out of every fourth layer"
        if (stated := config.get("no_rope_layers")) is None:
            config.require(config.count("no_rope_layer_interval", 4) == 4, "no_rope_layer_interval", how)
        else:
            usual = periodic(self.layers, 4)
            config.require(isinstance(stated, list) and stated[: self.layers] == usual, "no_rope_layers", how)
        return super().describe()

    def ignored_window(self) -> int:
        return self.config.count("sliding_window", 0, least=0) if self.config.get("use_sliding_window") else 0
