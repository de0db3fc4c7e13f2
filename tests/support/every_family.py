"""A tiny random model of any family in the installed transformers, made by shrinking the family's default config."""

import re
import warnings

import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

MAPPINGS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT")
CLASSES = {kind: name for key in MAPPINGS for kind, name in getattr(auto, f"MODEL_FOR_{key}_MAPPING_NAMES").items()}
WIDTH, HEADS, VOCABULARY, MAX_PARAMETERS = 64, 4, 384, 60_000_000
LAYERS = r"(\w+_)?(num_hidden_layers|num_layers)|num_\w+coder_layers|\w*coder_layers|n_layers?|depth|num_blocks"
EXPERT_COUNTS = r"num_experts|num_local_experts|n_routed_experts|moe_num_experts"
EXPERT_SIZES = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?(num_attention_heads|num_heads|attention_heads|num_key_value_heads)|n_heads?|num_kv_heads": HEADS,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|intermediate_dim)|d_ff|dff|n_inner|d_inner": 2 * WIDTH,
    r"(\w+_)?(hidden_size|embed_dim|hidden_dim|embedding_size|embedding_dim)|d_model|n_embd|emb_dim|dim": WIDTH,
    r"projection_dim|output_dim|lru_width|word_embed_proj_dim|d_embed": WIDTH,
    r"(\w+_)?head_dim|d_kv|d_head|kv_channels|head_size": WIDTH // HEADS,
    rf"{EXPERT_COUNTS}|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"\w+_lora_rank|o_lora_rank|rotary_dim|hc_lowrank": 16,
    r"num_kv_shared_layers": 0,
    r"qk_head_dim": 2 * WIDTH // HEADS,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"mamba_d_head|mamba_headdim|mamba_d_state|state_size|ssm_state_size|chunk_size|mamba_chunk_size": 16,
    r"n_groups|num_expert_group|num_filters": 1,
    r"mamba_d_ssm|mlp_dim|share_expert_dim|hidden_size_global": 2 * WIDTH,
}
UNSET = {"head_dim": 16, "num_key_value_heads": HEADS, "num_experts_per_tok": 2, "n_routed_experts": 4}
UNSET |= {"n_shared_experts": 1, "vocabulary_map": {"<image>": 300, "<|extra_200|>": 301, "IMGIMGAZ": 302}}


def text(**settings):
    return {"text_config": settings}


def mrope(*sections):
    return {"rope_parameters": {"mrope_section": list(sections)}}


def part(kind, **settings):
    return shrunk(hf.AutoConfig.for_model(kind).to_dict(), 2) | settings


def overrides():
    """What each family needs besides, mostly sizes that must agree with each other. Keys list model types."""
    decoder = part("bert", is_decoder=True, add_cross_attention=True)
    rope = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
    sizes = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
    indexer = {f"indexer_{key}": size for key, size in sizes.items()}
    gemma_experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": WIDTH}
    return {
        "apertus1p5": {
            "audio_config": {"codebook_dim": WIDTH, "num_filters": 4},
            "vision_config": {"base_channels": 32},
        },
        "blt": {"encoder_hash_byte_group_vocab": 64, "global_config": {"hidden_size": 2 * WIDTH, "head_dim": 32}},
        "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 1}},
        "cohere_compass_text": rope,
        "cohere_compass": text(**rope),
        "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
        "deepseek_ocr2": text(mlp_layer_types=["dense", "sparse", "sparse", "sparse"]),
        "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "n_recurrent_loops": 1},
        "diffusion_gemma": text(num_experts=8, top_k_experts=2, moe_intermediate_size=WIDTH),
        "emu3": {"vq_config": {"base_channels": 32}},
        "encoder-decoder": {"encoder": part("bert"), "decoder": decoder},
        "vision-encoder-decoder": {"encoder": part("vit"), "decoder": decoder},
        "speech-encoder-decoder": {"encoder": part("wav2vec2"), "decoder": decoder},
        "ernie4_5_vl_moe": text(moe_intermediate_size=[128, 64], **mrope(3, 3, 2)),
        "florence2": {"vision_config": {"depths": [1, 1, 1, 1], "embed_dim": [32, 32, 64, 64]}},
        "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
        "gemma4_text": gemma_experts,
        "gemma4": text(**gemma_experts),
        "glm46v glm4v glm_ocr glmga paddleocr_vl qwen2_5_vl qwen2_vl qwen2_5_omni_thinker": text(**mrope(2, 3, 3)),
        "glm4v_moe": text(**mrope(2, 1, 1)),
        "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1", "spatial_target_layers": [1]},
        "janus": {"vq_config": {"base_channels": 32, "latent_channels": 32}, "vision_config": {"image_size": 32}},
        "kolibri1_1": {"index_layers": [3], "index_num_heads": 1, "kv_source_layers": [0, 1, 2, 3]},
        "kyutai_speech_to_text": {"codec_config": {"upsample_groups": WIDTH, "num_filters": 4}},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
        "mamba2": {"num_heads": 8},
        "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 48},
        "mistral4": {"head_dim": 32},
        "mistral_large4": text(kv_source_layers=[0, 1, 2, 3]),
        "molmo2 molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
        "moonshine_streaming": {"num_key_value_heads": HEADS},
        "muse_spark": {"audio_config": {"hidden_sizes": [32, 64]}},
        "qwen3_omni_moe qwen2_5_omni": {"enable_audio_output": False, "thinker_config": text(**mrope(2, 3, 3))},
        "qwen4_exp_text": indexer,
        "qwen4_exp": text(**indexer),
        "reformer": {"is_decoder": True, "axial_pos_embds_dim": [32, 32]},
        "step3p7": text(sliding_window=64),
        "xmod": {"default_language": "en_XX"},
        "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 2 * WIDTH},
        "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "hybrid_layer_ids": [1, 3]},
        "zaya": {"num_experts_per_tok": 1},
    }


def shrunk(settings, layers, sizes=SIZES, unset=UNSET):
    """Shrink every size whose key is known, and keep the first entries of the lists that have one for each layer."""
    depth = next((value for key, value in settings.items() if re.fullmatch(LAYERS, key) and type(value) is int), None)
    result = {}
    for key, value in settings.items():
        if key == "per_layer_config":
            continue
        if isinstance(value, dict) and all(isinstance(each, str) for each in value):
            value = shrunk(value, 2 if "vis" in key or "audio" in key else layers, sizes, unset)
        elif isinstance(value, list) and depth and len(value) == depth > layers:
            value = [shrunk({key: each}, layers, sizes, unset)[key] for each in (*value[: layers - 1], value[-1])]
        elif value is None:
            value = unset.get(key)
        elif key == "mrope_section" and sizes is SIZES:
            value = [2, 3, 3]
        elif type(value) is int and re.fullmatch(LAYERS, key):
            value = min(value, layers)
        elif type(value) is int and re.search(r"token_(id|index)$", key):
            value = value if value < VOCABULARY else 300 + value % 80
        elif isinstance(value, list) and key.endswith("token_id"):
            value = 2
        elif type(value) is int and value > 0:
            value = next((size for pattern, size in reversed(sizes.items()) if re.fullmatch(pattern, key)), value)
        result[key] = value
    return result


def merged(settings, changes):
    nested = (key for key, value in changes.items() if isinstance(value, dict) and isinstance(settings.get(key), dict))
    return settings | changes | {key: merged(settings[key], changes[key]) for key in nested}


def with_wide_experts(settings):
    """Let the experts hold most of the weights, as they do in a real model."""
    result = {key: with_wide_experts(each) if isinstance(each, dict) else each for key, each in settings.items()}
    if any(re.fullmatch(EXPERT_COUNTS, str(key)) and value for key, value in settings.items()):
        key = next((each for each in EXPERT_SIZES if type(settings.get(each)) is int), None)
        result |= {key: 16 * WIDTH} if key else {}
    return result


def has_experts(model):
    names = (name.split(".") for name, _ in model.named_parameters())
    return any("experts" in parts or "block_sparse_moe" in parts for parts in names)


def config_of(kind, settings):
    """Return the config for the family's model class, which may take only the language model's."""
    config, wanted = hf.CONFIG_MAPPING[kind].from_dict(settings), getattr(hf, CLASSES[kind]).config_class
    text_config = config.get_text_config(decoder=True)
    return text_config if type(config) is not wanted and type(text_config) is wanted else config


def tiny_settings(kind):
    changes = next((each for kinds, each in overrides().items() if kind in kinds.split()), {})
    defaults = {} if kind.endswith("encoder-decoder") else hf.CONFIG_MAPPING[kind]().to_dict()
    return merged(shrunk(defaults, 4), changes)


def tiny_model(kind, wide_experts=False):
    model_class = getattr(hf, CLASSES[kind])
    with warnings.catch_warnings(action="ignore"):
        settings = tiny_settings(kind)
        config = config_of(kind, with_wide_experts(settings) if wide_experts else settings)
        with torch.device("meta"):
            assert (count := model_class(config).num_parameters()) < MAX_PARAMETERS, f"{count:,} parameters"
        torch.manual_seed(0)
        return model_class(config).eval()


@torch.no_grad()
def logits(model):
    config, ids = model.config, torch.arange(5, 21)[None]
    inputs = {"input_ids": ids}
    if model.main_input_name in ("input_features", "input_values"):
        frames = 2 * getattr(config, "max_source_positions", 0)
        shape = (1, config.num_mel_bins, frames) if frames and hasattr(config, "num_mel_bins") else (1, 4000)
        inputs = {model.main_input_name: torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)}
    if model.main_input_name == "pixel_values":
        side = getattr(config, "vision_config", None) or config.encoder
        inputs = {} if config.is_encoder_decoder else inputs
        inputs["pixel_values"] = (
            torch.linspace(-1, 1, 3 * side.image_size**2).view(1, 3, side.image_size, -1).to(model.dtype)
        )
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    torch.manual_seed(0)  # diffusion models draw their canvas
    found = model(**inputs, use_cache=False).logits.float()
    return found.masked_fill(found < -1e30, 0)  # some models mask the image tokens
