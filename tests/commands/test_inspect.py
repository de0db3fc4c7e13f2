import json
import subprocess
import sys

import pytest

import quantkit
from tests.support import tiny


@pytest.mark.parametrize("to", tiny.FORMATS)
def test_counts_match_the_stored_tensors(llama, convert, to):
    folder, _ = convert(llama, to)
    report = quantkit.inspect(folder, tensors=True)
    assert (report.format, report.architecture, report.tied_embeddings) == (to, "LlamaForCausalLM", False)
    assert report.parameters == sum(tensor.numel() for tensor in tiny.llama().values())
    assert report.bytes == sum(tensor.nbytes for tensor in tiny.load(folder).values())
    assert report.bits_per_weight == 8 * report.bytes / report.parameters
    assert report.bf16_bytes == 2 * report.parameters
    assert {each.role: each.tensors for each in report.roles} == {
        "projection": 14,
        "embedding": 1,
        "head": 1,
        "norm": 5,
    }
    assert report.unquantized == (["lm_head", "model.embed_tokens"] if to in tiny.QUANTIZED else [])
    assert {each.name: each.shape for each in report.tensors} == {k: v.shape for k, v in tiny.llama().items()}


def added(*texts):
    return [{"id": 10 + index, "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, [2]),
        ({"generation_config.json": {"eos_token_id": [7.0, "8"]}}, [2, 7, 8]),
        ({"generation_config.json": {"eos_token_id": [7, 2]}}, [2, 7]),
        ({"tokenizer.json": {"added_tokens": added("<|endoftext|>", "<|im_start|>", "<|im_end|>")}}, [2, 10, 12]),
        ({"tokenizer.json": {"added_tokens": added("<|end|>", "<|call|>", "<|return|>")}}, [2, 11, 12]),
        ({"tokenizer_config.json": {"eos_token": "§", "added_tokens_decoder": {"9": {"content": "§"}}}}, [2, 9]),
        (
            {
                "special_tokens_map.json": {"eos_token": {"content": "§"}},
                "tokenizer.json": {"added_tokens": added("§")},
            },
            [2, 10],
        ),
    ],
)
def test_stop_tokens(tmp_path, files, expected):
    folder = tiny.save(tmp_path / "in", tiny.llama())
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    assert quantkit.inspect(folder).stop_token_ids == expected


@pytest.mark.parametrize(
    ("config", "has_head", "tied"),
    [({"text_config": {"tie_word_embeddings": True}}, True, True), ({}, False, True), ({}, True, False)],
)
def test_tied_embeddings(tmp_path, config, has_head, tied):
    tensors = {name: tensor for name, tensor in tiny.llama().items() if has_head or name != "lm_head.weight"}
    assert quantkit.inspect(tiny.save(tmp_path / "in", tensors, config)).tied_embeddings == tied


@pytest.mark.slow
def test_header_commands_import_nothing_heavy(llama8, tmp_path):
    script = """
import sys
from quantkit.cli import app
plan = ["convert", *sys.argv[1:], "--to", "ct-fp8", "--dry-run"]
for arguments in (["inspect", sys.argv[1]], ["validate", sys.argv[1]], ["formats"], plan):
    app(arguments, standalone_mode=False)
print({"torch", "triton", "numpy", "transformers", "compressed_tensors", "huggingface_hub"} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", script, llama8, tmp_path], capture_output=True, text=True, check=True)
    assert "Would write" in done.stdout
    assert done.stdout.endswith("set()\n")
