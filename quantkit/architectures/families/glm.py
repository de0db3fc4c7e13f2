"""GLM-4, dense and with experts, and GLM-5, which has DeepSeek's sparse attention."""

from quantkit.architectures.families.deepseek import GLM_DEFAULTS, DeepSeek2, DeepSeekMoe
from quantkit.architectures.gguf.architecture import Architecture, GgufContents, Key
from quantkit.architectures.record import Family, Model, Quirks
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, fused_mlp, linear, under
from quantkit.core.checkpoint import Json
from quantkit.core.engines import FOLDER_ENGINES
from quantkit.core.errors import refuse
from quantkit.io.containers.gguf import Value

_HALF_ROPE = {"max_position_embeddings": 131072, "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_DENSE = _HALF_ROPE | {"head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1.5625e-7, "attention_bias": True}
_MOE = GLM_DEFAULTS | _HALF_ROPE | {"head_dim": None, "first_k_dense_replace": 1, "routed_scaling_factor": 1.0}
_INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048}
_INDEXER_TYPES = "attention.indexer.types"


class _Glm4(Architecture):
    partial_rotary = True

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.attention_bias = bool(config.get("attention_bias"))

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return config | {"attention_bias": "blk.0.attn_q.bias" in found.tensors}


class Glm4(_Glm4):
    name = "glm4"
    models = {"glm4": Model("Glm4ForCausalLM", _DENSE)}
    untied = "glm4"
    norms = {**Family.norms, "post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}

    def mlp_slots(self, layer: int) -> list[Slot]:
        return fused_mlp(self.hidden, self.config.count("intermediate_size"))

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        if found.keys.get("rope.dimension_sections"):
            fault = "holds the language model of GLM-4V, whose queries and keys are stored in another order"
            raise refuse("unknown-architecture", found.keys.origin, fault, "Convert from the original model.")
        return super().rebuild_config(found)


class Glm4Moe(_Glm4, DeepSeekMoe):
    name = "glm4moe"
    models = {"glm4_moe": Model("Glm4MoeForCausalLM", _MOE)}
    untied = "glm4_moe"
    quirks = {
        "glm4_moe glm_moe_dsa": Quirks(loads_split_experts=True, unquantized_routers=FOLDER_ENGINES),
        "glm4v_moe": Quirks(loads_split_experts=True),
    }
    norms = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.head_norms = bool(config.get("use_qk_norm"))

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        return super().rebuild_config(found) | {"use_qk_norm": "blk.0.attn_q_norm.weight" in found.tensors}


class GlmDsa(DeepSeek2):
    """An indexer chooses the tokens that each query attends to. Some layers reuse an earlier layer's choice."""

    name = "glm-dsa"
    models = {"glm_moe_dsa": Model("GlmMoeDsaForCausalLM", GLM_DEFAULTS | _INDEXER | {"q_lora_rank": 2048})}
    untied = "glm_moe_dsa"
    keys = (
        *DeepSeek2.keys,
        Key("attention.indexer.head_count", "index_n_heads"),
        Key("attention.indexer.key_length", "index_head_dim"),
        Key("attention.indexer.top_k", "index_topk"),
    )
    fixed = {"indexer_rope_interleave": True}
    scalings = ()
    knows_lite_models = shape_checks = False

    def has_indexer(self, layer: int) -> bool:
        config = self.config
        if (types := config.get("indexer_types", config.get("index_topk_pattern"))) is None:
            return _has_periodic_indexer(
                layer, config.count("index_topk_freq", 1), config.count("index_skip_topk_offset", 2, least=0)
            )
        if not isinstance(types, list | str) or len(types) < self.layers:
            raise config.wrong("indexer_types", f"a list of {self.layers} entries")
        return layer < self.layers and types[layer] in ("full", "F")

    def attention_slots(self, layer: int) -> list[Slot]:
        heads, size = self.config.count("index_n_heads"), self.config.count("index_head_dim")
        indexer = [
            *linear("wq_b", "indexer.attn_q_b", (heads * size, self.query_rank)),
            *linear("wk", "indexer.attn_k", (size, self.hidden)),
            *linear("k_norm", "indexer.k_norm", (size,), bias=True),
            *linear("weights_proj", "indexer.proj", (heads, self.hidden)),
        ]
        indexer = [slot._replace(optional=not self.has_indexer(layer)) for slot in indexer]
        return [*super().attention_slots(layer), *under("self_attn.indexer.", indexer)]

    def describe(self) -> Description:
        out = super().describe()
        out.keys[_INDEXER_TYPES] = Value("bool", [self.has_indexer(layer) for layer in range(self.layers)])
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        layers, full = range(config["num_hidden_layers"]), found.keys.get(_INDEXER_TYPES)
        if not isinstance(full, list):  # llama.cpp then knows GLM-5.2 by its context length
            period = 4 if config["max_position_embeddings"] >= 1 << 20 else 1
            full = [_has_periodic_indexer(layer, period, 3) for layer in layers]
        return config | {"indexer_types": ["full" if each else "shared" for each in full]}


def _has_periodic_indexer(layer: int, period: int, offset: int) -> bool:
    return max(layer - offset + 1, 0) % period == 0
