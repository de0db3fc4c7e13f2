"""The release's promise: nothing public goes away, and what version 1 stored still opens."""

import json
import shutil

import gguf
import numpy as np
import pytest

import quantkit
from quantkit.core import plugins
from quantkit.executor.output.journal import Journal
from tests.support import surface, tiny

STAGE = ".quantkit-partial"


@pytest.fixture(scope="module")
def promised():
    absent = tuple(f"{each} " for each in {"quantkit-int4", "quantkit-microscaling"} - set(plugins.packages()))
    lines = (surface.ROOT / "tests/surface.txt").read_text("utf-8").splitlines()
    return {line for line in lines if not line.startswith(absent)}


@pytest.fixture(scope="module")
def present():
    return set(surface.lines())


@pytest.mark.slow
def test_nothing_public_was_removed_or_changed(promised, present):
    """A signature may gain optional parameters at its end. The line is then updated, and no other ever is."""
    assert sorted(promised - present) == [], "users depend on these"


def test_all_that_is_public_is_listed(promised, present):
    advice = "run `python -m tests.support.surface > tests/surface.txt` to list these"
    assert sorted(present - promised) == [], advice


# Samples of what version 1 stores. They never change: a new version gets samples of its own.

PROVENANCE = """{"provenance_version": 1, "quantkit_version": "0.0.1", "format": "bf16", "options": {}, "skip": [],
"source": {"name": "model", "format": "fp16"}}"""
JOURNAL = b"""\
9bac8449 {"journal_version":1}
24be7480 {"fingerprint":{"quantkit":"0.0.1","hub":null,"flags":{"--to":"int8","--option":{},"--skip":[],\
"--max-shard-size":null,"--imatrix":null,"--calibrate":null},"inputs":{"/model/config.json":[324,1,1,7]},\
"layout":"f87d38e6"},"token":"cff84554","files":{"model.safetensors":8}}
749cd475 {"rows":[[3,0,230,0.25,313.0]],"device":null,"samples":[["model.safetensors",391376,256,2831263250]]}
"""
MOVES = b"""\
9bac8449 {"journal_version":1}
d49d487e {"old":["config.json"],"new":[["config.json","0-cff84554.quantkit-partial",[324,1]]],"folders":[]}
"""
GGUF_KEYS = {
    "llama.context_length": 64,
    "llama.embedding_length": 32,
    "llama.block_count": 1,
    "llama.feed_forward_length": 32,
    "llama.attention.head_count": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-6,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": ["a", "b", "ab"],
    "tokenizer.ggml.token_type": [1, 1, 1],
    "tokenizer.ggml.merges": ["a b"],
    "quantkit.version": 1,
    "quantkit.model_digest": "cdf6995424fb5e55cdc06a836422dcd1046efe6d64a171a48241fbcd15f84f78",
    "quantkit.tokenizer_digest": "776940a39aba3e1439bfacf15db3837e897ab2ed7ec8a569c975dd9dd5c71b1d",
    "quantkit.float32": "output_norm.weight",
    "quantkit.copied_head": False,
    "quantkit.provenance": PROVENANCE,
    "quantkit.file.config.json": """{"model_type": "mistral", "dtype": "bfloat16", "tie_word_embeddings": true,
"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1,
"num_key_value_heads": 1, "vocab_size": 3}""",
    "quantkit.file.tokenizer.json": """{"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}}}""",
}


@pytest.mark.slow
def test_a_folder_with_provenance_is_a_source_and_can_be_overwritten(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "old")
    (folder / "quantkit.json").write_text(PROVENANCE)
    assert quantkit.convert(folder, tmp_path / "new", "fp32").dropped == []
    quantkit.convert(llama, folder, "fp32", overwrite=True)
    written = json.loads((folder / "quantkit.json").read_text())
    assert written.keys() >= json.loads(PROVENANCE).keys()
    assert (written["format"], written["source"].keys()) == ("fp32", {"name", "format"})


def test_a_journal_is_read_and_tells_which_release_made_it(llama, tmp_path):
    (tmp_path / STAGE).mkdir()
    (tmp_path / STAGE / "journal").write_bytes(JOURNAL)
    assert Journal(tmp_path / STAGE / "journal").read()[1]["rows"] == [[3, 0, 230, 0.25, 313.0]]
    [warning] = quantkit.convert(llama, tmp_path, "fp32").warnings
    assert "made by quantkit 0.0.1" in warning


def test_a_list_of_moves_brings_the_old_output_back(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "dst")
    (folder / STAGE / "old").mkdir(parents=True)
    (folder / STAGE / "moves").write_bytes(MOVES)
    (folder / "config.json").rename(folder / STAGE / "old/config.json.old")
    with pytest.raises(quantkit.OutputError, match="--overwrite"):
        quantkit.convert(llama, folder, "fp32")
    assert tiny.files_of(folder) == tiny.files_of(llama)


def test_ggufs_own_keys_give_back_the_config_tokenizer_and_dtypes(tmp_path, convert):
    writer = gguf.GGUFWriter(tmp_path / "old.gguf", "llama")
    for key, value in GGUF_KEYS.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    matrices = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    shapes = {"token_embd": (3, 32), "output_norm": 32, "blk.0.attn_norm": 32, "blk.0.ffn_norm": 32}
    for name, shape in (shapes | {f"blk.0.{each}": (32, 32) for each in matrices}).items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32 if "norm" in name else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    folder, _ = convert(tmp_path / "old.gguf", "bf16")
    assert tiny.config_of(folder)["model_type"] == "mistral"  # the standard keys alone give llama
    assert (folder / "tokenizer.json").read_text() == GGUF_KEYS["quantkit.file.tokenizer.json"]
    assert [name for name, tensor in tiny.load(folder).items() if tensor.itemsize == 4] == ["model.norm.weight"]
