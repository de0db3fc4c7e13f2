"""transformers and compressed-tensors as outside readers, and tiny models that transformers itself saves."""

import torch
import transformers as hf

from tests.support import tiny

_NOT_SETTINGS = ("architectures", "model_type", "torch_dtype")
TEXT = {key: value for key, value in tiny.CONFIG.items() if key not in _NOT_SETTINGS} | {
    "pad_token_id": 0,
    "bos_token_id": 1,
}
MLA = TEXT | {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 256,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 128,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 64}
CLIP = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 4, "out_hidden_size": 256}
QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}

CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**TEXT),
    "qwen3-moe": lambda: hf.Qwen3MoeConfig(**TEXT, **EXPERTS, num_experts=4),
    "mixtral": lambda: hf.MixtralConfig(**TEXT, num_local_experts=4),
    "deepseek": lambda: hf.DeepseekV3Config(**MLA, q_lora_rank=128),
    "deepseek-no-q-lora": lambda: hf.DeepseekV3Config(**MLA, q_lora_rank=None),
    "deepseek-ragged": lambda: hf.DeepseekV3Config(
        **MLA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, q_lora_rank=128
    ),
    "phimoe": lambda: hf.PhimoeConfig(**TEXT, num_local_experts=4),
    "llava": lambda: hf.LlavaConfig(
        text_config=hf.LlamaConfig(**TEXT),
        vision_config=hf.CLIPVisionConfig(**CLIP, image_size=28, patch_size=14),
        image_token_index=319,
    ),
    "qwen2.5-vl": lambda: hf.Qwen2_5_VLConfig(text_config=TEXT | QWEN_ROPE, vision_config=QWEN_VISION),
    "llama4": lambda: hf.Llama4TextConfig(
        **TEXT | {"intermediate_size": 128}, intermediate_size_mlp=256, num_local_experts=3, head_dim=64
    ),
}
# Each does something in its forward pass that a runner could get wrong.
SMALL = TEXT | {"head_dim": 64, "sliding_window": 16}
RUNNER_CONFIGS = {
    "gpt2": lambda: hf.GPT2Config(n_embd=128, n_layer=2, n_head=4, vocab_size=320),  # transposed weights
    "opt": lambda: hf.OPTConfig(**TEXT, ffn_dim=512, word_embed_proj_dim=128),  # goes around its base model
    "gemma2": lambda: hf.Gemma2Config(**SMALL, attn_logit_softcapping=0.5, final_logit_softcapping=0.5),
    "granite": lambda: hf.GraniteConfig(**TEXT, logits_scaling=4.0),
    "gpt-oss": lambda: hf.GptOssConfig(**SMALL, num_local_experts=4, num_experts_per_tok=2),  # interleaved stacks
    "granitemoe": lambda: hf.GraniteMoeConfig(**TEXT, num_local_experts=4, num_experts_per_tok=2),
    "gemma4": lambda: hf.Gemma4TextConfig(  # later layers take the keys and values of earlier ones
        **SMALL | {"num_hidden_layers": 4},
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=320,
        hidden_size_per_layer_input=16,
    ),
}


def auto_class(config):
    is_text = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "vision_config")
    return hf.AutoModelForCausalLM if is_text else hf.AutoModelForImageTextToText


def generate(name, folder, lively=False, **saving):
    """`lively` makes the weights large enough that every layer, and each token's place, moves the logits."""
    config = (CONFIGS | RUNNER_CONFIGS)[name]()
    model = auto_class(config).from_config(config, dtype=torch.bfloat16)
    for seed, parameter in enumerate(model.parameters()):
        if parameter.ndim > 1:
            parameter.data = tiny.randn(*parameter.shape, seed=seed) * (4 if lively else 1)
    model.save_pretrained(folder, **saving)
    return folder


def load(folder, dequantize=True, dtype=torch.bfloat16):
    """The model on the CPU, after checking that transformers met exactly the tensors it expected."""
    arguments = {}
    method = tiny.quantization_of(folder).get("quant_method")
    if dequantize and method == "compressed-tensors":
        arguments["quantization_config"] = hf.CompressedTensorsConfig(dequantize=True)
    elif method == "fp8":
        arguments["quantization_config"] = hf.FineGrainedFP8Config(dequantize=True)
    if "attn_logit_softcapping" in tiny.config_of(folder):
        arguments["attn_implementation"] = "eager"
    loader = auto_class(hf.AutoConfig.from_pretrained(folder))
    model, info = loader.from_pretrained(folder, dtype=dtype, output_loading_info=True, **arguments)
    if arguments:  # a dequantized model has no use for them
        info["unexpected_keys"] = {key for key in info["unexpected_keys"] if not key.endswith(".input_global_scale")}
    assert {key: found for key, found in info.items() if found} == {}
    return model


def assert_loads_exactly(folder, scratch):
    """transformers ends up with the same weights as from a plain copy that `tiny` has dequantized."""
    config = tiny.config_of(folder)
    config.pop("quantization_config", None)
    tiny.save(scratch, tiny.dequantized(folder), config)
    expected, found = load(scratch).state_dict(), load(folder).state_dict()
    tiny.assert_same({name: found[name] for name in expected}, expected)


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(3, 67)[None]).logits.float()


def decompress(folder):
    """Every quantized weight as float32, by the compressed-tensors library and under the folder's own config."""
    from compressed_tensors.quantization import QuantizationConfig, dequantize

    [scheme] = QuantizationConfig.model_validate(tiny.quantization_of(folder)).config_groups.values()
    tensors = tiny.load(folder)
    return {
        f"{module}.weight": dequantize(
            tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"].float(), args=scheme.weights
        )
        for module in tiny.quantized_modules(folder)
    }
