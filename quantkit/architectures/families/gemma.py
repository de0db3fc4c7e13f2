"""Gemma 1, 2 and 3."""

from math import isclose
from typing import ClassVar

from quantkit.architectures.gguf.architecture import Architecture, GgufContents
from quantkit.architectures.gguf.rope import rope_parameters
from quantkit.architectures.gguf.transforms import Plus
from quantkit.architectures.record import Family, Model, Multimodal
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.towers import gemma3_vision
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

_SHARED = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_FULL, _SLIDING = "full_attention", "sliding_attention"


class Gemma(Family):
    models = {"gemma": Model("GemmaForCausalLM", {"head_dim": 256})}


class _Gemma(Architecture):
    activation = "hidden_activation", ("gelu_pytorch_tanh", "gelu_new")
    norms = {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    norm_transform = Plus(1.0)
    layers_of_27b: ClassVar[int]

    @classmethod
    def query_scalar(cls, layers: int, hidden: int, heads: int, head_size: int) -> int:
        """Return llama.cpp's query_pre_attn_scalar. GGUF has no key for it, so the 27B model is known by its depth."""
        return hidden // heads if layers == cls.layers_of_27b else head_size

    def require_period(self, period: int) -> None:
        types = [_SLIDING if (layer + 1) % period else _FULL for layer in range(self.layers)]
        regular = self.config.get("layer_types", types) == types
        self.config.require(regular, "layer_types", f"ends every {period} layers with one of full attention")

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        scalar = self.query_scalar(self.layers, self.hidden, self.heads, self.head_size)
        matches = isclose(config.real("query_pre_attn_scalar"), scalar)
        config.require(matches, "query_pre_attn_scalar", f"takes {scalar}")
        config.require(not config.get("use_bidirectional_attention"), "use_bidirectional_attention", "is causal")
        out.keys["attention.sliding_window"] = Value("u32", config.count("sliding_window"))
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        sizes = (config[key] for key in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"))
        return config | {"query_pre_attn_scalar": cls.query_scalar(*sizes)}


class Gemma2(_Gemma):
    name = "gemma2"
    models = {
        "gemma2": Model("Gemma2ForCausalLM", _SHARED | _CAPS | {"max_position_embeddings": 8192, "rope_theta": 1e4})
    }
    layers_of_27b = 46
    head = "never"

    def describe(self) -> Description:
        out = super().describe()
        self.require_period(2)
        for key in _CAPS:
            self.config.require(bool(self.config.get(key)), key, "always caps these logits")
            out.keys[key] = Value("f32", self.config.real(key))
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        caps = {key: found.keys.real(key, default) for key, default in _CAPS.items()}
        window = found.keys.count("attention.sliding_window", 4096)
        return super().rebuild_config(found) | caps | {"sliding_window": window}


class Gemma3(_Gemma):
    name = "gemma3"
    models = {
        "gemma3_text": Model(
            "Gemma3ForCausalLM", _SHARED | {"max_position_embeddings": 131072, "rope_theta": 1e6, "vocab_size": 262208}
        )
    }
    multimodal = {
        "gemma3": Multimodal(
            "Gemma3ForConditionalGeneration", gemma3_vision, "language_model.model.", "language_model.lm_head.weight"
        )
    }
    layers_of_27b = 62
    head_norms = True

    def rope(self) -> Settings:
        """Return the RoPE parameters of the layers with full attention."""
        full = self.config.section("rope_parameters").section(_FULL).values
        return rope_parameters(self.config.with_values({"rope_parameters": full}))

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        types = config.get("layer_types")
        period = (
            [*types, _FULL].index(_FULL) + 1 if isinstance(types, list) else config.count("sliding_window_pattern", 6)
        )
        self.require_period(period)
        config.require(not config.get("attn_logit_softcapping"), "attn_logit_softcapping", "does not cap attention")
        local = config.section("rope_parameters").section(_SLIDING)
        local.require(local.get("rope_type", "default") == "default", "rope_type", "does not scale sliding layers")
        out.keys["attention.sliding_window_pattern"] = Value("u32", period)
        local_theta = local.real("rope_theta", config.real("rope_local_base_freq", 1e4))
        out.keys["rope.freq_base_swa"] = Value("f32", local_theta)
        if config.get("final_logit_softcapping"):
            out.keys["final_logit_softcapping"] = Value("f32", config.real("final_logit_softcapping"))
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, config = found.keys, super().rebuild_config(found)
        window = keys.count("attention.sliding_window", 0, least=0)
        period = keys.get("attention.sliding_window_pattern")
        local = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base_swa", 1e4)}
        return config | {
            "sliding_window": window or config["max_position_embeddings"],
            "sliding_window_pattern": 1 if not window else period if isinstance(period, int) and period > 0 else 6,
            "final_logit_softcapping": keys.real("final_logit_softcapping", 0) or None,
            "rope_parameters": {_FULL: config["rope_parameters"], _SLIDING: local},
        }
