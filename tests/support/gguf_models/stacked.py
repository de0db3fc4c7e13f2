"""gpt-oss and Llama 4, whose experts transformers stores as transposed stacks."""

from tests.support.gguf_models.sizes import LLAMA3, YARN, scaled

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
MODELS = {
    "gpt-oss": ("gpt_oss", EXPERTS | {"head_dim": 64, "sliding_window": 16, **scaled(YARN)}),
    "llama4": (
        "llama4_text",
        EXPERTS
        | {"num_hidden_layers": 4, "head_dim": 32, "intermediate_size_mlp": 192, "interleave_moe_layer_step": 2}
        | scaled(LLAMA3),
    ),
}
REFUSED = [
    ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit.*always uses 7"),
    ("llama4", {"use_qk_norm": False}, "unless there are 128 experts"),
    ("llama4", {"attention_chunk_size": 16}, "attention_chunk_size.*8192"),
    ("llama4", {"no_rope_layers": [1, 0, 1, 0]}, "every fourth layer"),
]
