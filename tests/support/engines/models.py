"""Tiny models of each kind that the engines build differently, at a given width."""

import re

import torch
import transformers as hf

from quantkit.testing.model import load, random_matrix, save, write_llama
from tests.support import oracles


def _text(width, **changes):
    """Heads are 64 wide. If 128 does not divide the width, the MLP's size is still a multiple of it, as in SmolLM2."""
    heads = width // 64
    sizes = {"hidden_size": width, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
    tokens = {"vocab_size": 320, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": False}
    return sizes | tokens | {"num_attention_heads": heads, "num_key_value_heads": 2 - heads % 2} | changes


def _latent(width):
    """As in DeepSeek-V3, `kv_a_proj_with_mqa` has 64 rows more than a multiple of 128."""
    attention = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "n_group": 1, "topk_group": 1}
    layers = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    return _text(width, **attention, **routing, **layers, **_EXPERTS, v_head_dim=128)


def _kimi_linear(width):
    """One layer has linear attention, and the other MLA. The keys are the released config's, which engines read."""
    settings = {key: value for key, value in _latent(width).items() if key not in ("head_dim", "n_group")}
    linear = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 128, "short_conv_kernel_size": 4}
    experts = {"num_experts": 2, "num_experts_per_token": 2, "num_shared_experts": 1}
    return settings | experts | {"q_lora_rank": None, "mla_use_nope": True, "linear_attn_config": linear}


# Each token goes to every expert, so that rounding cannot change the choice.
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": lambda width: hf.LlamaConfig(**_text(width)),
    "qwen3": lambda width: hf.Qwen3Config(**_text(width, tie_word_embeddings=True)),
    "qwen3-moe": lambda width: hf.Qwen3MoeConfig(**_text(width), **_EXPERTS, num_experts=2),
    "deepseek-v3": lambda width: hf.DeepseekV3Config(**_latent(width), n_routed_experts=2),
    "kimi-linear": lambda width: hf.KimiLinearConfig(**_kimi_linear(width)),
    "gemma3": lambda width: hf.Gemma3Config(
        text_config=_text(width, tie_word_embeddings=True),
        vision_config=oracles.CLIP | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=4,
    ),
    "qwen2.5-vl": lambda width: hf.Qwen2_5_VLConfig(
        text_config=_text(width) | oracles.QWEN_ROPE, vision_config=oracles.QWEN_VISION | {"out_hidden_size": width}
    ),
}


def write(folder, config):
    """Save a model with this config, and a tokenizer to calibrate with."""
    torch.manual_seed(0)
    model = oracles.auto_class(config).from_config(config, dtype=torch.bfloat16)
    for seed, parameter in enumerate(model.parameters()):
        if parameter.ndim > 1:
            rows = parameter.numel() // parameter.shape[-1]
            parameter.data = random_matrix((rows, parameter.shape[-1]), seed).view(parameter.shape)
    write_llama(folder)
    model.save_pretrained(folder)
    save(folder, {_released_name(name): tensor for name, tensor in load(folder).items()})
    return folder


def _released_name(name):
    """transformers saves a new model's tensors under some names that no released model has, and engines refuse them."""
    name = re.sub(r"^vision_tower\.(?=embeddings|encoder|p\w+_lay\w+norm)", "vision_tower.vision_model.", name)
    return re.sub(r"block_sparse_moe(?=\.\w+_proj\.)", "mlp", name)
