"""Llama, Mistral, Ministral and Mixtral."""

from functools import cached_property

from quantkit.architectures.gguf.architecture import Architecture, GgufContents
from quantkit.architectures.record import Model, Quirks
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import Slot, gated_mlp, mixtral_name, routed_experts
from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.core.engines import FOLDER_ENGINES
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


class Llama(Architecture):
    name = "llama"
    models = {
        "llama": Model("LlamaForCausalLM", _LLAMA),
        "mistral": Model("MistralForCausalLM", _MISTRAL | {"sliding_window": 4096}),
        "ministral": Model("MinistralForCausalLM", _MISTRAL | {"sliding_window": 4096}),
        "mixtral": Model("MixtralForCausalLM", _MIXTRAL),
    }
    untied = "llama mistral ministral mixtral"
    quirks = {
        "mixtral": Quirks(loads_split_experts=True, unquantized_routers=FOLDER_ENGINES, misses_model_prefix=True),
        "llama4": Quirks(
            permuted_qk=True, loads_split_experts=True, stacks="transposed", split_under_compressed_tensors=True
        ),
    }
    scalings = ("linear", "yarn", "llama3", "longrope")
    permutes_qk = True
    attention_bias = output_bias = None

    @cached_property
    def bias_key(self) -> str | None:  # type: ignore[override]
        return None if self.config.get("model_type") in ("mistral", "ministral", "mixtral") else "attention_bias"

    @property
    def is_mixtral(self) -> bool:
        return bool(self.config.get("model_type") == "mixtral")

    def mlp_slots(self, layer: int) -> list[Slot]:
        inner = self.config.count("intermediate_size")
        if self.is_mixtral:
            return routed_experts(self.config.count("num_local_experts"), self.hidden, inner)
        return gated_mlp("mlp", "", self.hidden, inner, bias=None)

    def saved_name(self, name: str) -> str:
        return super().saved_name(mixtral_name(name) if self.is_mixtral else name)

    def check_limits(self) -> None:
        super().check_limits()
        if self.is_mixtral:
            limits.GGUF_EXPERTS.check(self.config.count("num_local_experts"), self.config.origin)

    def ignored_window(self) -> int:
        return 0 if self.config.get("model_type") == "llama" else self.config.count("sliding_window", 0, least=0)

    def describe(self) -> Description:
        out = super().describe()
        if self.is_mixtral:
            out.keys["expert_count"] = Value("u32", self.config.count("num_local_experts"))
            out.keys["expert_used_count"] = Value("u32", self.config.count("num_experts_per_tok"))
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        if experts := found.keys.count("expert_count", 0, least=0):
            used = found.keys.count("expert_used_count")
            return config | {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": used}
        biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
        return config | {key: tensor in found.tensors for key, tensor in biases.items()}
