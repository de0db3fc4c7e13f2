"""DeepSeek V4."""

import torch

from tests.support.gguf_models.sizes import YARN, scaled

SETTINGS = {
    "intermediate_size": ...,
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 96,
    "o_groups": 2,
    "o_lora_rank": 32,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 24,
    "sliding_window": 16,
    "compress_rope_theta": 900.0,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 1e-3,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.2,
    "swiglu_limit": 2.0,
}
MODELS = {"deepseek4": ("deepseek_v4", SETTINGS | scaled(YARN))}
REFUSED = [
    ("deepseek4", {"scoring_func": "sigmoid"}, "always uses sqrtsoftplus"),
    ("deepseek4", {"mlp_layer_types": ["moe", "hash_moe", "moe"]}, "only in the first layers"),
]


def as_published(tensors):
    """DeepSeek's own names, and a table that gives each token two different experts."""
    renames = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
    for old, new in renames.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    order = torch.rand(320, 4, generator=torch.Generator().manual_seed(0)).argsort()
    return tensors | {"layers.0.ffn.gate.tid2eid": order[:, :2].int()}


PUBLISHED = {"deepseek_v4": as_published}
