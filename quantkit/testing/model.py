"""The small Llama that the conformance suite converts, and helpers that read and write it without quantkit."""

import json
from importlib.resources import files
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from quantkit.core.checkpoint import Json

DOWN = "model.layers.0.mlp.down_proj"
_SPECIAL = ["<s>", "</s>"]
_MERGES = [("t", "h"), ("th", "e")]
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "vocab_size": 260,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "dtype": "bfloat16",
}
_MATRICES = {
    "model.embed_tokens": (260, 256),
    "lm_head": (260, 256),
    "model.layers.0.self_attn.q_proj": (256, 256),
    "model.layers.0.self_attn.k_proj": (128, 256),
    "model.layers.0.self_attn.v_proj": (128, 256),
    "model.layers.0.self_attn.o_proj": (256, 256),
    "model.layers.0.mlp.gate_proj": (512, 256),
    "model.layers.0.mlp.up_proj": (512, 256),
    DOWN: (256, 512),
}
_NORMS = "model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"


def random_matrix(shape: tuple[int, int], seed: int = 0) -> Tensor:
    """Return Gaussian bfloat16 values whose magnitude differs in each 32×32 tile, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 0.02 + 0.06 * torch.rand(-(-shape[0] // 32), -(-shape[1] // 32), generator=generator)
    spread = sizes.repeat_interleave(32, 0).repeat_interleave(32, 1)[: shape[0], : shape[1]]
    return (torch.randn(shape, generator=generator) * spread).bfloat16()


def write_llama(folder: Path, unusual: bool = False) -> None:
    """Write a one-layer Llama. If `unusual`, it has fp16, biases, a tied head and an MLP size not divisible by 64."""
    inner = 480 if unusual else 512
    shapes = {name: (inner if rows == 512 else rows, inner if n == 512 else n) for name, (rows, n) in _MATRICES.items()}
    tensors = {f"{name}.weight": random_matrix(shape, seed) for seed, (name, shape) in enumerate(shapes.items())}
    tensors |= {f"{name}.weight": torch.ones(256, dtype=torch.bfloat16) for name in _NORMS}
    config = _CONFIG
    if unusual:
        del tensors["lm_head.weight"]
        tensors |= {f"{name}.bias": random_matrix((1, shapes[name][0]))[0] for name in shapes if "attn" in name}
        tensors = {name: tensor.half() for name, tensor in tensors.items()}
        config = dict(config, dtype="float16", intermediate_size=inner, attention_bias=True, tie_word_embeddings=True)
    save(folder, tensors, config)
    pieces = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, _MERGES))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": _SPECIAL[0], "eos_token": _SPECIAL[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_text(folder: Path) -> Path:
    (folder / "text.txt").write_bytes(files("quantkit.runner").joinpath("smoke.txt").read_bytes())
    return folder / "text.txt"


def save(folder: Path, tensors: dict[str, Tensor], config: Json | None = None) -> None:
    """Replace the folder's safetensors files with `tensors`, and its config.json with `config` if given."""
    folder.mkdir(exist_ok=True)
    for stale in folder.glob("*.safetensors*"):
        stale.unlink()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))


def load(folder: Path) -> dict[str, Tensor]:
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def contents(folder: Path) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())
