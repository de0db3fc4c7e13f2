"""DeepSeek-V2 and V3: multi-head latent attention (MLA), and experts after a few dense layers."""

from collections.abc import Sequence
from typing import ClassVar

from quantkit.architectures.fusion import MLA_PAIR
from quantkit.architectures.gguf import rope
from quantkit.architectures.gguf.architecture import EXPERT_GATING, SIGMOID, SOFTMAX, Architecture, GgufContents, Key
from quantkit.architectures.gguf.transforms import SplitKeysAndValues
from quantkit.architectures.record import Fusion, Model, Modules, Quirks
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, deepseek_experts, deepseek_mtp, under
from quantkit.core.checkpoint import Json
from quantkit.core.engines import FOLDER_ENGINES
from quantkit.io.containers.gguf import Value

_SHARED = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "q_lora_rank": 1536, "head_dim": 64}
_V2 = _SHARED | {"first_k_dense_replace": 0, "n_shared_experts": 2, "routed_scaling_factor": 1.0}
_V3 = _SHARED | {"first_k_dense_replace": 3, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
_V3 |= {"n_group": 8, "topk_group": 4, "norm_topk_prob": True}
GLM_DEFAULTS = _V3 | {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}
_GLM_FLASH = GLM_DEFAULTS | {"first_k_dense_replace": 1, "q_lora_rank": 768, "routed_scaling_factor": 1.8}
_GLM_VOCABULARY = 154880
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


def _is_lite(layers: int, vocabulary: int) -> bool:
    """Whether llama.cpp takes a model of these sizes for a Lite one, and so ignores its q_lora_rank."""
    return layers in (26, 27) or (layers, vocabulary) == (48, 128256)


class DeepSeekMoe(Architecture):
    """The base of models with DeepSeek's routed and shared experts after a few dense layers, and its MTP layers."""

    keys: ClassVar[Sequence[Key]] = (
        *Architecture.keys,
        Key("leading_dense_block_count", "first_k_dense_replace", default=0),
        Key("expert_count", "n_routed_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
        Key("expert_feed_forward_length", "moe_intermediate_size"),
        Key("expert_shared_count", "n_shared_experts"),
        Key("expert_weights_scale", "routed_scaling_factor", "f32", default=1.0),
        Key("expert_weights_norm", "norm_topk_prob", "bool"),
    )
    scoring = "sigmoid"
    """How the router scores the experts. With "softmax" it has no correction bias."""

    def __init__(self, config: Settings) -> None:
        if isinstance(types := config.get("mlp_layer_types"), list):
            config = config.with_values({"first_k_dense_replace": types.count("dense")})
        super().__init__(config)

    def mlp_slots(self, layer: int) -> list[Slot]:
        if layer < self.config.count("first_k_dense_replace", least=0):
            return super().mlp_slots(layer)
        return deepseek_experts(self.config, self.hidden, correction_bias=self.scoring == "sigmoid")

    def mtp_slots(self, index: int, vocabulary: int) -> list[Slot]:
        layer = self.layers + index
        return under(f"layers.{layer}.", [*self.layer_slots(layer), *deepseek_mtp(self.hidden, vocabulary)])

    def routing_groups(self) -> tuple[int, int]:
        """Return the number of groups of experts, and how many a token may use. llama.cpp aborts if that is all."""
        groups, used = self.config.count("n_group", 1), self.config.count("topk_group", 1)
        return (groups, used) if used < groups else (1, 1)

    def describe(self) -> Description:
        config, out, scoring = self.config, super().describe(), self.scoring
        config.require(config.get("scoring_func", scoring) == scoring, "scoring_func", f"would use {scoring}")
        if isinstance(types := config.get("mlp_layer_types"), list):
            config.require(
                "dense" not in types[types.count("dense") :], "mlp_layer_types", "has the dense layers first"
            )
        groups, used = self.routing_groups()
        out.keys[EXPERT_GATING] = SIGMOID if self.scoring == "sigmoid" else SOFTMAX
        out.keys |= {"expert_group_count": Value("u32", groups), "expert_group_used_count": Value("u32", used)}
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        usual = SIGMOID if cls.scoring == "sigmoid" else SOFTMAX
        gating = found.keys.get(EXPERT_GATING) or usual.data
        is_v2 = "deepseek_v2" in cls.models and gating == SOFTMAX.data
        if gating != usual.data and not is_v2:
            raise found.keys.wrong(EXPERT_GATING, f"{usual.data}, for the {cls.scoring},")
        groups, used = (found.keys.count(f"expert_group_{x}", 1, least=0) or 1 for x in ("count", "used_count"))
        return super().rebuild_config(found) | {"n_group": groups, "topk_group": used}


class DeepSeek2(DeepSeekMoe):
    name = "deepseek2"
    models = {
        "deepseek_v3": Model("DeepseekV3ForCausalLM", _V3),
        "deepseek_v2": Model("DeepseekV2ForCausalLM", _V2),
        "kimi_k2": Model("DeepseekV3ForCausalLM", _V3),
        "glm4_moe_lite": Model("Glm4MoeLiteForCausalLM", _GLM_FLASH),
    }
    untied = " ".join(models)
    unscaled_tensors: tuple[str, ...] = ("attn_q",)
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
    keys: ClassVar[Sequence[Key]] = (
        *DeepSeekMoe.keys,
        Key("vocab_size", "vocab_size"),
        Key("attention.kv_lora_rank", "kv_lora_rank"),
    )
    scalings: tuple[str, ...] = ("yarn",)
    knows_lite_models = True

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.is_v2 = config.get("model_type") == "deepseek_v2"
        self.scoring = "softmax" if self.is_v2 else self.scoring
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

    def describe_attention(self, out: Description) -> None:
        config = self.config
        config.require(config.get("rope_interleave", True), "rope_interleave", "rotates pairs of adjacent elements")
        lite = self.knows_lite_models and _is_lite(self.layers, config.count("vocab_size"))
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
            parameters.require(weight == 1 or self.name == DeepSeek2.name, "mscale", "always uses 1")
            out.keys.pop("rope.scaling.attn_factor", None)
            out.keys[_LOG_MULTIPLIER] = Value("f32", 0.1 * weight)

    def routing_groups(self) -> tuple[int, int]:
        ungrouped = self.is_v2 and self.config.get("topk_method") != "group_limited_greedy"
        return (1, 1) if ungrouped else super().routing_groups()

    def describe(self) -> Description:
        out = super().describe()
        if self.is_v2 and self.config.get("norm_topk_prob"):
            out.warnings.append("llama.cpp applies norm_topk_prob, which transformers ignores for DeepSeek-V2.")
        if self.is_v2 and self.routing_groups() != (1, 1):
            out.differences.append(
                "llama.cpp ranks groups of experts by their best two, and this model by the best one."
            )
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        if "deepseek_v2" not in cls.models:
            return config
        is_glm = found.keys.get("vocab_size") == _GLM_VOCABULARY  # the first files of GLM-4.7-Flash lack the key
        if found.keys.get(EXPERT_GATING, SIGMOID.data if is_glm else None) == SIGMOID.data:
            return config
        method = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
        return config | {"model_type": "deepseek_v2", "topk_method": method}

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
        return {
            "num_key_value_heads": keys.count("attention.head_count"),
            "q_lora_rank": keys.count("attention.q_lora_rank") if "blk.0.attn_q_a.weight" in found.tensors else None,
            "qk_nope_head_dim": key_size - size,
            "qk_rope_head_dim": size,
            "v_head_dim": value_size,
            "rope_parameters": parameters,
        }
