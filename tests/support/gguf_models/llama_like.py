"""Families that differ from Llama or DeepSeek in a few settings."""

from tests.support.gguf_models.sizes import EXPERTS, LLAMA3, MLA, YARN, scaled

SLIDING, FULL = "sliding_attention", "full_attention"
ALPHA = scaled({"rope_type": "dynamic", "alpha": 50.0, "factor": 1.0})
MISTRAL = scaled(YARN | {"rope_theta": 300.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4})
ROUTING = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.3}
INDEXER = {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 160, "indexer_types": ["full", "shared"]}

MODELS = {
    "smollm3": ("smollm3", {"num_hidden_layers": 4, **scaled(YARN)}),
    "olmoe": ("olmoe", {"num_key_value_heads": 4, "num_experts": 4, "num_experts_per_tok": 2}),
    "cohere2": ("cohere2", {"logit_scale": 0.7, "sliding_window": 16, "layer_types": [FULL, SLIDING]}),
    "seed_oss": ("seed_oss", {"head_dim": 64}),
    "exaone4": ("exaone4", {"sliding_window": None, "layer_types": [FULL, FULL], **scaled(LLAMA3)}),
    "ernie4_5": ("ernie4_5", {"head_dim": 64}),
    "ernie4_5-moe": ("ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64}),
    "hunyuan-dense": ("hunyuan_v1_dense", {"head_dim": 64, **ALPHA}),
    "hunyuan-moe": ("hunyuan_v1_moe", {"head_dim": 32, "num_experts": 4, "moe_topk": [2, 2], **ALPHA}),
    "minimax-m2": ("minimax_m2", {"head_dim": 64, "rotary_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "apertus": ("apertus", scaled(LLAMA3 | {"rope_theta": 300.0})),
    "glm4": ("glm4", {"head_dim": 64}),
    "glm4moe": (
        "glm4_moe",
        EXPERTS | ROUTING | {"n_routed_experts": 8, "num_experts": ..., "use_qk_norm": True, "attention_bias": True},
    ),
    "glm4-flash": ("glm4_moe_lite", MLA),
    "glm-dsa": ("glm_moe_dsa", MLA | INDEXER),
    "mistral3": ("ministral3", {"head_dim": 64, **scaled(MISTRAL["rope_parameters"] | {"beta_fast": 4.0})}),
    "mistral4": ("mistral4", MLA | ROUTING | MISTRAL),
}
REFUSED = [
    ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "every fourth layer"),
    ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
    ("olmoe", {"norm_topk_prob": True}, "norm_topk_prob"),
    ("exaone4", {"sliding_window": 16}, "64 layers"),
    ("ernie4_5-moe", {"moe_layer_interval": 2}, "moe_layer_interval"),
    ("glm4-flash", {"mlp_layer_types": ["sparse", "dense"]}, "dense layers first"),
    ("mistral4", scaled(YARN | {"rope_theta": 300.0, "mscale": 0.7, "mscale_all_dim": 0.7}), "always uses 1"),
]
