"""Granite with experts, with a shared MLP beside them, and with Mamba-2 mixers (Granite 4)."""

from quantkit.architectures.families.granite import SHARED_WIDTH, USES_ROPE, Granite
from quantkit.architectures.gguf.architecture import GgufContents
from quantkit.architectures.gguf.layer_lists import (
    FULL,
    HYBRID_TYPES,
    KV_HEADS,
    LINEAR,
    count_by_layer,
    layer_types,
    read_kv_heads,
)
from quantkit.architectures.gguf.mamba import PREFIXED_SIZES, Mixer
from quantkit.architectures.gguf.rows import split_slot
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, routed_experts, under
from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

_DEFAULTS = Granite.models["granite"].defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}
_SHARED = "shared_intermediate_size"


class GraniteMoe(Granite):
    name = "granitemoe"
    models = {
        "granitemoe": Model("GraniteMoeForCausalLM", _DEFAULTS),
        "granitemoeshared": Model("GraniteMoeSharedForCausalLM", _DEFAULTS),
    }
    untied = "granitemoe granitemoeshared"
    shape_checks = False

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.experts = config.count("num_local_experts", 0, least=0)
        self.shared = 0 if config.get("model_type") == "granitemoe" else config.count(_SHARED, 0, least=0)

    def mlp_slots(self, layer: int) -> list[Slot]:
        hidden, width, suffix = self.hidden, self.shared, "_shexp" if self.experts else ""
        fused = Slot("shared_mlp.input_linear.weight", f"ffn_gate_up{suffix}.weight", (2 * width, hidden))
        shared = [
            split_slot(fused, {f"ffn_{x}{suffix}.weight": (width,) for x in ("gate", "up")}),
            Slot("shared_mlp.output_linear.weight", f"ffn_down{suffix}.weight", (hidden, width)),
        ]
        router, *experts = routed_experts(self.experts, hidden, self.config.count("intermediate_size"))
        routed = [
            router._replace(name="block_sparse_moe.router.layer.weight"),
            *(slot._replace(name=slot.name.replace("mlp.", "block_sparse_moe.")) for slot in experts),
        ]
        return (routed if self.experts else []) + (shared if width else [])

    def check_limits(self) -> None:
        super().check_limits()
        limits.GGUF_EXPERTS.check(self.experts, self.config.origin)

    def ignored_window(self) -> int:
        return 0

    def describe(self) -> Description:
        out = super().describe()
        if self.experts:
            used = self.config.count("num_experts_per_tok")
            counts = {"expert_count": self.experts, "expert_used_count": used, SHARED_WIDTH: self.shared}
        else:  # the shared MLP is the only one
            self.config.require(self.name != GraniteMoe.name, "num_local_experts", "needs experts")
            counts = {"feed_forward_length": self.config.count(_SHARED)}
        out.keys |= {key: Value("u32", count) for key, count in counts.items()}
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys = found.keys
        experts = keys.count("expert_count", 0, least=int(cls is GraniteMoe))
        shared = keys.count(SHARED_WIDTH if experts else "feed_forward_length", 0, least=0)
        return super().rebuild_config(found) | {
            "model_type": "granitemoeshared" if shared else "granitemoe",
            "attention_bias": any(name.endswith(".attn_q.bias") for name in found.tensors),
            "num_local_experts": experts,
            "num_experts_per_tok": keys.count("expert_used_count") if experts else 0,
            **({_SHARED: shared} if shared else {}),
        }


class GraniteHybrid(GraniteMoe):
    name = "granitehybrid"
    models = {"granitemoehybrid": Model("GraniteMoeHybridForCausalLM", _DEFAULTS | PREFIXED_SIZES | {_SHARED: 1024})}
    untied = "granitemoehybrid"
    fixed = {"mamba_expand": 2, "mamba_conv_bias": True, "mamba_proj_bias": False}
    scalings = ("linear", "yarn", "llama3")  # type: ignore[assignment]

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        limits.GGUF_LAYERS.check(self.layers, config.origin)
        key = "layers_block_type" if config.get("layers_block_type") else "layer_types"
        self.types = layer_types(config, key, self.layers, HYBRID_TYPES) if config.get(key) else [LINEAR] * self.layers
        self.uses_rope = config.get("position_embedding_type") == "rope"
        if self.uses_rope and LINEAR not in self.types:  # llama.cpp runs these as the older Granite models
            self.name = GraniteMoe.name if self.experts else Granite.name  # type: ignore[misc]

    @property
    def mixer(self) -> Mixer:
        return Mixer._make([*map(self.config.count, PREFIXED_SIZES), 2 * self.hidden])

    def attention_slots(self, layer: int) -> list[Slot]:
        if self.types[layer] == FULL:
            return super().attention_slots(layer)
        return under("mamba.", self.mixer.slots(self.hidden))

    def describe(self) -> Description:
        out = super().describe()
        if self.name == GraniteHybrid.name:
            self.mixer.describe(self.config, out)
            out.keys[KV_HEADS] = count_by_layer(self.kv_heads, (each == FULL for each in self.types))
            out.keys[USES_ROPE] = Value("bool", self.uses_rope)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, config = found.keys, super().rebuild_config(found)
        uses_rope = keys.get(USES_ROPE, True)
        if config["rope_parameters"].pop("partial_rotary_factor", None) and uses_rope:  # as in Bamba's files
            raise keys.wrong("rope.dimension_count", "the size of a whole head, as Granite has it,")
        return (
            config
            | Mixer.read(keys).prefixed_config()
            | {
                "model_type": "granitemoehybrid",
                _SHARED: config.get(_SHARED, 0),
                "layer_types": ["attention" if each else "mamba" for each in read_kv_heads(keys)[1]],
                "position_embedding_type": "rope" if uses_rope else "nope",
            }
        )
