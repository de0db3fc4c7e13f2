"""DeepSeek-V2 and V3: multi-head latent attention (MLA), and experts after a few dense layers."""

from quantkit.architectures.fusion import MLA_PAIR
from quantkit.architectures.gguf import rope
from quantkit.architectures.gguf.architecture import MTP_LAYER, Architecture, GgufContents, Key
from quantkit.architectures.gguf.transforms import SplitKeysAndValues
from quantkit.architectures.record import Fusion, Model, Modules, Quirks
from quantkit.architectures.roles import is_mtp_tensor
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, deepseek_experts
from quantkit.core.checkpoint import Json
from quantkit.core.engines import FOLDER_ENGINES
from quantkit.io.containers.gguf import Value

_SHARED = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "q_lora_rank": 1536, "head_dim": 64}
_V2 = _SHARED | {"first_k_dense_replace": 0, "n_shared_experts": 2, "routed_scaling_factor": 1.0}
_V3 = _SHARED | {"first_k_dense_replace": 3, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
_V3 |= {"n_group": 8, "topk_group": 4, "norm_topk_prob": True}
_SOFTMAX, _SIGMOID = 1, 2
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


def _is_lite(layers: int, vocabulary: int) -> bool:
    """Whether llama.cpp takes a model of these sizes for a Lite one, and so ignores its q_lora_rank."""
    return layers in (26, 27) or (layers, vocabulary) == (48, 128256)


class DeepSeek2(Architecture):
    name = "deepseek2"
    models = {
        "deepseek_v3": Model("DeepseekV3ForCausalLM", _V3),
        "deepseek_v2": Model("DeepseekV2ForCausalLM", _V2),
        "kimi_k2": Model("DeepseekV3ForCausalLM", _V3),
    }
    untied = "deepseek_v2 deepseek_v3 kimi_k2"
    quirks = {"deepseek_v kimi_k2": Quirks(loads_split_experts=True, unquantized_routers=FOLDER_ENGINES)}
    modules = Modules(
        column_parallel="q_b_proj kv_b_proj wq_b wkv_b wo_a",
        row_parallel="wo_b",
        replicated="q_a_proj kv_a_proj_with_mqa wq_a wkv wkv_a",
        auxiliary="eh_proj weights_proj",
        state="e_score_correction_bias",
        fusions=(
            Fusion(("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"), MLA_PAIR),
            Fusion(("fused_wqa_wkv",), ("wq_a", "wkv")),
        ),
    )
    keys = (
        *Architecture.keys,
        Key("vocab_size", "vocab_size"),
        Key("attention.kv_lora_rank", "kv_lora_rank"),
        Key("leading_dense_block_count", "first_k_dense_replace"),
        Key("expert_count", "n_routed_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
        Key("expert_feed_forward_length", "moe_intermediate_size"),
        Key("expert_shared_count", "n_shared_experts"),
        Key("expert_weights_scale", "routed_scaling_factor", "f32"),
        Key("expert_weights_norm", "norm_topk_prob", "bool"),
    )
    scalings = ("yarn",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.is_v2 = config.get("model_type") == "deepseek_v2"
        self.query_rank = config.count("q_lora_rank", 0, least=0)
        self.rank, self.nope_size, self.rope_size, self.value_size = map(
            config.count, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        )

    def attention_slots(self, layer: int) -> list[Slot]:
        *others, kv_b, output = self.latent_attention_slots(low_rank_queries=bool(self.query_rank))
        pieces = (
            ("attn_k_b.weight", (self.heads, self.rank, self.nope_size)),
            ("attn_v_b.weight", (self.heads, self.value_size, self.rank)),
        )
        split = SplitKeysAndValues(self.nope_size, self.value_size)
        return [*others, kv_b._replace(transform=split, pieces=pieces), output]

    def mlp_slots(self, layer: int) -> list[Slot]:
        if layer < self.config.count("first_k_dense_replace", least=0):
            return super().mlp_slots(layer)
        return deepseek_experts(self.config, self.hidden, correction_bias=not self.is_v2)

    def reason_to_drop(self, name: str) -> str | None:
        return MTP_LAYER if is_mtp_tensor(name, self.layers) else super().reason_to_drop(name)

    def describe_attention(self, out: Description) -> None:
        config = self.config
        config.require(config.get("rope_interleave", True), "rope_interleave", "rotates pairs of adjacent elements")
        lite = _is_lite(self.layers, config.count("vocab_size"))
        config.require(not (lite and self.query_rank), "q_lora_rank", f"assumes none at {self.layers} layers")
        sizes = {
            "head_count_kv": 1,
            "key_length": self.rank + self.rope_size,
            "value_length": self.rank,
            "key_length_mla": self.nope_size + self.rope_size,
            "value_length_mla": self.value_size,
            "q_lora_rank": self.query_rank,
        }
        out.keys |= {f"attention.{key}": Value("u32", size) for key, size in sizes.items()}
        parameters = self.rope()
        rope.describe_rope(parameters, self.rope_size, self.setting("context_length"), self.scalings, out)
        if parameters.get("rope_type") == "yarn":
            weight = parameters.real("mscale_all_dim", 0)
            usual = weight > 0 and parameters.real("mscale", 0) == weight and not parameters.get("attention_factor")
            parameters.require(usual, "mscale", "assumes that it equals mscale_all_dim")
            out.keys.pop("rope.scaling.attn_factor", None)
            out.keys[_LOG_MULTIPLIER] = Value("f32", 0.1 * weight)

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        scoring = "softmax" if self.is_v2 else "sigmoid"
        config.require(config.get("scoring_func", scoring) == scoring, "scoring_func", f"would use {scoring}")
        out.keys["expert_gating_func"] = Value("u32", _SOFTMAX if self.is_v2 else _SIGMOID)
        grouped = not self.is_v2 or config.get("topk_method") == "group_limited_greedy"
        groups, used = (config.count(key, 1) if grouped else 1 for key in ("n_group", "topk_group"))
        out.keys |= {"expert_group_count": Value("u32", groups), "expert_group_used_count": Value("u32", used)}
        if self.is_v2 and config.get("norm_topk_prob"):
            out.warnings.append("llama.cpp applies norm_topk_prob, which transformers ignores for DeepSeek-V2.")
        if self.is_v2 and used < groups:
            out.differences.append(
                "llama.cpp ranks groups of experts by their best two, and this model by the best one."
            )
        return out

    @classmethod
    def rebuild_attention(cls, found: GgufContents) -> Json:
        keys = found.keys
        size = keys.count("rope.dimension_count")
        key_size, value_size = (  # older files hold kv_b_proj whole, and have no *_mla keys
            keys.count(f"attention.{x}_length_mla", keys.get(f"attention.{x}_length")) for x in ("key", "value")
        )
        parameters = rope.rebuild_rope(keys, size, found.vectors)
        if weight := round(10 * keys.real(_LOG_MULTIPLIER, 0), 6):
            parameters |= {"mscale": weight, "mscale_all_dim": weight}
        sigmoid = keys.get("expert_gating_func") == _SIGMOID
        groups = keys.count("expert_group_count", 1, least=0) or 1
        return {
            "model_type": "deepseek_v3" if sigmoid else "deepseek_v2",
            "num_key_value_heads": keys.count("attention.head_count"),
            "q_lora_rank": keys.count("attention.q_lora_rank") if "blk.0.attn_q_a.weight" in found.tensors else None,
            "qk_nope_head_dim": key_size - size,
            "qk_rope_head_dim": size,
            "v_head_dim": value_size,
            "rope_parameters": parameters,
            "n_group": groups,
            "topk_group": keys.count("expert_group_used_count", 1, least=0) or 1,
            **({} if sigmoid else {"topk_method": "group_limited_greedy" if groups > 1 else "greedy"}),
        }
