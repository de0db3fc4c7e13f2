"""Llama 4: chunked attention, no RoPE in every fourth layer, and a shared expert beside the routed ones."""

from functools import cached_property

from quantkit.architectures.gguf.architecture import Architecture, GgufContents, Key
from quantkit.architectures.gguf.windows import WINDOW, periodic
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import Slot, gated_mlp, linear
from quantkit.core.checkpoint import Json
from quantkit.core.errors import refuse
from quantkit.io.containers.gguf import Value

_DEFAULTS = {
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "use_qk_norm": True,
    "attn_temperature_tuning": True,
    "attention_chunk_size": 8192,
}
_STEP = "interleave_moe_layer_step"
_PERIOD = 4
_MAVERICK_EXPERTS = 128  # GGUF has no key for use_qk_norm, so llama.cpp knows the model without it by this count


class Llama4(Architecture):
    name = "llama4"
    models = {"llama4_text": Model("Llama4ForCausalLM", _DEFAULTS)}
    untied = "llama4 llama4_text"
    shape_checks = False  # the checks know an MLP only under other names
    keys = (
        *(key for key in Architecture.keys if key.gguf != "feed_forward_length"),
        Key("feed_forward_length", "intermediate_size_mlp"),
        Key("expert_feed_forward_length", "intermediate_size"),
        Key("expert_count", "num_local_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
    )
    fixed = {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1, "attention_bias": False}
    scalings = ("linear", "yarn", "llama3")

    @cached_property
    def expert_layers(self) -> list[int]:
        if not isinstance(stated := self.config.get("moe_layers"), list):
            return self._every(self.config.count(_STEP, 1))
        return stated

    def _every(self, step: int) -> list[int]:
        return list(range(step - 1, self.layers, step))

    def mlp_slots(self, layer: int) -> list[Slot]:
        if layer not in self.expert_layers:
            return gated_mlp("feed_forward", "", self.hidden, self.config.count("intermediate_size_mlp"))
        count, inner = self.config.count("num_local_experts"), self.config.count("intermediate_size")
        experts = gated_mlp("feed_forward.experts.{}", "_exps", self.hidden, inner)
        return [
            *linear("feed_forward.router", "ffn_gate_inp", (count, self.hidden)),
            *(slot._replace(experts=count) for slot in experts),
            *gated_mlp("feed_forward.shared_expert", "_shexp", self.hidden, inner),
        ]

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        experts = config.count("num_local_experts", least=0)
        config.require(experts > 0, "num_local_experts", "needs experts")
        normed = bool(config.get("use_qk_norm")) == (experts != _MAVERICK_EXPERTS)
        config.require(
            normed, "use_qk_norm", f"normalizes queries and keys unless there are {_MAVERICK_EXPERTS} experts"
        )
        config.require(bool(config.get("attn_temperature_tuning")), "attn_temperature_tuning", "always applies it")
        config.require(bool(config.get("attention_chunk_size")), "attention_chunk_size", "always attends in chunks")
        self._require_period()
        step = next((layer + 1 for layer in range(self.layers) if layer in self.expert_layers), self.layers + 1)
        config.require(self.expert_layers == self._every(step), "moe_layers", "has experts at a fixed interval")
        out.keys[_STEP] = Value("u32", step)
        return out

    def _require_period(self) -> None:
        config = self.config
        interval = config.count("no_rope_layer_interval", _PERIOD)
        rotates, stated = periodic(self.layers, _PERIOD), periodic(self.layers, interval)
        key = "no_rope_layers" if config.get("no_rope_layers") else "no_rope_layer_interval"
        config.require((config.get("no_rope_layers") or stated) == rotates, key, "omits RoPE in every fourth layer")
        types = ["chunked_attention" if each else "full_attention" for each in rotates]
        config.require(config.get("layer_types", types) == types, "layer_types", "chunks the layers that have RoPE")

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, config = found.keys, super().rebuild_config(found)
        if keys.get(WINDOW) == 0:
            fault = "holds a Llama 4 model without chunked attention"
            raise refuse("unknown-architecture", keys.origin, fault, "Convert from the original model.")
        return config | {_STEP: keys.count(_STEP), "use_qk_norm": config["num_local_experts"] != _MAVERICK_EXPERTS}
