"""Llama, Mistral and Mixtral."""

from collections.abc import Mapping
from typing import ClassVar

from quantkit.architectures.gguf.architecture import (
    Architecture,
    Found,
    Model,
    Slot,
    changed,
    gated_mlp,
    routed_experts,
)
from quantkit.architectures.gguf.settings import Description
from quantkit.architectures.gguf.transforms import Interleave
from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.encodings.rearranged import Transform
from quantkit.io.containers.gguf import Value

_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_MIXTRAL = _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}
_MIXTRAL_NAMES = {".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."}


class Llama(Architecture):
    name = "llama"
    models: ClassVar[Mapping[str, Model]] = {
        "llama": Model("LlamaForCausalLM", _LLAMA),
        "mistral": Model("MistralForCausalLM", _MISTRAL | {"sliding_window": 4096}),
        "mixtral": Model("MixtralForCausalLM", _MIXTRAL),
    }
    scalings = ("linear", "yarn", "llama3", "longrope")
    attention_bias = output_bias = None

    @property
    def experts(self) -> int:
        if self.config.get("model_type") != "mixtral":
            return 0
        count = self.config.count("num_local_experts")
        limits.GGUF_EXPERTS.check(count, self.config.origin)
        return count

    def attention_slots(self, layer: int) -> list[Slot]:
        def pair_up(slot: Slot) -> Transform | None:
            """transformers turns element j with j + D/2, and llama.cpp 2j with 2j + 1."""
            turned = slot.tensor.startswith(("attn_q.", "attn_k."))
            return Interleave(int(len(slot.shape) == 1), 2, self.head_size // 2) if turned else None

        self.config.require(self.head_size % 2 == 0, "head_dim", "turns pairs of elements")
        return changed(super().attention_slots(layer), pair_up)

    def mlp_slots(self, layer: int) -> list[Slot]:
        inner = self.config.count("intermediate_size")
        if self.experts:
            return routed_experts(self.experts, self.hidden, inner)
        return gated_mlp("mlp", "", self.hidden, inner, bias=None)

    def saved_name(self, name: str) -> str:
        for old, new in _MIXTRAL_NAMES.items() if self.experts else ():
            name = name.replace(old, new)
        return super().saved_name(name)

    def ignored_window(self) -> int:
        return 0 if self.config.get("model_type") == "llama" else self.config.count("sliding_window", 0, least=0)

    def describe(self) -> Description:
        out = super().describe()
        if self.experts:
            out.keys["expert_count"] = Value("u32", self.experts)
            out.keys["expert_used_count"] = Value("u32", self.config.count("num_experts_per_tok"))
        return out

    @classmethod
    def rebuild_config(cls, found: Found) -> Json:
        config = super().rebuild_config(found)
        if experts := found.keys.count("expert_count", 0, least=0):
            used = found.keys.count("expert_used_count")
            return config | {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": used}
        biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
        return config | {key: tensor in found.tensors for key, tensor in biases.items()}
