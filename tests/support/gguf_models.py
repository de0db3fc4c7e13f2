"""A tiny model for each GGUF architecture and rope scaling, and GGUF files as the `gguf` package sees them."""

import gguf
import torch
import transformers as hf

from tests.support import language

BASE = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_theta": 300.0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED = {"shared_expert_intermediate_size": 96}
SHORT = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, **SHORT}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 6.0, **SHORT}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 16, "num_hidden_layers": 4}
LINEAR = {
    "num_hidden_layers": 3,
    "full_attention_interval": 3,
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]},
}
MLA = {
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 64,
    "q_lora_rank": 96,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.25, "residual_multiplier": 0.6, "logits_scaling": 0.8}


def longrope(pairs):
    factors = {"long_factor": [1 + i / 2 for i in range(pairs)], "short_factor": [1 + i / 9 for i in range(pairs)]}
    return {"rope_type": "longrope", **factors, **SHORT}


def scaled(rope):
    return {"rope_parameters": dict(rope)}


MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 64}),
    "llama-llama3": ("llama", {"tie_word_embeddings": True, **scaled(LLAMA3)}),
    "llama-linear": ("llama", scaled({"rope_type": "linear", "factor": 3.0})),
    "llama-yarn": ("llama", scaled(YARN | {"attention_factor": 1.4})),
    "llama-longrope": ("llama", scaled(longrope(16) | {"factor": 4.0})),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True, **scaled(LLAMA3)}),
    "olmo2": ("olmo2", {"tie_word_embeddings": True, **scaled(YARN)}),
    "qwen2": ("qwen2", {}),
    "qwen3-yarn": ("qwen3", {"head_dim": 64, **scaled(YARN)}),
    "qwen2moe": ("qwen2_moe", EXPERTS | SHARED | {"tie_word_embeddings": True}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"head_dim": 64, "norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", LINEAR),
    "qwen35moe": ("qwen3_5_moe_text", LINEAR | EXPERTS | SHARED),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "sliding_window_pattern": 3,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        },
    ),
    "phi3": ("phi3", {}),
    "phi3-longrope": ("phi3", {"partial_rotary_factor": 0.75, **SHORT, **scaled(longrope(12))}),
    "gpt2": ("gpt2", {"n_inner": 192}),
    "deepseek3": (
        "deepseek_v3",
        MLA | {"n_group": 4, "topk_group": 2, **scaled(YARN | {"mscale": 1.0, "mscale_all_dim": 1.0})},
    ),
    "deepseek2": ("deepseek_v2", MLA | {"q_lora_rank": None, **scaled(YARN | {"mscale": 0.7, "mscale_all_dim": 0.7})}),
}


def config_of(name, **changes):
    kind, settings = MODELS[name]
    settings = BASE | settings | changes
    if kind == "gpt2":
        settings = {key: value for key, value in settings.items() if not key.startswith(("rope", "num_key", "inter"))}
    return hf.AutoConfig.for_model(kind, **{k: dict(v) if isinstance(v, dict) else v for k, v in settings.items()})


def generate(name, folder, config=None, **changes):
    """Weights so large that attention is sharp, and a wrong order or rope setting moves the perplexity."""
    config = config or config_of(name, **changes)
    loader = hf.AutoModelForImageTextToText if hasattr(config, "vision_config") else hf.AutoModelForCausalLM
    model = loader.from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if "norm" in key or "ln_" in key:
            tensor += 0.2 * noise.sign() * (0.1 + noise.abs())
        else:
            tensor.copy_(noise * (0.3 if tensor.ndim == 1 else 1.6 / tensor.shape[-1] ** 0.5))
    model.bfloat16().save_pretrained(folder)
    language.tokenizer(eos_token="<|im_end|>", merges=[("Ġ", "t")]).save_pretrained(folder)
    return folder


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def types_of(file):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(file).items()}


def rewritten(file, out, keep=lambda key: not key.startswith("quantkit."), tensors=None, **changes):
    """A copy by the `gguf` package. Without our own keys, it stands for a file that another tool made."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(out, changes.pop("architecture", reader.fields["general.architecture"].contents()))
    for key, field in reader.fields.items():
        if keep(key) and not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, changes.pop(key, field.contents()), *field.types)
    for key, value in changes.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in filter(lambda tensor: keep(tensor.name), reader.tensors):
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, data in (tensors or {}).items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out
