"""Models that mix attention with recurrent layers, and Granite's mixtures of experts."""

from tests.support.gguf_models.sizes import EXPERTS, GRANITE, LINEAR, SHARED, YARN, scaled

FULL, RECURRENT = "full_attention", "linear_attention"
NO_ROPE = {"rope_theta": ...}
NEMOTRON = NO_ROPE | {
    "num_hidden_layers": ...,
    "head_dim": 64,
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 3,
    "chunk_size": 32,
}
NEMOTRON_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 160,
    "moe_latent_size": 64,
    "routed_scaling_factor": 1.5,
    "n_group": 4,
    "topk_group": 2,
}
MIXER = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_d_conv": 3, "mamba_chunk_size": 32}
GRANITE_EXPERTS = GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 3, "intermediate_size": 64}
GRANITE_SHARED = {"shared_intermediate_size": 96}
GRANITE_DENSE = GRANITE | GRANITE_SHARED | {"num_local_experts": 0, "num_experts_per_tok": 0}
LFM2 = {"layer_types": ["conv", FULL], "conv_L_cache": 4}
# Powers of two, so that folding them into bfloat16 weights is exact.
FALCON_MULTIPLIERS = {
    "embedding_multiplier": 4.0,
    "lm_head_multiplier": 0.5,
    "attention_in_multiplier": 2.0,
    "attention_out_multiplier": 0.5,
    "key_multiplier": 0.25,
    "ssm_in_multiplier": 0.5,
    "ssm_out_multiplier": 0.25,
    "ssm_multipliers": [2.0, 1.0, 0.5, 4.0, 0.25],
    "mlp_multipliers": [2.0, 0.5],
}
FALCON = {"mamba_d_ssm": 192, "mamba_n_groups": 2, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
KIMI = NO_ROPE | {
    "num_key_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_token": 3,
    "num_shared_experts": 2,
    "num_expert_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "linear_attn_config": {
        "head_dim": 32,
        "num_heads": 4,
        "short_conv_kernel_size": 3,
        "kda_layers": [1],
        "full_attn_layers": [2],
    },
}

MODELS = {
    "qwen3next": (
        "qwen3_next",
        LINEAR
        | EXPERTS
        | SHARED
        | {"layer_types": [FULL, RECURRENT, RECURRENT], **scaled(YARN | {"partial_rotary_factor": 0.5})},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M*-M"}),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON | NEMOTRON_EXPERTS | {"hybrid_override_pattern": "M*E"}),
    "mamba2": (
        "mamba2",
        {"num_heads": 12, "head_dim": 32, "expand": 3, "state_size": 16, "n_groups": 1, "conv_kernel": 3}
        | {"chunk_size": 32, "num_attention_heads": ..., "num_key_value_heads": ..., "intermediate_size": ...}
        | NO_ROPE,
    ),
    "lfm2": ("lfm2", LFM2 | {"block_ffn_dim_multiplier": 1.3, "block_multiple_of": 32}),
    "lfm2moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1, "tie_word_embeddings": False}),
    "granitemoe": ("granitemoe", GRANITE_EXPERTS | {"tie_word_embeddings": True, "attention_bias": True}),
    "granitemoe-shared": ("granitemoeshared", GRANITE_EXPERTS | GRANITE_SHARED),
    "granitehybrid": (
        "granitemoehybrid",
        GRANITE_EXPERTS
        | GRANITE_SHARED
        | MIXER
        | {"layer_types": [RECURRENT, FULL], "position_embedding_type": "nope"},
    ),
    "granite-4": ("granitemoehybrid", GRANITE_DENSE | {"layer_types": [FULL] * 2, "position_embedding_type": "rope"}),
    "kimi-linear": ("kimi_linear", KIMI),
    "falcon-h1": ("falcon_h1", MIXER | FALCON | FALCON_MULTIPLIERS | {"head_dim": 64}),
}
REFUSED = [
    ("qwen3next", {"layer_types": [FULL, "sliding_attention", FULL]}, "layer_types.*each of the 3 layers"),
    ("nemotron_h", {"mlp_hidden_act": "silu"}, "always uses relu2"),
    ("nemotron_h", {"time_step_limit": [0.01, 1.0]}, "does not clamp the time step"),
    ("nemotron_h_moe", {"layers_block_type": ["mlp", FULL, "moe"]}, "cannot mix"),
    ("lfm2moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor.*always uses 1"),
    ("granitehybrid", {"mamba_expand": 1, "mamba_d_head": 16}, "mamba_expand.*always uses 2"),
    ("kimi-linear", {"moe_renormalize": False}, "norm_topk_prob.*always uses True"),
    ("falcon-h1", {"mamba_norm_before_gate": True}, "gate before the norm"),
    ("falcon-h1", {"key_multiplier": 0.0}, "key_multiplier.*above 0"),
]
