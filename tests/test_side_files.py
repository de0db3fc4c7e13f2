"""tokenizer.json is parsed once for a checkpoint, and not kept beyond it."""

import gc

import pytest

import quantkit
from quantkit.architectures import side_files
from quantkit.architectures.side_files import TOKENIZER, side_json
from quantkit.checkpoint import Checkpoint
from quantkit.testing.model import write_llama


def test_a_checkpoint_parses_its_own_tokenizer_once():
    gc.collect()
    first, second = (Checkpoint("bf16", {}, {}, {TOKENIZER: content}) for content in (b'{"a": 1}', b'{"b": 2}'))
    assert side_json(first, TOKENIZER) is side_json(first, TOKENIZER)
    assert (side_json(second, TOKENIZER), side_json(first, TOKENIZER)) == ({"b": 2}, {"a": 1})


@pytest.mark.parametrize("to", ["fp8-block", "gguf:f16"])
def test_no_parsed_tokenizer_outlives_a_conversion(tmp_path, to):
    write_llama(tmp_path / "in")
    quantkit.convert(tmp_path / "in", tmp_path / "out", to, device="cpu")
    gc.collect()
    assert side_files._parse_tokenizer.cache_info().currsize == 0
