"""Gemma 1, 3n and 4."""

FULL, SLIDING = "full_attention", "sliding_attention"
# These models do not scale their attention, so wide heads would magnify the error of ggml's float16 GELU table.
GEMMA4 = {
    "rope_theta": ...,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 16,
    "layer_types": [SLIDING, FULL],
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
        FULL: {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
    },
}
KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MODELS = {
    "gemma": ("gemma", {"head_dim": 64}),
    "gemma3n": (
        "gemma3n_text",
        {
            "intermediate_size": 8192,  # as published: llama.cpp's sparsity differs by a share of 1 / width
            "activation_sparsity_pattern": [0.95, 0.95],
            "num_kv_shared_layers": 0,
            "layer_types": [SLIDING, FULL],
            "hidden_size": 64,
            "head_dim": 8,
            "sliding_window": 16,
            "rope_local_base_freq": 50.0,
            "vocab_size_per_layer_input": 288,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | KEYS_ARE_VALUES
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | KEYS_ARE_VALUES),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "head_dim": 4,
            "global_head_dim": 8,
            "layer_types": [SLIDING, FULL] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 320,
            "final_logit_softcapping": 4.0,
        },
    ),
}
REFUSED = [
    ("gemma3n", {"activation_sparsity_pattern": [0.95, 0.0]}, "0.95 in the first 10 layers"),
    ("gemma4", {"layer_types": [FULL, SLIDING, SLIDING, FULL], "per_layer_config": {}}, "a sliding one and then"),
    ("gemma4", {"use_bidirectional_attention": "all"}, "is causal for text"),
]
