"""SmolLM2 in every format, read by transformers. Set QUANTKIT_TEST_LARGE=1 to include the 1.7B model."""

import os
import shutil

import pytest
import torch
import transformers

import quantkit
from conftest import download
from tests.support import language, llama_cpp, oracles, tiny

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.slow]
LARGE = pytest.mark.skipif(not os.environ.get("QUANTKIT_TEST_LARGE"), reason="set QUANTKIT_TEST_LARGE=1")
ALWAYS = ("fp8-block", "fp8-block:ue8m0", "ct-fp8:channel", "int8")  # generated models go through all the formats


@pytest.mark.parametrize("to", [to if to in ALWAYS else pytest.param(to, marks=LARGE) for to in tiny.FORMATS])
@pytest.mark.parametrize("size", ["135M", pytest.param("1.7B", marks=LARGE)])
def test_loads_and_still_knows_the_answer(convert, size, to):
    source = download(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    folder, report = convert(source, to)
    assert report.quantized_share > 0.75 if to in tiny.QUANTIZED else report.quantized_share == 0
    assert report.relative_error < (0.011 if to == "int8" else 0.027)
    assert quantkit.inspect(folder).format == to
    assert not any(file.is_symlink() for file in folder.iterdir())
    assert (folder / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()

    model, tokenizer = oracles.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        logits = model(
            **tokenizer("Berlin is in Germany, Rome is in Italy and Paris is in", return_tensors="pt")
        ).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == " France"
    shutil.rmtree(folder)


def test_inspect(smollm2):
    report = quantkit.inspect(smollm2)
    assert (report.format, report.architecture, report.parameters) == ("bf16", "LlamaForCausalLM", 134_515_008)
    assert report.tied_embeddings
    assert report.stop_token_ids == [0, 2]  # <|endoftext|> as well as the EOS, <|im_end|>


def test_a_hub_id_takes_blocks_that_fit_its_hidden_size(smollm2, convert):
    folder, report = convert("HuggingFaceTB/SmolLM2-135M-Instruct", "fp8-block")
    assert tiny.quantization_of(folder)["weight_block_size"] == [64, 64]
    assert any("64x64" in warning and "576" in warning for warning in report.warnings)
    assert len(tiny.quantized_modules(folder)) == 30 * 7


def test_perplexity_equals_that_of_transformers_in_float32(smollm2, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(language.HELD_OUT_TEXT, "utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(smollm2).encode(language.HELD_OUT_TEXT)
    expected = language.perplexity(smollm2, [tokens[:256], tokens[256:512]])
    for max_memory in (None, "100MB"):
        report = quantkit.perplexity(smollm2, text=text, context=256, windows=2, device="cpu", max_memory=max_memory)
        assert (report.streamed, report.warnings) == (bool(max_memory), [])
        assert report.perplexity == pytest.approx(expected, rel=1e-4)


def test_a_chat_model_stops_at_either_marker(smollm2):
    chat = quantkit.generate(smollm2, "Say hello.", system="Answer in one word.", max_tokens=24, device="cpu")
    assert (chat.stop_token_id, chat.chat_template, chat.warnings) == (2, True, [])
    assert "Hello" in chat.text


@pytest.mark.parametrize(
    "repo_id",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        *(["HuggingFaceTB/SmolLM2-1.7B-Instruct"] if os.environ.get("QUANTKIT_TEST_LARGE") else []),
    ],
)
def test_published_models_generate_in_llama_cpp(repo_id, tmp_path):
    source, file, text = download(repo_id), tmp_path / "model.gguf", tmp_path / "text.txt"
    text.write_text(" ".join(language.HELD_OUT_TEXT.split()), "utf-8")
    quantkit.convert(source, file, "gguf:f32")
    ours = quantkit.perplexity(source, text=text, protocol="llama.cpp", context=256, windows=1, device="cpu")
    assert llama_cpp.perplexity(file, text, 256, 1) == pytest.approx(ours.perplexity, rel=2e-3)
    quantkit.convert(source, file, "gguf:q4_k_m", overwrite=True)
    assert "3, 4, 5" in llama_cpp.complete(file, "Counting up: 0, 1, 2,", 12)
    assert "3, 4, 5" in quantkit.generate(file, "Counting up: 0, 1, 2,", raw=True, max_tokens=9).text
    file.unlink()
