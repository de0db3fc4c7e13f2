"""ByteDance's Seed-OSS."""

from quantkit.architectures.gguf.architecture import Architecture, GgufContents
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Settings
from quantkit.core.checkpoint import Json

_DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "attention_bias": True}


class SeedOss(Architecture):
    name = "seed_oss"
    models = {"seed_oss": Model("SeedOssForCausalLM", _DEFAULTS)}
    untied = "seed_oss"
    fixed = {"attention_out_bias": False, "mlp_bias": False}
    norms = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.attention_bias = bool(config.get("attention_bias"))

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        return super().rebuild_config(found) | {"attention_bias": "blk.0.attn_q.bias" in found.tensors}
