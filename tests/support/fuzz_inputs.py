"""The sound files that the fuzzer starts from."""

import json
import shutil
import struct
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

import quantkit
from quantkit.commands.convert import release
from quantkit.core import plugins
from tests.support import gguf_models, tiny
from tests.support.fuzz_arguments import RELEASE

SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))],
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, *[6] * 256],
    "tokenizer.ggml.scores": [-float(id) for id in range(262)],
}


def write(folder, models=gguf_models.MODELS):
    for kind in ("safetensors", "gguf", "imatrix", "bin"):
        (folder / kind).mkdir(parents=True)
    for name in models:
        source = gguf_models.generate(name, folder / "safetensors" / name)
        (source / "chat_template.jinja").write_text("{{ messages }}")
        quantkit.convert(source, folder / "gguf" / f"{name}.gguf", "gguf:q8_0", device="cpu")
    source, file = folder / "safetensors" / "mixtral", folder / "gguf" / "mixtral.gguf"
    for to in ("fp8-block", "ct-fp8", "int8"):
        quantkit.convert(source, source.with_name(to), to, calibrate="none", max_shard_size="500kB", device="cpu")
    modelopt = tiny.save(source.with_name("modelopt"), tiny.tensor_fp8(tiny.llama()))
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (modelopt / "hf_quant_config.json").write_text(json.dumps(settings))
    without = ("quantkit.", "tokenizer.")
    gguf_models.rewritten(file, file.with_name("pieces.gguf"), lambda key: not key.startswith(without), **SENTENCEPIECE)
    _imatrices(file, folder / "imatrix")
    _pickles(folder / "bin")
    _bitsandbytes(folder / "safetensors" / "llama-llama3", folder / "bitsandbytes")
    _adapters(source, folder / "adapter")
    _release(source, folder / "release")
    for name in ("mixtral", "llama-llama3") if "quantkit-mlx" in plugins.packages() else ():
        quantkit.convert(source.with_name(name), folder / "mlx" / name, "mlx:q4", calibrate="none", device="cpu")


def _bitsandbytes(source, folder):
    """The names, shapes and states that transformers saves with bitsandbytes."""
    for kind in ("nf4", "int8"):
        tensors = {name: each.half() for name, each in tiny.load(source).items()}
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            shape, count = tensors[name].shape, tensors[name].numel()
            state = {"quant_type": kind, "blocksize": 64, "dtype": "float16", "shape": shape, "nested_blocksize": 256}
            text = json.dumps(state | {"nested_dtype": "float32", "nested_offset": 0.1}).ljust(600).encode()
            parts = {
                "": torch.ones(count // 2, 1, dtype=torch.uint8),
                ".absmax": torch.ones(count // 64, dtype=torch.uint8),
                ".quant_map": torch.ones(16),
                ".nested_absmax": torch.ones(-(-count // 64 // 256)),
                ".nested_quant_map": torch.ones(256),
                ".quant_state.bitsandbytes__nf4": torch.tensor(list(text), dtype=torch.uint8),
            }
            if kind == "int8":
                parts = {"": torch.ones(shape, dtype=torch.int8), "_format": torch.zeros((), dtype=torch.uint8)}
                tensors[name.removesuffix("weight") + "SCB"] = torch.ones(shape[0])
            tensors |= {name + suffix: part for suffix, part in parts.items()}
        settings = {"quant_method": "bitsandbytes", "load_in_4bit": kind == "nf4", "load_in_8bit": kind == "int8"}
        shutil.copytree(source, folder / kind)
        save_file(tensors, folder / kind / "model.safetensors")
        (folder / kind / "config.json").write_text(
            json.dumps(tiny.config_of(source) | {"quantization_config": settings})
        )


def _adapters(base, folder):
    """The names and shapes that PEFT saves for a Mixtral."""
    config = tiny.config_of(base)
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    query, experts, rank = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.experts", config["num_local_experts"]
    lora = {f"{query}.lora_A.weight": (2, hidden), f"{query}.lora_B.weight": (hidden, 2)}
    embedding = {
        "lora_embedding_A": (2, vocabulary),
        "lora_embedding_B": (hidden, 2),
        "lora_magnitude_vector": (hidden,),
    }
    adapters = {
        "saved": (
            {"lm_head.weight": (vocabulary, hidden), "model.embed_tokens.trainable_tokens_delta": (2, hidden)},
            {"modules_to_save": ["lm_head"], "trainable_token_indices": {"embed_tokens": [7, 40]}},
        ),
        "dora": (
            {f"{query}.lora_magnitude_vector": (hidden,)}
            | {f"model.embed_tokens.{k}": v for k, v in embedding.items()},
            {"use_dora": True, "use_rslora": True, "alpha_pattern": {r"layers\.0\..*": 3.5}, "fan_in_fan_out": False},
        ),
        "experts": (
            {f"{experts}.lora_A.weight": (rank, inner), f"{experts}.lora_B.weight": (hidden, rank)},
            {"target_parameters": ["experts.down_proj"], "rank_pattern": {"down_proj": 1}, "peft_version": "0.19.1"},
        ),
    }
    for name, (shapes, settings) in adapters.items():
        (folder / name).mkdir(parents=True)
        tensors = {f"base_model.model.{key}": torch.ones(shape) for key, shape in (lora | shapes).items()}
        save_file(tensors, folder / name / "adapter_model.safetensors")
        common = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 4}
        (folder / name / "adapter_config.json").write_text(json.dumps(common | settings))


def _release(source, folder):
    """A release that was stopped before its card."""
    with mock.patch.object(release, "write_card", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        quantkit.convert(source, folder, RELEASE, device="cpu")


def _imatrices(model, folder):
    matrices = {name: each.shape for name, each in gguf_models.tensors_of(model).items() if len(each.shape) > 1}
    sums = {name: np.ones((*shape[2:], shape[0]), np.float32) for name, shape in matrices.items()}
    writer = gguf.GGUFWriter(folder / "imatrix.gguf", "")
    writer.add_type("imatrix")
    legacy = struct.pack("<i", len(sums))
    for name, values in sums.items():
        writer.add_tensor(f"{name}.in_sum2", values)
        writer.add_tensor(f"{name}.counts", np.ones(values.size // values.shape[-1], np.float32))
        legacy += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, values.size) + values.tobytes()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (folder / "imatrix.dat").write_bytes(legacy)


def _pickles(folder):
    state = torch.nn.Linear(2, 2).state_dict()
    matrix = tiny.randn(8, 8)
    state |= {
        "model.embed_tokens.weight": matrix,
        "lm_head.weight": matrix,
        "model.layers.0.mlp.up_proj.weight": torch.nn.Parameter(tiny.randn(32, 32)),
        "model.layers.0.mlp.down_proj.weight": matrix[2:, 1:5].T,
        "model.mask": torch.ones(2, 1, 2, dtype=torch.bool),
        "model.ids": torch.ones(3, dtype=torch.uint16),
        "model._extra_state": {"size": torch.Size([1]), "data": b"ab", "none": None},
    }
    torch.save(state, folder / "zip.bin")
    torch.save(state, folder / "protocol4.bin", pickle_protocol=4)
    torch.save(state, folder / "legacy.bin", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
