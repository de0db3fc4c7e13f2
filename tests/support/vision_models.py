"""A tiny vision-language model for each projector, and an image as each of them takes it."""

import json
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support import gguf_models, language, tiny
from tests.support.gguf_models import sizes

IMAGE, BREAK = 300, 301  # token ids
MARKERS = ["\n\n", "<fake_token_around_image>", "<global-img>"]
COLOURS = {"image_mean": [0.4, 0.5, 0.3], "image_std": [0.3, 0.2, 0.25]}


class Row(NamedTuple):
    kind: str
    text: dict
    vision: dict
    size: tuple[int, int]
    """The height and width of an image that needs no resizing."""
    outer: dict = {}  # noqa: RUF012
    processor: dict = COLOURS

    @property
    def allow(self):
        """SmolVLM's rows have a single tile, which llama.cpp shows twice. `inputs_for` does the same."""
        return ["model-differs"] if self.processor is _UNTILED else []


def _rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": list(sections)}}


_VIT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = _VIT | {"image_size": 48, "patch_size": 8, "layer_norm_eps": 0.05}
_QWEN = {"depth": 3, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 128}
_QWEN3 = _QWEN | {"patch_size": 8, "num_position_embeddings": 25}
_DEEPSTACK = _QWEN3 | {"deepstack_visual_indexes": [0, 2]}
_QWEN3_TEXT = {"num_hidden_layers": 3, "head_dim": 64, **_rope(11, 11, 10)}
_UNTILED = COLOURS | {"do_image_splitting": False, "max_image_size": {"longest_edge": 48}}
_LLAMA = {"model_type": "llama"}
_GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "rope_theta": ..., "use_bidirectional_attention": "vision"}
_POOLED = {"patch_size": 4, "pooling_kernel_size": 2}

ROWS = {
    "idefics3": Row("idefics3", _LLAMA, _SIGLIP, (48, 48), {"scale_factor": 3}, _UNTILED),
    "smolvlm-square-mlp": Row("smolvlm", _LLAMA, _SIGLIP | {"intermediate_size": 64}, (48, 48), {}, _UNTILED),
    "gemma3": Row("gemma3", sizes.GEMMA, _SIGLIP | {"vision_use_head": False}, (48, 48), {"mm_tokens_per_image": 9}),
    "qwen2vl": Row(
        "qwen2_vl",
        _rope(4, 5, 7),
        {"depth": 2, "embed_dim": 64, "hidden_size": 128, "mlp_ratio": 3, "num_heads": 2},
        (84, 112),
    ),
    "qwen25vl": Row("qwen2_5_vl", _rope(4, 5, 7), _QWEN | {"fullatt_block_indexes": [1]}, (140, 196)),
    "qwen3vl": Row("qwen3_vl", _QWEN3_TEXT, _DEEPSTACK, (48, 64)),
    "qwen3vlmoe": Row(
        "qwen3_vl_moe", _QWEN3_TEXT | sizes.EXPERTS | {"moe_intermediate_size": 96}, _DEEPSTACK, (48, 64)
    ),
    "qwen35": Row("qwen3_5", sizes.LINEAR, _QWEN3, (48, 64)),
    "qwen35moe": Row("qwen3_5_moe", sizes.LINEAR | sizes.EXPERTS | sizes.SHARED, _QWEN3, (48, 64)),
    "mistral3": Row(
        "mistral3",
        {"model_type": "mistral", "sliding_window": None, "rms_norm_eps": 1e-5},
        _VIT | {"model_type": "pixtral", "image_size": 128, "patch_size": 8, "hidden_act": "silu"},
        (48, 64),
        {"multimodal_projector_bias": True},
        COLOURS | {"size": {"longest_edge": 96}},
    ),
    "gemma4": Row(
        "gemma4",
        _GEMMA4,
        _VIT
        | _POOLED
        | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 32}
        | {"use_clipped_linears": True, "standardize": True},
        (64, 80),
        processor={},
    ),
    "gemma4-unified": Row(
        "gemma4_unified",
        _GEMMA4,
        _POOLED | {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 16},
        (64, 80),
        processor={},
    ),
}


def generate(name, folder):
    row = ROWS[name]
    if row.kind not in hf.CONFIG_MAPPING:
        pytest.skip(f"transformers {hf.__version__} has no {row.kind}")
    text = {key: value for key, value in (sizes.BASE | row.text).items() if value is not ...}
    settings = {"text_config": text, "vision_config": row.vision, "image_token_id": IMAGE, **row.outer}
    gguf_models.generate(name, folder, hf.AutoConfig.for_model(row.kind, **deepcopy(settings)))
    tokenizer = language.tokenizer(eos_token="<|im_end|>", merges=[("Ġ", "t")])
    tokenizer.add_tokens([*MARKERS, *(f"<{each}>" for each in range(len(tokenizer) + len(MARKERS), BREAK))])
    tokenizer.add_tokens(["[IMG_BREAK]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(row.processor))
    if row.vision.get("use_clipped_linears"):
        tensors = tiny.load(folder)
        for index, key in enumerate(key for key in tensors if key.endswith(("put_min", "put_max"))):
            tensors[key].fill_((1.5 + index % 5 / 4) * (-1 if key.endswith("min") else 1))
        save_file(tensors, folder / "model.safetensors")
    return folder


def image_for(name):
    return np.random.default_rng(0).integers(0, 256, (*ROWS[name].size, 3), np.uint8)


def inputs_for(name, image, tokens):
    """Return what the family's processor gives its model. The processors themselves need Pillow and torchvision."""
    row, inputs = ROWS[name], {"input_ids": tokens}
    mean, std = (torch.tensor(row.processor.get(key, each)) for key, each in (("image_mean", 0), ("image_std", 1)))
    pixels, (height, width) = (torch.from_numpy(image) / 255 - mean) / std, row.size
    if row.kind.startswith("qwen"):
        patch = row.vision.get("patch_size", 14)
        patches = pixels.view(height // patch // 2, 2, patch, -1, 2, patch, 3).permute(0, 3, 1, 4, 6, 2, 5)
        frames = torch.stack([patches.flatten(0, 3)] * 2, 2).flatten(1)
        inputs |= {"pixel_values": frames, "image_grid_thw": torch.tensor([[1, height // patch, width // patch]])}
    elif row.kind.startswith("gemma4"):
        patch = row.vision["patch_size"] * (row.vision["pooling_kernel_size"] if "unified" in row.kind else 1)
        patches = pixels.view(height // patch, patch, -1, patch, 3).transpose(1, 2).flatten(2).flatten(0, 1)
        places = torch.cartesian_prod(torch.arange(height // patch), torch.arange(width // patch)).flip(1)
        inputs |= {"pixel_values": patches[None], "image_position_ids": places[None]}
    else:
        tiles = pixels.permute(2, 0, 1)[None]
        inputs["pixel_values"] = tiles.expand(1, 2, -1, -1, -1) if row.text is _LLAMA else tiles
    if row.kind == "mistral3":
        return inputs | {"image_sizes": torch.tensor([row.size])}
    kinds = {"gemma3": "token_type_ids", "idefics3": None, "smolvlm": None}.get(row.kind, "mm_token_type_ids")
    return inputs | ({kinds: (tokens == IMAGE).int()} if kinds else {})
