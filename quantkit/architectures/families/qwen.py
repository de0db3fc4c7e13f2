"""Qwen2 and Qwen3, dense and with experts."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from quantkit.architectures.gguf.architecture import (
    Architecture,
    Found,
    Key,
    Model,
    Slot,
    gated_mlp,
    linear,
    routed_experts,
)
from quantkit.architectures.gguf.settings import Description, Settings
from quantkit.core.checkpoint import Json

DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 4096}
SHARED_EXPERT = Key("expert_shared_feed_forward_length", "shared_expert_intermediate_size")


class Qwen2(Architecture):
    name = "qwen2"
    models: ClassVar[Mapping[str, Model]] = {"qwen2": Model("Qwen2ForCausalLM", DEFAULTS)}
    attention_bias = True

    def describe(self) -> Description:
        self.require_full_heads()
        return super().describe()


class Qwen3(Architecture):
    name = "qwen3"
    models: ClassVar[Mapping[str, Model]] = {"qwen3": Model("Qwen3ForCausalLM", DEFAULTS | {"head_dim": 128})}
    head_norms = True


class Routed(Architecture):
    """What Qwen's models with experts share. Every layer has them."""

    keys: ClassVar[Sequence[Key]] = (
        *Architecture.keys,
        Key("expert_count", "num_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
        Key("expert_feed_forward_length", "moe_intermediate_size"),
    )
    renormalizes = True

    def __init__(self, config: Settings) -> None:
        # transformers saves the count under either name, and no layer uses the dense width.
        fallbacks = {"num_experts": "num_local_experts", "intermediate_size": "moe_intermediate_size"}
        filled = {key: config.get(key, config.get(other)) for key, other in fallbacks.items()}
        super().__init__(Settings({**config.values, **filled}, config.origin))

    def mlp_slots(self, layer: int) -> list[Slot]:
        slots = routed_experts(self.setting("expert_count"), self.hidden, self.setting("expert_feed_forward_length"))
        if SHARED_EXPERT in self.keys:
            slots += gated_mlp("mlp.shared_expert", "_shexp", self.hidden, self.setting(SHARED_EXPERT.gguf))
            [gate] = linear("mlp.shared_expert_gate", "ffn_gate_inp_shexp", (1, self.hidden))
            slots.append(gate._replace(pieces=((gate.tensor, (self.hidden,)),)))
        return slots

    def describe(self) -> Description:
        config = self.config
        how = f"{'always' if self.renormalizes else 'never'} renormalizes the chosen experts' weights"
        config.require(bool(config.get("norm_topk_prob")) == self.renormalizes, "norm_topk_prob", how)
        config.require(not config.get("mlp_only_layers"), "mlp_only_layers", "gives every layer experts")
        config.require(config.count("decoder_sparse_step", 1) == 1, "decoder_sparse_step", "gives every layer experts")
        return super().describe()

    @classmethod
    def rebuild_config(cls, found: Found) -> Json:
        keys = found.keys
        dense = keys.count("feed_forward_length", keys.get("expert_feed_forward_length"))
        widths = {  # what llama.cpp assumes in older files
            "feed_forward_length": dense,
            "expert_feed_forward_length": dense // keys.count("expert_used_count"),
            SHARED_EXPERT.gguf: dense,
        }
        filled = found._replace(keys=Settings({**widths, **keys.values}, keys.origin))
        return super().rebuild_config(filled) | {"norm_topk_prob": cls.renormalizes}


class Qwen2Moe(Routed, Qwen2):
    name = "qwen2moe"
    models: ClassVar[Mapping[str, Model]] = {"qwen2_moe": Model("Qwen2MoeForCausalLM", DEFAULTS)}
    keys: ClassVar[Sequence[Key]] = (*Routed.keys, SHARED_EXPERT)
    renormalizes = False
    head = "always"


class Qwen3Moe(Routed, Qwen3):
    name = "qwen3moe"
    models: ClassVar[Mapping[str, Model]] = {"qwen3_moe": Model("Qwen3MoeForCausalLM", DEFAULTS)}
