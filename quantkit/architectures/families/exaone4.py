"""EXAONE 4: post-norm layers. The 32B model has sliding layers, and RoPE only in those."""

from quantkit.architectures.gguf.architecture import Architecture, GgufContents
from quantkit.architectures.gguf.layer_lists import FULL
from quantkit.architectures.gguf.windows import (
    PATTERN,
    WINDOW,
    describe_windows,
    rebuild_windows,
    stated_sliding_layers,
)
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description
from quantkit.core.checkpoint import Json

_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "sliding_window": 4096}
_LAYERS_OF_32B = 64


class Exaone4(Architecture):
    name = "exaone4"
    models = {"exaone4": Model("Exaone4ForCausalLM", _DEFAULTS)}
    untied = "exaone4"
    scalings = ("linear", "yarn", "llama3")
    other_keys = f"{WINDOW} {PATTERN}"
    norms = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
    head_norms = True
    shape_checks = False

    def describe(self) -> Description:
        self.require_default_head_dim()
        config, out, slides = self.config, super().describe(), self.layers == _LAYERS_OF_32B
        how = f"has a window if and only if the model has {_LAYERS_OF_32B} layers"
        config.require(bool(config.get("sliding_window")) == slides, "sliding_window", how)
        if slides:
            describe_windows(config, stated_sliding_layers(config, self.layers, 4), out)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        if (layers := config["num_hidden_layers"]) == _LAYERS_OF_32B:
            return config | rebuild_windows(found.keys, 4)
        return config | {"sliding_window": None, "layer_types": [FULL] * layers}
