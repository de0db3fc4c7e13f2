"""Checkpoints to measure on.

python benchmarks/generate.py 8b FOLDER              Llama-3-8B's shapes, Gaussian bf16, 16.06 GB in 4 shards
python benchmarks/generate.py 8b-adapter FOLDER      a float32 LoRA of rank 64 on all its projections, 0.67 GB
python benchmarks/generate.py deepseek FOLDER        DeepSeek-V3's names and shapes in 163 sparse files
python benchmarks/generate.py deepseek-slice FOLDER  two of its layers with 32 experts each, Gaussian FP8, 3.4 GB
python benchmarks/generate.py small-experts FOLDER   62,000 bf16 matrices of 128 by 128, 2.0 GB
python benchmarks/generate.py large-experts FOLDER   as many bytes in 240 matrices of 2048 by 2048
"""

import argparse
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.core.stored_tensor import StoredTensor
from quantkit.formats.gguf.tokenizer.bpe import pre_tokenizer_steps
from quantkit.io.containers.safetensors import TensorSpec, lay_out_file
from quantkit.io.containers.shards import INDEX, lay_out_shards

DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "attention_bias": False,
    "attention_dropout": 0.0,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "ep_size": 1,
    "first_k_dense_replace": 3,
    "hidden_act": "silu",
    "hidden_size": 7168,
    "initializer_range": 0.02,
    "intermediate_size": 18432,
    "kv_lora_rank": 512,
    "max_position_embeddings": 163840,
    "model_type": "deepseek_v3",
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_group": 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 61,
    "num_key_value_heads": 128,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
    },
    "rms_norm_eps": 1e-06,
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
        "type": "yarn",
    },
    "rope_theta": 10000,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "use_cache": True,
    "v_head_dim": 128,
    "vocab_size": 129280,
}

DEEPSEEK_SLICE = DEEPSEEK_V3 | {
    "first_k_dense_replace": 0,
    "n_routed_experts": 32,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 0,
    "vocab_size": 4096,
}


class Llama(NamedTuple):
    """The defaults are Llama-3-8B's. Other widths keep its proportions, and are multiples of 512."""

    hidden: int = 4096
    layers: int = 32
    vocabulary: int = 128256

    @property
    def inner(self) -> int:
        return self.hidden * 7 // 2

    def tensors(self) -> Iterator[TensorSpec]:
        hidden, inner, keys = self.hidden, self.inner, self.hidden // 4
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
        yield TensorSpec("model.embed_tokens.weight", "BF16", (self.vocabulary, hidden))
        for index in range(self.layers):
            for name, shape in layer.items():
                yield TensorSpec(f"model.layers.{index}.{name}.weight", "BF16", shape)
        yield TensorSpec("model.norm.weight", "BF16", (hidden,))
        yield TensorSpec("lm_head.weight", "BF16", (self.vocabulary, hidden))


def write_llama(folder: Path, model: Llama) -> None:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    files, places = lay_out_shards(([spec] for spec in model.tensors()), 5 * 10**9)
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
        "hidden_size": model.hidden,
        "intermediate_size": model.inner,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.hidden // 128,
        "num_key_value_heads": model.hidden // 512,
        "vocab_size": model.vocabulary,
        "eos_token_id": 256,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)


def write_adapter(folder: Path, model: Llama, rank: int = 64) -> None:
    specs = []
    for name, _, shape in (each for each in model.tensors() if each.name.endswith("_proj.weight")):
        module = f"base_model.model.{name.removesuffix('.weight')}"
        specs.append(TensorSpec(f"{module}.lora_A.weight", "F32", (rank, shape[1])))
        specs.append(TensorSpec(f"{module}.lora_B.weight", "F32", (shape[0], rank)))
    file, places = lay_out_file("adapter_model.safetensors", specs)
    assert isinstance(file.head, bytes)
    (folder / file.name).write_bytes(file.head)
    fill_with_noise(folder, list(places.values()))
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))


def write_tokenizer(folder: Path) -> None:
    """A token for each byte, so that the model can be scored."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(
        models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_many_experts(folder: Path, layers: int, experts: int, width: int) -> None:
    """A Qwen3-MoE in which every matrix but the routers is `width` by `width`."""
    specs = [TensorSpec(f"{name}.weight", "BF16", (width, width)) for name in ("model.embed_tokens", "lm_head")]
    specs.append(TensorSpec("model.norm.weight", "BF16", (width,)))
    shapes: dict[str, tuple[int, ...]] = {"mlp.gate": (experts, width)}
    shapes |= {f"self_attn.{x}_norm": (128,) for x in "qk"} | {f"self_attn.{x}_proj": (width, width) for x in "qkvo"}
    shapes |= {f"{x}_layernorm": (width,) for x in ("input", "post_attention")}
    shapes |= {f"mlp.experts.{n}.{x}_proj": (width, width) for n in range(experts) for x in ("gate", "up", "down")}
    specs += (
        TensorSpec(f"model.layers.{i}.{name}.weight", "BF16", shapes[name]) for i in range(layers) for name in shapes
    )
    files, places = lay_out_shards(([spec] for spec in specs), 10**9)
    for file in files:
        assert isinstance(file.head, bytes)
        (folder / file.name).write_bytes(file.head)
    fill_with_noise(folder, list(places.values()))
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16", "head_dim": 128}
    sizes = dict.fromkeys(("hidden_size", "moe_intermediate_size", "vocab_size"), width)
    sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // 128)
    sizes |= {"num_hidden_layers": layers, "num_experts": experts, "num_experts_per_tok": 2, "norm_topk_prob": True}
    (folder / "config.json").write_text(json.dumps(config | sizes))


def deepseek_v3(config: Mapping[str, Any]) -> Iterator[TensorSpec]:
    hidden, vocabulary, experts = 7168, config["vocab_size"], config["n_routed_experts"]
    layers, ahead = config["num_hidden_layers"], config["num_nextn_predict_layers"]

    def fp8(module: str, rows: int, columns: int) -> Iterator[TensorSpec]:
        yield TensorSpec(f"{module}.weight", "F8_E4M3", (rows, columns))
        yield TensorSpec(f"{module}.weight_scale_inv", "F32", (-(-rows // 128), -(-columns // 128)))

    def mlp(module: str, inner: int) -> Iterator[TensorSpec]:
        yield from fp8(f"{module}.gate_proj", inner, hidden)
        yield from fp8(f"{module}.up_proj", inner, hidden)
        yield from fp8(f"{module}.down_proj", hidden, inner)

    def plain(module: str, *shape: int) -> TensorSpec:
        return TensorSpec(f"{module}.weight", "BF16", shape)

    yield from (plain("model.embed_tokens", vocabulary, hidden), plain("lm_head", vocabulary, hidden))
    yield plain("model.norm", hidden)
    for index in range(layers + ahead):  # the last is for multi-token prediction
        layer = f"model.layers.{index}"
        yield from (plain(f"{layer}.{norm}_layernorm", hidden) for norm in ("input", "post_attention"))
        yield from (plain(f"{layer}.self_attn.q_a_layernorm", 1536), plain(f"{layer}.self_attn.kv_a_layernorm", 512))
        yield from fp8(f"{layer}.self_attn.q_a_proj", 1536, hidden)
        yield from fp8(f"{layer}.self_attn.q_b_proj", 24576, 1536)
        yield from fp8(f"{layer}.self_attn.kv_a_proj_with_mqa", 576, hidden)
        yield from fp8(f"{layer}.self_attn.kv_b_proj", 32768, 512)
        yield from fp8(f"{layer}.self_attn.o_proj", hidden, 16384)
        if index < config["first_k_dense_replace"]:
            yield from mlp(f"{layer}.mlp", 18432)
            continue
        yield plain(f"{layer}.mlp.gate", experts, hidden)
        yield TensorSpec(f"{layer}.mlp.gate.e_score_correction_bias", "F32", (experts,))
        for expert in ("shared_experts", *(f"experts.{number}" for number in range(experts))):
            yield from mlp(f"{layer}.mlp.{expert}", 2048)
    if not ahead:
        return
    yield from (plain(f"{layer}.{name}", hidden) for name in ("enorm", "hnorm", "shared_head.norm"))
    yield from (plain(f"{layer}.{name}", vocabulary, hidden) for name in ("embed_tokens", "shared_head.head"))
    yield plain(f"{layer}.eh_proj", hidden, 2 * hidden)


def write_deepseek(folder: Path, config: Mapping[str, Any], shards: int) -> list[StoredTensor]:
    specs, weight_map, tensors = list(deepseek_v3(config)), {}, []
    for shard in range(shards):
        share = specs[shard * len(specs) // shards : (shard + 1) * len(specs) // shards]
        file, places = lay_out_file(f"model-{shard + 1:05}-of-{shards:06}.safetensors", share)
        assert isinstance(file.head, bytes)
        with (folder / file.name).open("wb") as handle:
            handle.write(file.head)
            handle.truncate(file.size)
        weight_map.update(dict.fromkeys(places, file.name))
        tensors += places.values()
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    (folder / "config.json").write_text(json.dumps(config))
    write_large_tokenizer(folder, config["vocab_size"])
    return tensors


def write_large_tokenizer(folder: Path, size: int) -> None:
    """Made-up tokens, each with its merge, under DeepSeek's splitting: as much to parse as the real one."""
    from tokenizers import pre_tokenizers

    special, alphabet = ["<s>", "</s>"], sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("".join(word) for length in range(2, 8) for word in product("etaoinsh", repeat=length))
    words = list(islice(words, size - len(special) - len(alphabet)))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    tokenizer = {
        "added_tokens": [{"id": id, "content": text, **flags} for id, text in enumerate(special)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizer_steps("deepseek-v3")},
        "model": {
            "type": "BPE",
            "vocab": {text: id for id, text in enumerate([*special, *alphabet, *words])},
            "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, indent=2))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def fill_with_noise(folder: Path, tensors: list[StoredTensor]) -> None:
    """One run of values for each type, repeated."""
    import torch

    normal = torch.randn(1 << 22, generator=torch.Generator().manual_seed(0))
    runs = {
        "F8_E4M3": (normal * 100).clamp(-448, 448).to(torch.float8_e4m3fn),
        "BF16": (normal * 0.02).bfloat16(),
        "F32": (normal * 0.2).exp() * 2e-4,
    }
    for tensor in tensors:
        data = runs[tensor.dtype].view(torch.uint8).numpy().data
        with (folder / tensor.path).open("r+b") as shard:
            shard.seek(tensor.offset)
            for done in range(0, tensor.nbytes, len(data)):
                shard.write(data[: tensor.nbytes - done])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "model", choices=("8b", "8b-adapter", "deepseek", "deepseek-slice", "small-experts", "large-experts")
    )
    parser.add_argument("folder", type=Path)
    for name, default in Llama._field_defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"in place of the 8b's {default}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    if arguments.model == "deepseek":
        write_deepseek(arguments.folder, DEEPSEEK_V3, 163)
    elif arguments.model == "deepseek-slice":
        fill_with_noise(arguments.folder, write_deepseek(arguments.folder, DEEPSEEK_SLICE, 4))
    elif arguments.model.endswith("-experts"):
        write_many_experts(
            arguments.folder, *((128, 160, 128) if arguments.model == "small-experts" else (15, 4, 2048))
        )
    else:
        write = write_llama if arguments.model == "8b" else write_adapter
        write(arguments.folder, Llama(arguments.hidden, arguments.layers, arguments.vocabulary))
