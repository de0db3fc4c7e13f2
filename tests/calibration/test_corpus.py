"""Reading and sampling calibration text, in the forms that users save it in."""

import json

import pytest

import quantkit
from quantkit.calibration.corpus import read_corpus
from quantkit.calibration.sampling import sample_windows
from tests.support import language
from tests.support.validating import changed

TEXTS = ["First line.\nSecond \u2028 line, é.", "Another."]
CHAT = [{"role": "user", "content": "Hello " * 30}, {"role": "assistant", "content": "Hi."}]
LINES = "".join(json.dumps({"text": text, "id": 1}, ensure_ascii=False) + "\n" for text in TEXTS)


def corpus_of(tmp_path, content, name="a.jsonl", windows=None, context=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_corpus(tmp_path / name, windows, context, "--")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff\n" + LINES.replace("\n", "\r\n\r\n").rstrip()),
        ("a.txt", LINES),
        ("a.json", json.dumps([{"text": text, "messages": None} for text in TEXTS], indent=2)),
        ("a.json", json.dumps([*TEXTS, "", {"text": None}])),
    ],
)
def test_forms_of_records(tmp_path, name, content):
    assert corpus_of(tmp_path, content, name).documents == TEXTS


def test_plain_text_that_starts_with_a_brace(tmp_path):
    assert corpus_of(tmp_path, b"\xef\xbb\xbf{ int x; }\r\n", "code.c").documents == ["{ int x; }\n"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LINES + '{"text": "cut', "Line 3 of .* not valid JSON"),
        (LINES + '{"prompt": "a", "answer": "b"}', "Line 3 of .* keys prompt, answer"),
        ('[{"text": "a"}, {"text": 5}]', "Item 2"),
        ('{"messages": ["a"]}', '"role"'),
        (r'{"text": "\ud83d"}', "surrogate"),
        ('{"text": " "}\n', "no text"),
        (LINES.encode("utf-16"), "UTF-8"),
    ],
)
def test_records_that_cannot_be_used(tmp_path, content, words):
    with pytest.raises(quantkit.TextError, match=words):
        corpus_of(tmp_path, content)


def sampled(trained, tmp_path, corpus, **tokenizer):
    with language.running(language.with_tokenizer(changed(trained, tmp_path / "in"), **tokenizer)) as runner:
        return [language.tokenizer().decode(window) for window in sample_windows(corpus, runner).windows]


@pytest.mark.parametrize("length", [400, 20_000])
@pytest.mark.parametrize("records", [False, True])
def test_windows_come_from_all_of_the_text(trained, tmp_path, length, records):
    parts = [letter * 50 for letter in "abcd" for _ in range(length // 50)]
    content, name = (json.dumps(parts), "a.json") if records else ("".join(parts), "a.txt")
    windows = sampled(trained, tmp_path, corpus_of(tmp_path, content, name, 4, 41), bos=True)
    assert [(window[:3], len(window), max(window[3:], key=window.count)) for window in windows] == [
        ("<s>", 43, x) for x in "abcd"
    ]


def test_chats_go_through_the_template(trained, tmp_path):
    corpus = corpus_of(tmp_path, json.dumps({"messages": CHAT}))
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    assert sampled(trained, tmp_path, corpus, chat_template=template)[0].endswith("<|im_end|>[assistant]Hi.<|im_end|>")
    with pytest.raises(quantkit.TextError, match="no chat template"):
        sampled(trained, tmp_path / "none", corpus)


def test_a_template_gets_the_tools_and_a_fixed_date_and_may_refuse_some_chats(trained, tmp_path):
    records = [{"messages": [{"role": "system", "content": "No."}]}, {"messages": CHAT, "tools": [{"name": "look"}]}]
    template = "{{ raise_exception('system') if messages[0].role == 'system' }}"
    template += "{{ strftime_now('%Y') }}{{ tools }}{{ messages }}"
    [window] = sampled(trained, tmp_path, corpus_of(tmp_path, json.dumps(records)), chat_template=template)
    assert window.startswith("2025-01-01[{'name': 'look'}][{'role': 'user'")
    with pytest.raises(quantkit.TextError, match=r"refuses 1 chats.*system"):
        sampled(trained, tmp_path / "all", corpus_of(tmp_path, json.dumps(records[:1])), chat_template=template)


def test_too_little_text_or_too_long_a_window(trained, tmp_path):
    with pytest.raises(quantkit.TextError, match=r"hold 5 tokens.*Use more text"):
        sampled(trained, tmp_path / "short", corpus_of(tmp_path, "Short", "a.txt"))
    with pytest.raises(quantkit.TextError, match=r"--context 1000000 is beyond the model's .* positions"):
        sampled(trained, tmp_path / "long", corpus_of(tmp_path, "Short", "a.txt", context=10**6))
