"""Greedy generation, what stops it, and prompts."""

import json
import shutil

import pytest
import torch

import quantkit
from quantkit.runner.generation import build_prompt
from tests.cli.test_cli import run
from tests.support import language, oracles, tiny

CHATML = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
REJECTS_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHATML
DROPS_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")
IN_PARTS = CHATML.replace("{{ m.content }}", "{{ m.content | selectattr('text') | map(attribute='text') | join }}")
WORD = 259  # the first of the tokenizer's `words`


def scripted_model(folder, then, words=(), settings=None, **config):
    """Build a model that continues "a" with "bc", then the token `then`, and then "d" for ever."""
    a, b, c, d = language.tokenizer().encode("abcd")
    tensors = {name: torch.ones_like(t) if t.ndim == 1 else torch.zeros_like(t) for name, t in tiny.llama().items()}
    for place, (token, following) in enumerate([(a, b), (b, c), (c, then), (then, d), (d, d)]):
        tensors["model.embed_tokens.weight"][token, place] = tensors["lm_head.weight"][following, place] = 1
    tiny.save(folder, tensors, **config)
    return language.with_tokenizer(folder, words=words, **settings or {})


@pytest.mark.slow
@pytest.mark.parametrize("to", ["bf16", "fp8-block", "int8"])
@pytest.mark.parametrize(
    ("word", "config", "tokenizer", "generation_config"),
    [
        ("<x>", {"eos_token_id": WORD}, {}, None),
        ("<x>", {"eos_token_id": [2, WORD]}, {}, None),
        ("<x>", {}, {}, {"eos_token_id": [2, WORD], "do_sample": True, "temperature": 99.0, "min_new_tokens": 5}),
        ("<x>", {}, {"eos_token": "<x>"}, None),
        ("<|endoftext|>", {}, {"eos_token": "<|im_end|>", "extra_special_tokens": ["<|endoftext|>"]}, None),
        ("<|eot_id|>", {}, {"eos_token": "<|im_end|>"}, None),  # in the vocabulary, but not special
    ],
)
def test_each_kind_of_marker_stops_it(tmp_path, convert, to, word, config, tokenizer, generation_config):
    folder = scripted_model(tmp_path / "in", WORD, [word], tokenizer, **config)
    if generation_config:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    folder, _ = convert(folder, to)
    report = quantkit.generate(folder, "a", raw=True, max_tokens=8)
    assert (report.text, report.stop_reason, report.stop_token_id) == ("bc", "stop", WORD)
    assert report.token_ids == language.tokenizer().encode("bc")
    assert report.stop_token_ids == quantkit.inspect(folder).stop_token_ids


def test_other_tokens_do_not_stop_it(tmp_path):
    assert quantkit.inspect(scripted_model(tmp_path / "none", WORD, ["None", "</s>"])).stop_token_ids == [2]
    folder = scripted_model(
        tmp_path / "in", WORD, ["<x>"], {"extra_special_tokens": ["<x>"]}, max_position_embeddings=7
    )
    report = json.loads(run("generate", folder, "--prompt", "a", "--raw", "--max-tokens", 5, "--json").stdout)
    assert (report["text"], report["stop_reason"], len(report["token_ids"])) == ("bc<x>dd", "length", 5)
    result = run("generate", folder, "--prompt", "a")
    assert result.stdout == "bc<x>ddd\n"
    assert "no chat template" in result.stderr
    assert "limit of 7 positions" in result.stderr
    with pytest.raises(quantkit.TextError, match="7 tokens fill"):
        quantkit.generate(folder, "aaaaaaa")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "deepseek", "qwen2.5-vl", "gemma2"])
def test_the_kv_cache_matches_full_forward_passes(name, tmp_path):
    folder = language.with_tokenizer(oracles.generate(name, tmp_path / "in", lively=True))
    model, ids = oracles.load(folder, dtype=torch.float32), language.tokenizer().encode("Once upon")
    for _ in range(12):
        ids.append(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax().item())
    for max_memory in (None, "2MB"):
        report = quantkit.generate(folder, "Once upon", raw=True, max_tokens=12, device="cpu", max_memory=max_memory)
        assert report.token_ids == ids[9:]


def test_each_step_passes_one_token(trained, monkeypatch):
    lengths = []
    embedding = torch.nn.Embedding.forward
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, x: lengths.append(x.shape[1]) or embedding(self, x))
    quantkit.generate(trained, "The ", raw=True, max_tokens=4)
    assert lengths == [4, 1, 1, 1]


@pytest.mark.parametrize(
    ("template", "expected", "notice"),
    [
        (CHATML, "<system>Be brief.<|im_end|><user>Hi<|im_end|><assistant>", None),
        (IN_PARTS, "<system>Be brief.<|im_end|><user>Hi<|im_end|><assistant>", None),
        (REJECTS_SYSTEM, "<user>Be brief.\n\nHi<|im_end|><assistant>", "first user turn"),
        (DROPS_SYSTEM, "<user>Be brief.\n\nHi<|im_end|><assistant>", "first user turn"),
        (None, "<s>Be brief.\n\nHi", "no chat template"),
    ],
)
def test_a_system_message_always_reaches_the_model(template, expected, notice):
    tokenizer = language.tokenizer(bos=True, chat_template=template)
    prompt = build_prompt(tokenizer, "Hi", "Be brief.", raw=False)
    assert tokenizer.decode(prompt.ids) == expected
    assert [notice in each for each in prompt.warnings] == [True] * bool(notice)


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json"])
def test_templates_in_their_own_files(trained, tmp_path, file):
    folder = shutil.copytree(trained, tmp_path / "model")
    content = REJECTS_SYSTEM if file.endswith("jinja") else json.dumps({"chat_template": REJECTS_SYSTEM})
    (folder / file).write_text(content, "utf-8-sig")
    report = quantkit.generate(folder, "Hi", system="Be brief.", max_tokens=1)
    assert report.prompt_tokens == len("<user>Be brief.\n\nHi<assistant>") + 1
    assert "first user turn" in report.warnings[0]


def test_errors(trained, tmp_path):
    assert run("generate", trained, "--prompt", "a", "--raw", "--system", "b").exit_code == 2
    assert run("generate", trained, "--prompt", "a", "--max-tokens", 0).exit_code == 2
    assert "UTF-8" in run("generate", trained, "--prompt", "caf\udce9").stderr
    assert "--prompt is empty" in run("generate", trained, "--prompt", "").stderr
    tensors = tiny.load(trained)
    tensors[f"{tiny.DOWN}.weight"][0, 0] = torch.nan
    with pytest.raises(quantkit.CheckpointError, match=r"first in model\.layers\.0 \(at mlp\.down_proj\)"):
        quantkit.generate(language.with_tokenizer(tiny.save(tmp_path / "nan", tensors)), "a")
