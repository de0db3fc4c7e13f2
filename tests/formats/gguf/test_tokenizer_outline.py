"""A GGUF file stores only the part of tokenizer.json that its standard keys lack."""

import json

import gguf
import pytest

import quantkit
from quantkit.formats.gguf.tokenizer.outline import fill_outline, make_outline
from quantkit.io.containers.gguf import Value

KEYS = {
    "tokenizer.ggml.tokens": Value("string", ["a", "b", "ab", " x", "[PAD4]"]),
    "tokenizer.ggml.merges": Value("string", ["a b"]),
}


@pytest.mark.parametrize(
    ("vocab", "merges", "stored"),
    [
        ({"a": 0, "b": 1, "ab": 2}, ["a b"], []),
        ({"a": 0, "b": 1, "ab": 2, "▁x": 3}, [["a", "b"]], []),
        ({"b": 1, "a": 0, "ab": 2}, [["a", "b"]], ["vocab"]),
        ({"a": 0, "ab": 2}, [["a", "b"], ["a ", "b"]], ["vocab", "merges"]),
        (dict(zip("abcdef", range(6), strict=True)), ["a b"], ["vocab"]),
    ],
)
def test_an_outline_gives_the_same_text_back(vocab, merges, stored):
    original = json.dumps({"version": "1.0", "model": {"type": "BPE", "vocab": vocab, "merges": merges}, "last": 1})
    outline = json.loads(json.dumps(make_outline(json.loads(original), KEYS)))
    assert [key for key in ("vocab", "merges") if outline["tokenizer"]["model"][key]] == stored
    assert json.dumps(fill_outline(outline, KEYS, "file")) == original


def test_version_2_is_read():
    """This sample never changes."""
    outline = """{"tokenizer": {"model": {"vocab": null, "merges": null}},
    "derived": {"tokens": 4, "renamed": {"3": "_x"}, "merges": "pairs"}}"""
    model = {"vocab": {"a": 0, "b": 1, "ab": 2, "_x": 3}, "merges": [["a", "b"]]}
    assert fill_outline(json.loads(outline), KEYS, "file") == {"model": model}


@pytest.mark.parametrize(
    "outline", [{}, {"tokenizer": {}, "derived": {}}, {"tokenizer": {"model": {}}, "derived": {"tokens": 6}}]
)
def test_a_damaged_outline_is_refused(outline):
    with pytest.raises(quantkit.CheckpointError, match="tokenizer"):
        fill_outline(outline, KEYS, "file")


@pytest.mark.slow
def test_a_file_holds_its_vocabulary_once_and_gives_it_back(trained, tmp_path, convert):
    quantkit.convert(trained, tmp_path / "first.gguf", "gguf:f16")
    quantkit.convert(tmp_path / "first.gguf", tmp_path / "second.gguf", "gguf:q8_0")
    fields = gguf.GGUFReader(tmp_path / "second.gguf").fields
    assert "quantkit.file.tokenizer.json" not in fields
    assert json.loads(fields["quantkit.tokenizer_outline"].contents())["tokenizer"]["model"]["vocab"] is None
    back, _ = convert(tmp_path / "second.gguf", "bf16")
    assert json.loads((back / "tokenizer.json").read_text()) == json.loads((trained / "tokenizer.json").read_text())
