"""Granite's dense models: Llama with four constant multipliers."""

from quantkit.architectures.families.llama import Llama
from quantkit.architectures.gguf.architecture import GgufContents, Key
from quantkit.architectures.gguf.layer_lists import read_kv_heads
from quantkit.architectures.gguf.mamba import MIXER_KEYS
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
SHARED_WIDTH = "expert_shared_feed_forward_length"
USES_ROPE = "rope.scaling.finetuned"
"""In Granite's architectures, llama.cpp takes this key as the switch for RoPE."""
_DEFAULTS = Llama.models["llama"].defaults | {key.config: 1.0 for key in _MULTIPLIERS}


class Granite(Llama):
    name = "granite"
    models = {"granite": Model("GraniteForCausalLM", _DEFAULTS)}
    untied = "granite"
    keys = (*Llama.keys, *_MULTIPLIERS)
    other_keys = " ".join((*MIXER_KEYS, SHARED_WIDTH))  # files of dense Granite 4 have these, and do not use them

    def describe(self) -> Description:
        for key in _MULTIPLIERS:
            self.config.require(
                self.config.real(key.config) > 0, key.config, "treats 0 as not set, and uses its default"
            )
        return super().describe()

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, attends = read_kv_heads(found.keys)  # files of Granite 4 give the heads for each layer
        related = keys.get("expert_count") or not keys.get(USES_ROPE, True) or not all(attends)
        if cls.name == Granite.name and related:
            fault = "holds a Granite model with experts or without RoPE, under the architecture of the dense ones"
            raise refuse("unknown-architecture", keys.origin, fault, "Convert from the original model.")
        head_size = cls.rebuild_attention(found._replace(keys=keys))["head_dim"]
        defaults = {key.gguf: 1.0 for key in _MULTIPLIERS} | {"attention.scale": head_size**-0.5}
        filled = keys.with_values({key: keys.get(key) or default for key, default in defaults.items()})
        return super().rebuild_config(found._replace(keys=filled))
