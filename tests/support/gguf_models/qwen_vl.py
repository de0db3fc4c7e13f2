"""Qwen-VL's language models, as they are without their towers. tests/support/vision_models.py has the whole models."""

from tests.support.gguf_models import sizes

_QWEN3 = {"head_dim": 64, "gguf_mrope_section": [11, 11, 10], "gguf_deepstack_layers": 1}
MODELS = {
    "qwen2vl": ("qwen2", {"gguf_mrope_section": [4, 5, 7], **sizes.scaled(sizes.YARN)}),
    "qwen3vl": ("qwen3", _QWEN3 | {"gguf_mrope_section": [16, 8, 8]}),  # whose last pairs llama.cpp would not rotate
    "qwen3vlmoe": ("qwen3_moe", _QWEN3 | sizes.EXPERTS | {"norm_topk_prob": True}),
}
REFUSED = [
    ("qwen2vl", {"gguf_mrope_section": [16, 24, 24]}, "mrope_section, where a list of counts that add up to 16"),
    ("qwen3vl", {"gguf_mrope_section": "32"}, "mrope_section, where a list of 3 counts"),
]
