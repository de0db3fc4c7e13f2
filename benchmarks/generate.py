"""Checkpoints to measure on.

python benchmarks/generate.py 8b FOLDER        Llama-3-8B's shapes, Gaussian bf16, 16.06 GB in 4 shards
python benchmarks/generate.py deepseek FOLDER  DeepSeek-V3's names and shapes in 163 sparse files
"""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from quantkit.containers.safetensors import TensorSpec, lay_out_file
from quantkit.containers.shards import INDEX, lay_out_shards
from quantkit.stored import StoredTensor


def llama_8b() -> Iterator[TensorSpec]:
    hidden, inner, keys, vocabulary = 4096, 14336, 1024, 128256
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    yield TensorSpec("model.embed_tokens.weight", "BF16", (vocabulary, hidden))
    for index in range(32):
        yield from (TensorSpec(f"model.layers.{index}.{name}.weight", "BF16", shape) for name, shape in layer.items())
    yield TensorSpec("model.norm.weight", "BF16", (hidden,))
    yield TensorSpec("lm_head.weight", "BF16", (vocabulary, hidden))


def write_8b(folder: Path) -> None:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    files, places = lay_out_shards(([spec] for spec in llama_8b()), 5 * 10**9)
    for file in files:
        assert isinstance(file.head, bytes)
        (folder / file.name).write_bytes(file.head)

    def fill(seed: int, place: StoredTensor) -> None:
        values = torch.empty(place.shape, dtype=torch.bfloat16, device=device)
        values.normal_(0 if values.ndim == 2 else 1, 0.02, generator=torch.Generator(device).manual_seed(seed))
        with (folder / place.path).open("r+b") as shard:
            shard.seek(place.offset)
            shard.write(values.cpu().view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(len(places)), places.values()))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)


def write_tokenizer(folder: Path) -> None:
    """A token for each byte, so that the model can be scored."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(
        models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def deepseek_v3() -> Iterator[TensorSpec]:
    hidden = 7168

    def fp8(module: str, rows: int, columns: int) -> Iterator[TensorSpec]:
        yield TensorSpec(f"{module}.weight", "F8_E4M3", (rows, columns))
        yield TensorSpec(f"{module}.weight_scale_inv", "F32", (-(-rows // 128), -(-columns // 128)))

    def mlp(module: str, inner: int) -> Iterator[TensorSpec]:
        yield from fp8(f"{module}.gate_proj", inner, hidden)
        yield from fp8(f"{module}.up_proj", inner, hidden)
        yield from fp8(f"{module}.down_proj", hidden, inner)

    def plain(module: str, *shape: int) -> TensorSpec:
        return TensorSpec(f"{module}.weight", "BF16", shape)

    yield from (plain("model.embed_tokens", 129280, hidden), plain("lm_head", 129280, hidden))
    yield plain("model.norm", hidden)
    for index in range(62):  # the last is for multi-token prediction
        layer = f"model.layers.{index}"
        yield from (plain(f"{layer}.{norm}_layernorm", hidden) for norm in ("input", "post_attention"))
        yield from (plain(f"{layer}.self_attn.q_a_layernorm", 1536), plain(f"{layer}.self_attn.kv_a_layernorm", 512))
        yield from fp8(f"{layer}.self_attn.q_a_proj", 1536, hidden)
        yield from fp8(f"{layer}.self_attn.q_b_proj", 24576, 1536)
        yield from fp8(f"{layer}.self_attn.kv_a_proj_with_mqa", 576, hidden)
        yield from fp8(f"{layer}.self_attn.kv_b_proj", 32768, 512)
        yield from fp8(f"{layer}.self_attn.o_proj", hidden, 16384)
        if index < 3:
            yield from mlp(f"{layer}.mlp", 18432)
            continue
        yield plain(f"{layer}.mlp.gate", 256, hidden)
        yield TensorSpec(f"{layer}.mlp.gate.e_score_correction_bias", "F32", (256,))
        for expert in ("shared_experts", *(f"experts.{number}" for number in range(256))):
            yield from mlp(f"{layer}.mlp.{expert}", 2048)
    yield from (plain(f"{layer}.{name}", hidden) for name in ("enorm", "hnorm", "shared_head.norm"))
    yield from (plain(f"{layer}.{name}", 129280, hidden) for name in ("embed_tokens", "shared_head.head"))
    yield plain(f"{layer}.eh_proj", hidden, 2 * hidden)


def write_deepseek(folder: Path) -> None:
    specs, shards = list(deepseek_v3()), 163
    weight_map = {}
    for shard in range(shards):
        share = specs[shard * len(specs) // shards : (shard + 1) * len(specs) // shards]
        file, places = lay_out_file(f"model-{shard + 1:05}-of-{shards:06}.safetensors", share)
        assert isinstance(file.head, bytes)
        with (folder / file.name).open("wb") as handle:
            handle.write(file.head)
            handle.truncate(file.size)
        weight_map.update(dict.fromkeys(places, file.name))
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "torch_dtype": "bfloat16",
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    }
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    writers = {"8b": write_8b, "deepseek": write_deepseek}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=writers)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    writers[arguments.model](arguments.folder)
