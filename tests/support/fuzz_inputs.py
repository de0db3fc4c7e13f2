"""The sound files that the fuzzer starts from."""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import torch

import quantkit
from tests.support import gguf_models, tiny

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
    write(Path(sys.argv[1]))
