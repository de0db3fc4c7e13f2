"""Granite's dense models: Llama with four constant multipliers."""

from quantkit.architectures.families.llama import Llama
from quantkit.architectures.gguf.architecture import GgufContents, Key
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description
from quantkit.core.checkpoint import Json
from quantkit.core.errors import refuse

_MULTIPLIERS = (
    Key("embedding_scale", "embedding_multiplier", "f32"),
    Key("attention.scale", "attention_multiplier", "f32"),
    Key("residual_scale", "residual_multiplier", "f32"),
    Key("logit_scale", "logits_scaling", "f32"),
)
_DEFAULTS = Llama.models["llama"].defaults | {key.config: 1.0 for key in _MULTIPLIERS}


class Granite(Llama):
    name = "granite"
    models = {"granite": Model("GraniteForCausalLM", _DEFAULTS)}
    untied = "granite"
    keys = (*Llama.keys, *_MULTIPLIERS)

    def describe(self) -> Description:
        for key in _MULTIPLIERS:
            self.config.require(
                self.config.real(key.config) > 0, key.config, "treats 0 as not set, and uses its default"
            )
        return super().describe()

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys = found.keys
        # In this architecture, llama.cpp uses `finetuned` as the switch for RoPE.
        if keys.get("expert_count") or not keys.get("rope.scaling.finetuned", True):
            fault = "holds a Granite model with experts or without RoPE"
            raise refuse("unknown-architecture", keys.origin, fault, "Convert from the original model.")
        kv_heads = keys.get("attention.head_count_kv")
        if isinstance(kv_heads, list) and len(set(kv_heads)) == 1:  # files of dense Granite 4 give it for each layer
            keys = keys.with_values({"attention.head_count_kv": kv_heads[0]})
        head_size = cls.rebuild_attention(found._replace(keys=keys))["head_dim"]
        defaults = {"embedding_scale": 1.0, "residual_scale": 1.0, "attention.scale": head_size**-0.5}
        filled = keys.with_values({key: keys.get(key) or default for key, default in defaults.items()})
        return super().rebuild_config(found._replace(keys=filled))
