"""Gemma 1, 2 and 3, and what Gemma 3n and Gemma 4 have in common."""

from functools import cached_property
from math import isclose
from typing import ClassVar

from quantkit.architectures.gguf.architecture import Architecture, GgufContents
from quantkit.architectures.gguf.layer_lists import FULL, SLIDING, read_counts
from quantkit.architectures.gguf.rope import rope_parameters
from quantkit.architectures.gguf.transforms import Plus
from quantkit.architectures.gguf.windows import (
    PATTERN,
    WINDOW,
    describe_windows,
    periodic,
    rebuild_windows,
    sliding_layers,
)
from quantkit.architectures.record import Model, Multimodal
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, gated_mlp, linear, norm
from quantkit.architectures.towers.siglip import Gemma3Tower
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
_GELU = "gelu_pytorch_tanh", "gelu_new"
_GEMMA = {
    "hidden_size": 3072,
    "intermediate_size": 24576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}


def full_rope(config: Settings) -> Settings:
    """Return the RoPE parameters of the layers with full attention."""
    full = config.section("rope_parameters").section(FULL).values
    return rope_parameters(config.with_values({"rope_parameters": full}))


def describe_local_rope(config: Settings, out: Description) -> None:
    local = config.section("rope_parameters").section(SLIDING)
    local.require(local.get("rope_type", "default") == "default", "rope_type", "does not scale sliding layers")
    out.keys["rope.freq_base_swa"] = Value("f32", local.real("rope_theta", config.real("rope_local_base_freq", 1e4)))


def rebuild_both_ropes(keys: Settings, full: Json) -> Json:
    return {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": keys.real("rope.freq_base_swa", 1e4)}}


class Gemma(Architecture):
    name = "gemma"
    models = {"gemma": Model("GemmaForCausalLM", _GEMMA)}
    activation = "hidden_act", (*_GELU, "gelu")  # the published configs say gelu, and mean its tanh approximation
    norm_transform = Plus(1.0)
    fixed = {"use_bidirectional_attention": False}
    head = "never"


class _Gemma(Architecture):
    activation = "hidden_activation", _GELU
    norms = {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    norm_transform = Plus(1.0)
    fixed = Gemma.fixed
    layers_of_27b: ClassVar[int]

    @classmethod
    def query_scalar(cls, layers: int, hidden: int, heads: int, head_size: int) -> int:
        """Return llama.cpp's query_pre_attn_scalar. GGUF has no key for it, so the 27B model is known by its depth."""
        return hidden // heads if layers == cls.layers_of_27b else head_size

    def require_period(self, period: int) -> None:
        regular = sliding_layers(self.config, self.layers, period) == periodic(self.layers, period)
        self.config.require(regular, "layer_types", f"ends every {period} layers with one of full attention")

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        scalar = self.query_scalar(self.layers, self.hidden, self.heads, self.head_size)
        matches = isclose(config.real("query_pre_attn_scalar"), scalar)
        config.require(matches, "query_pre_attn_scalar", f"takes {scalar}")
        out.keys[WINDOW] = Value("u32", config.count("sliding_window"))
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
        window = found.keys.count(WINDOW, 4096)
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
            "Gemma3ForConditionalGeneration",
            Gemma3Tower.shapes,
            "language_model.model.",
            "language_model.lm_head.weight",
        )
    }
    layers_of_27b = 62
    head_norms = True

    def rope(self) -> Settings:
        return full_rope(self.config)

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        period = config.count("sliding_window_pattern", 6)
        if isinstance(types := config.get("layer_types"), list):
            period = [*types, FULL].index(FULL) + 1
        self.require_period(period)
        config.require(not config.get("attn_logit_softcapping"), "attn_logit_softcapping", "does not cap attention")
        out.keys[PATTERN] = Value("u32", period)
        describe_local_rope(config, out)
        if config.get("final_logit_softcapping"):
            out.keys["final_logit_softcapping"] = Value("f32", config.real("final_logit_softcapping"))
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, config = found.keys, super().rebuild_config(found)
        window = keys.count(WINDOW, 0, least=0)
        period = keys.get(PATTERN)
        return config | {
            "sliding_window": window or config["max_position_embeddings"],
            "sliding_window_pattern": 1 if not window else period if isinstance(period, int) and period > 0 else 6,
            "final_logit_softcapping": keys.real("final_logit_softcapping", 0) or None,
            "rope_parameters": rebuild_both_ropes(keys, config["rope_parameters"]),
        }


class SharedKvGemma(Architecture):
    """Gemma 3n and 4. Their last layers may reuse earlier keys and values, and each layer may have an embedding."""

    keys = tuple(key for key in Architecture.keys if key.gguf != "feed_forward_length")
    activation = _Gemma.activation
    norms = _Gemma.norms
    shape_checks = False  # the checks assume that all layers have the same sizes
    period: ClassVar[int]
    """By default, the last of every so many layers has full attention."""

    @cached_property
    def slides(self) -> list[bool]:
        self.check_limits()
        return sliding_layers(self.config, self.layers, self.period)

    @cached_property
    def kv_layers(self) -> int:
        """The number of layers that compute their own keys and values."""
        return self.layers - self.config.count("num_kv_shared_layers", 0, least=0)

    @cached_property
    def input_size(self) -> int:
        """The size of each layer's own embedding, or 0."""
        return self.config.count("hidden_size_per_layer_input", 0, least=0)

    def attention_sizes(self, layer: int) -> tuple[int, int]:
        """Return the number of key and value heads, and the size of a head."""
        return self.kv_heads, self.head_size

    def mlp_size(self, layer: int) -> int:
        raise NotImplementedError

    def outer_slots(self, vocabulary: int) -> list[Slot]:
        width, rows = self.layers * self.input_size, self.config.count("vocab_size_per_layer_input", vocabulary or 1)
        [table] = linear("embed_tokens_per_layer", "per_layer_token_embd", (min(rows, vocabulary), width))
        inputs = [
            # Gemma 3n has no rows for its image and audio tokens. llama.cpp needs them, so they are left as zeros.
            table._replace(pieces=((table.tensor, (vocabulary, width)),)) if rows < vocabulary else table,
            *linear("per_layer_model_projection", "per_layer_model_proj", (width, self.hidden)),
            norm("per_layer_projection_norm", "per_layer_proj_norm", self.input_size),
        ]
        return [*super().outer_slots(vocabulary), *(inputs if width else ())]

    def layer_slots(self, layer: int) -> list[Slot]:
        inputs = [
            *linear("per_layer_input_gate", "inp_gate", (self.input_size, self.hidden)),
            *linear("per_layer_projection", "proj", (self.hidden, self.input_size)),
            norm("post_per_layer_input_norm", "post_norm", self.hidden),
        ]
        return [*super().layer_slots(layer), *(inputs if self.input_size else ())]

    def attention_slots(self, layer: int) -> list[Slot]:
        kv_heads, size = self.attention_sizes(layer)
        keys_and_values = [
            *linear("self_attn.k_proj", "attn_k", (kv_heads * size, self.hidden)),
            *linear("self_attn.v_proj", "attn_v", (kv_heads * size, self.hidden)),
            norm("self_attn.k_norm", "attn_k_norm", size),
        ]
        return [
            *linear("self_attn.q_proj", "attn_q", (self.heads * size, self.hidden)),
            norm("self_attn.q_norm", "attn_q_norm", size),
            # The published checkpoints have these in every layer, even where nothing reads them.
            *(slot._replace(optional=layer >= self.kv_layers) for slot in keys_and_values),
            *linear("self_attn.o_proj", "attn_output", (self.hidden, self.heads * size)),
        ]

    def mlp_slots(self, layer: int) -> list[Slot]:
        return gated_mlp("mlp", "", self.hidden, self.mlp_size(layer))

    def describe(self) -> Description:
        config, out, end = self.config, super().describe(), self.kv_layers
        causal = config.get("use_bidirectional_attention", False) in (False, "vision")
        config.require(causal, "use_bidirectional_attention", "is causal for text")
        shares_right = end == self.layers or (end >= 2 and self.slides[end - 2 : end] == [True, False])
        behaviour = "reuses the last two unshared layers, which must be a sliding one and then a full one"
        config.require(shares_right, "num_kv_shared_layers", behaviour)
        if self.input_size and config.count("vocab_size_per_layer_input") < config.count("vocab_size", 1):
            out.warnings.append(
                f"Tokens from {config.count('vocab_size_per_layer_input'):,} on, which stand for images and audio, "
                "have no per-layer embedding. They get zeros, where transformers takes the first token's."
            )
        widths = [self.mlp_size(layer) for layer in range(self.layers)]
        describe_windows(config, self.slides, out)
        out.keys |= {
            "feed_forward_length": Value("u32", widths if len(set(widths)) > 1 else widths[0]),
            "attention.shared_kv_layers": Value("u32", self.layers - end),
            "embedding_length_per_layer_input": Value("u32", self.input_size),
            # Without this key, llama.cpp caps the logits at 30.
            "final_logit_softcapping": Value("f32", config.real("final_logit_softcapping", 0)),
        }
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        return config | {
            "intermediate_size": read_counts(found.keys, "feed_forward_length", config["num_hidden_layers"])[0],
            **rebuild_windows(found.keys, cls.period),
            "final_logit_softcapping": found.keys.real("final_logit_softcapping", 30.0) or None,
            "vocab_size_per_layer_input": found.keys.count("vocab_size"),
        }
