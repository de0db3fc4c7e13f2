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
    linear = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 16, "head_dim": 128, "short_conv_kernel_size": 4}
    experts = {"num_experts": 2, "num_experts_per_token": 2, "num_shared_experts": 1}
    return settings | experts | {"q_lora_rank": None, "mla_use_nope": True, "linear_attn_config": linear}


def _stacked(width, **changes):
    return _text(width, num_local_experts=2, num_experts_per_tok=2) | changes


def _mamba(width):
    """in_proj has 16 rows over a multiple of 128."""
    return {"mamba_n_heads": 16, "mamba_d_head": width // 8, "mamba_d_state": 128, "mamba_chunk_size": 16}


def _nemotron(width):
    mamba = {
        "mamba_num_heads": 16,
        "mamba_head_dim": width // 8,
        "ssm_state_size": 128,
        "n_groups": 1,
    }
    experts = {"n_routed_experts": 2, "moe_shared_expert_intermediate_size": 256}
    return _text(width, **mamba, **experts, **_EXPERTS, num_hidden_layers=3, hybrid_override_pattern="M*E")


def _lfm2(width):
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "tie_word_embeddings": True}
    return _text(width, **layers, conv_dim=width, block_dim=width, block_auto_adjust_ff_dim=False)


def _granite4(width):
    """A Mamba layer and an attention layer, each with a shared MLP."""
    layers = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 256}
    return _stacked(width, **_mamba(width), **layers)


def _gemma4(width):
    experts = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 128}
    inputs = {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 320}
    attention = {"global_head_dim": 128, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    return _text(width, **experts, **inputs, **attention, **layers, tie_word_embeddings=True)


# Each token goes to every expert, so that rounding cannot change the choice.
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_LLAMA4_VISION = oracles.CLIP | {"intermediate_size": 512, "image_size": 28, "vision_output_dim": 128}
_LLAMA4_VISION |= {"num_hidden_layers": 1, "projector_input_dim": 128, "projector_output_dim": 128}
CONFIGS = {
    "llama": lambda width: hf.LlamaConfig(**_text(width)),
    "qwen3": lambda width: hf.Qwen3Config(**_text(width, tie_word_embeddings=True)),
    "qwen3-moe": lambda width: hf.Qwen3MoeConfig(**_text(width), **_EXPERTS, num_experts=2),
    "deepseek-v3": lambda width: hf.DeepseekV3Config(**_latent(width), n_routed_experts=2),
    "kimi-linear": lambda width: hf.KimiLinearConfig(**_kimi_linear(width)),
    "granitemoe": lambda width: hf.GraniteMoeConfig(**_stacked(width)),
    "granite4": lambda width: hf.GraniteMoeHybridConfig(**_granite4(width)),
    "gpt-oss": lambda width: hf.GptOssConfig(**_stacked(width)),
    "gemma4": lambda width: hf.Gemma4TextConfig(**_gemma4(width)),
    "mistral4": lambda width: hf.Mistral4Config(**_latent(width) | {"head_dim": 192}, n_routed_experts=2),
    "llama4": lambda width: hf.Llama4Config(
        text_config=_stacked(width, num_experts_per_tok=1, intermediate_size_mlp=384), vision_config=_LLAMA4_VISION
    ),
    "falcon-h1": lambda width: hf.FalconH1Config(**_text(width, **_mamba(width), mamba_d_ssm=2 * width)),
    "nemotron-h": lambda width: hf.NemotronHConfig(**_nemotron(width)),
    "qwen3-vl-moe": lambda width: hf.Qwen3VLMoeConfig(
        text_config=_text(width, **_EXPERTS, num_experts=2, norm_topk_prob=True) | oracles.QWEN_ROPE,
        vision_config=oracles.QWEN_VISION | {"out_hidden_size": width, "deepstack_visual_indexes": []},
    ),
    "lfm2": lambda width: hf.Lfm2Config(**_lfm2(width)),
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
    tensors = {_released_name(name): tensor for name, tensor in load(folder).items()}
    if config.model_type == "qwen3_vl_moe":  # it is released with its stacks transposed, and engines count on that
        tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
    save(folder, tensors)
    return folder


def _released_name(name):
    """transformers saves a new model's tensors under some names that no released model has, and engines refuse them."""
    name = re.sub(r"^vision_tower\.(?=embeddings|encoder|p\w+_lay\w+norm)", "vision_tower.vision_model.", name)
    return re.sub(r"block_sparse_moe(?=\.\w+_proj\.)", "mlp", name)
