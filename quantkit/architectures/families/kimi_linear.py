"""Kimi Linear: DeepSeek-V3 without RoPE, where most layers have Kimi Delta Attention (KDA) in place of MLA."""

from quantkit.architectures.families.deepseek import DeepSeek2
from quantkit.architectures.gguf.architecture import EXPERT_GATING, SIGMOID, GgufContents, Key
from quantkit.architectures.gguf.layer_lists import (
    FULL,
    HYBRID_TYPES,
    KV_HEADS,
    count_by_layer,
    layer_types,
    read_kv_heads,
)
from quantkit.architectures.gguf.mamba import reshaped
from quantkit.architectures.gguf.transforms import UNCHANGED, NegativeExp
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, mixtral_name, norm, under
from quantkit.core import limits
from quantkit.core.checkpoint import Json

_DEFAULTS = {"max_position_embeddings": 1 << 20, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1}
_DEFAULTS |= {"n_shared_experts": 1, "routed_scaling_factor": 2.446, "norm_topk_prob": True}
_DEFAULTS |= {"linear_conv_kernel_dim": 4, "linear_head_dim": 128, "linear_num_heads": 32}
# DeepSeek's config keys, and their spellings in the published model.
_SPELLINGS = {
    "max_position_embeddings": "model_max_length",
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
    "n_group": "num_expert_group",
    "norm_topk_prob": "moe_renormalize",
}
_KDA = "linear_attn_config"
_KDA_SPELLINGS = {
    "linear_conv_kernel_dim": "short_conv_kernel_size",
    "linear_head_dim": "head_dim",
    "linear_num_heads": "num_heads",
}


def _with_deepseek_keys(config: Settings) -> Settings:
    config = config.with_values({"n_routed_experts": config.get("num_local_experts")})
    values = {key: config.get(published, config.get(key)) for key, published in _SPELLINGS.items()}
    values |= {key: config.section(_KDA).get(published, config.get(key)) for key, published in _KDA_SPELLINGS.items()}
    return config.with_values(values)


class KimiLinear(DeepSeek2):
    name = "kimi-linear"
    models = {"kimi_linear": Model("KimiLinearForCausalLM", _DEFAULTS)}
    untied = "kimi_linear"
    shape_checks = False
    head = "always"
    unscaled_tensors = "attn_q", "attn_k", "attn_v", "attn_output", "ssm_beta"
    keys = (*DeepSeek2.keys, Key("ssm.conv_kernel", "linear_conv_kernel_dim"), Key("kda.head_dim", "linear_head_dim"))
    other_names = {f"block_sparse_moe.{x}_proj": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
    fixed = {"moe_router_activation_func": "sigmoid", "mla_use_nope": True, "moe_layer_freq": 1, "norm_topk_prob": True}
    fixed_keys = {EXPERT_GATING: SIGMOID}

    def __init__(self, config: Settings) -> None:
        super().__init__(_with_deepseek_keys(config))
        limits.GGUF_LAYERS.check(self.layers, config.origin)
        if config.get("layer_types") is not None:
            self.attends = [each == FULL for each in layer_types(config, "layer_types", self.layers, HYBRID_TYPES)]
        elif isinstance(numbers := config.section(_KDA).get("full_attn_layers"), list):
            self.attends = [layer + 1 in numbers for layer in range(self.layers)]
        else:
            raise config.wrong("layer_types", f"a list, or {_KDA} with full_attn_layers,")

    def attention_slots(self, layer: int) -> list[Slot]:
        if self.attends[layer]:
            return super().attention_slots(layer)
        config, hidden, heads = self.config, self.hidden, self.heads
        config.require(config.count("linear_num_heads") == heads, "linear_num_heads", "uses num_attention_heads")
        kernel, size = self.setting("ssm.conv_kernel"), self.setting("kda.head_dim")
        width = heads * size
        slots = [
            *(Slot(f"{x}_proj.weight", f"attn_{x}.weight", (width, hidden)) for x in "qkv"),
            *(Slot(f"{x}_conv1d.weight", f"ssm_conv1d_{x}.weight", (width, 1, kernel)) for x in "qkv"),
            *(Slot(f"{x}_a_proj.weight", f"ssm_{x}_a.weight", (size, hidden)) for x in "fg"),
            *(Slot(f"{x}_b_proj.weight", f"ssm_{x}_b.weight", (width, size)) for x in "fg"),
            Slot("b_proj.weight", "ssm_beta.weight", (heads, hidden)),
            Slot("dt_bias", "ssm_dt.bias", (width,)),
            reshaped(Slot("A_log", "ssm_a", (1, 1, heads, 1), NegativeExp(UNCHANGED)), heads, 1),
            norm("o_norm", "ssm_norm", size),
            Slot("o_proj.weight", "attn_output.weight", (hidden, width)),
        ]
        return under("self_attn.", slots)

    def saved_name(self, name: str) -> str:
        if ".experts." in name:
            return super().saved_name(mixtral_name(name))
        # The published model's dense MLP is `mlp`. `save_pretrained`, which adds `mlp_layer_types`, renames it too.
        renamed = ".gate." in name or ".shared_experts." in name or self.config.get("mlp_layer_types")
        return super().saved_name(name.replace(".mlp.", ".block_sparse_moe.") if renamed else name)

    def mtp_slots(self, index: int, vocabulary: int) -> list[Slot]:
        return []

    def rope(self) -> Settings:
        """Nothing is rotated, but llama.cpp takes the width of the keys' shared part from RoPE's keys."""
        return Settings({"rope_type": "default", "rope_theta": 1e4}, self.config.origin)

    def describe(self) -> Description:
        config, kda = self.config, self.config.section(_KDA)
        config.require(not self.query_rank, "q_lora_rank", "has no low-rank queries")
        kda.require(kda.get("gate_lower_bound") is None, "gate_lower_bound", "does not bound the forget gate")
        out = super().describe()
        out.keys[KV_HEADS] = count_by_layer(1, self.attends)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, attends = read_kv_heads(found.keys)
        config = super().rebuild_config(found._replace(keys=keys))
        config["linear_num_heads"] = config["num_attention_heads"]
        config["topk_group"] = min(config["topk_group"], config["n_group"])  # a file may have only the first
        kda = {published: config.pop(key) for key, published in _KDA_SPELLINGS.items()}
        for key, attention in (("full_attn_layers", True), ("kda_layers", False)):
            kda[key] = [number for number, each in enumerate(attends, 1) if each == attention]
        del config["rope_parameters"]
        return {_SPELLINGS.get(key, key): value for key, value in config.items()} | {_KDA: kda}
