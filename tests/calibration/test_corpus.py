"""Reading and sampling calibration text, in the forms that users save it in."""

import hashlib
import json
import shutil
from importlib import resources
from pathlib import Path

import pytest
from typer.testing import CliRunner

import quantkit
from quantkit.calibration.corpus import read_corpus
from quantkit.calibration.records import template_arguments
from quantkit.calibration.sampling import sample_windows
from quantkit.cli import app
from tests.support import language, tiny
from tests.support.validating import changed

TEXTS = ["First line.\nSecond \u2028 line, é.", "Another."]
CHAT = [{"role": "user", "content": "Hello " * 30}, {"role": "assistant", "content": "Hi."}]
LINES = "".join(json.dumps({"text": text, "id": 1}, ensure_ascii=False) + "\n" for text in TEXTS)


def corpus_of(tmp_path, content, name="a.jsonl", windows=None, context=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_corpus(tmp_path / name, windows, context, "--")


def documents_of(corpus):
    [dataset] = corpus.datasets
    return dataset.documents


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
    assert documents_of(corpus_of(tmp_path, content, name)) == TEXTS


SYSTEM, USER, ASSISTANT = (
    {"role": role, "content": content} for role, content in (("system", "S"), ("user", "Q\n\nI"), ("assistant", "A"))
)
SHAREGPT = [{"from": "human", "value": "Q\n\nI"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"id": 1, "conversations": SHAREGPT}, [USER, ASSISTANT]),
        ({"conversations": [{"from": "Human ", "value": "Q\n\nI"}, {"from": "GPT", "value": "A"}]}, [USER, ASSISTANT]),
        ({"conversations": SHAREGPT, "system": "S"}, [SYSTEM, USER, ASSISTANT]),
        ({"conversations": [{"from": "system", "value": "S"}, *SHAREGPT], "system": "S"}, [SYSTEM, USER, ASSISTANT]),
        ({"conversation": [USER, ASSISTANT], "messages": None}, [USER, ASSISTANT]),
        ({"instruction": "Q", "input": "I", "output": "A"}, [USER, ASSISTANT]),
        ({"instruction": "Q\n\nI", "input": "", "output": "A", "system": "S"}, [SYSTEM, USER, ASSISTANT]),
        ({"instruction": "Q", "context": "I", "response": "A", "text": None}, [USER, ASSISTANT]),
        ({"question": "Q\n\nI", "answer": "A"}, [USER, ASSISTANT]),
        ({"system_prompt": "S", "question": "Q\n\nI", "response": "A"}, [SYSTEM, USER, ASSISTANT]),
        ({"instruction": "Q", "input": "I", "output": "A", "history": [["Q\n\nI", "A"]]}, [USER, ASSISTANT] * 2),
        ({"prompt": [SYSTEM, USER], "completion": [ASSISTANT]}, [SYSTEM, USER, ASSISTANT]),
    ],
)
def test_layouts_of_chats(tmp_path, record, messages):
    for name, content in ("a.jsonl", json.dumps(record)), ("a.json", json.dumps([record])):
        assert documents_of(corpus_of(tmp_path, content, name)) == [{"conversation": messages, "tools": None}]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"conversations": [*SHAREGPT, {"from": "Narrator", "value": "N"}]}, "a role such as 'narrator'"),
        ({"messages": [USER, {"role": "bot", "content": "A"}]}, "a role such as 'bot'"),
        ({"messages": [USER, {"role": "assistant", "text": "A"}]}, 'no "content". The first has the keys role, text'),
    ],
)
def test_a_message_that_a_template_may_drop_draws_a_warning(tmp_path, record, words):
    [dataset] = corpus_of(tmp_path, json.dumps([{"messages": CHAT}, record])).datasets
    assert [f"1 of the messages have {words}" in warning for warning in dataset.warnings] == [True]


def test_a_completion_continues_its_prompt(tmp_path):
    records = [{"prompt": "The sky is", "completion": " blue."}, {"prompt": "No answer", "completion": None}]
    records += [{"instruction": None, "input": "", "output": "No question"}]
    records += [[USER], {"conversations": SHAREGPT[:1], "tools": [{"name": "look"}]}]
    assert documents_of(corpus_of(tmp_path, json.dumps(records))) == [
        "The sky is blue.",
        {"conversation": [USER], "tools": None},
        {"conversation": [USER], "tools": [{"name": "look"}]},
    ]


def test_a_folder_gives_its_files_in_order(tmp_path):
    files = {"b/c.py": b"Code", "a.md": b"Notes", "d.jsonl": LINES.encode(), "e.png": b"\x89PNG", ".git/HEAD": b"ref"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    [dataset] = read_corpus(tmp_path, None, None, "--").datasets
    assert dataset.documents == ["Notes", "Code", *TEXTS]
    assert ["e.png is not UTF-8" in warning for warning in dataset.warnings] == [True]
    (tmp_path / "train.parquet").write_bytes(b"PAR1\0")
    with pytest.raises(quantkit.TextError, match=r"train\.parquet"):
        read_corpus(tmp_path, None, None, "--")
    (tmp_path / "empty").mkdir()
    with pytest.raises(quantkit.TextError, match="holds no text"):
        read_corpus(tmp_path / "empty", None, None, "--")


def test_one_file_keeps_the_digest_of_format_version_1(tmp_path):
    digest = hashlib.sha256(b"".join(hashlib.sha256(text.encode()).digest() for text in TEXTS)).hexdigest()
    assert corpus_of(tmp_path, LINES).provenance() == {
        "text": "a.jsonl",
        "sha256": digest,
        "windows": 128,
        "context": None,
    }


def test_records_keep_the_documents_of_format_version_1(tmp_path):
    records = [{"messages": [USER], "system": "S", "tools": "[]", "text": "T"}]
    records += [{"text": "T", key: turns} for key in ("messages", "conversations") for turns in (SHAREGPT, None)]
    records += [{"text": "T", "conversations": []}, {"text": "T", "instruction": "Q", "output": "A"}]
    documents = documents_of(corpus_of(tmp_path, json.dumps(records)))
    assert documents == [{"conversation": [USER], "tools": "[]"}, *"TTTTTT"]
    text = '{"question": "Q", "answer": "A"}\nThe line above is an example.'
    assert documents_of(corpus_of(tmp_path, text, "a.txt")) == [text]


def test_a_template_gets_strings_of_json_as_objects_and_parts_as_text(trained, tmp_path):
    parts = [{"type": "text", "text": "Hello " * 30}, {"type": "image_url", "image_url": {"url": "a.png"}}]
    call = {"type": "function", "function": {"name": "look", "arguments": '{"at": "sky"}'}}
    messages = [{"role": "user", "content": parts, "tool_calls": None}]
    messages += [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": {"a": 1}}]
    corpus = corpus_of(tmp_path, json.dumps({"messages": messages, "tools": '[{"name": "look"}]'}))
    template = "{{ tools[0].name }}{% for m in messages %}[{{ m.content }}]"
    template += "{{ m.tool_calls[0].function.arguments | tojson if 'tool_calls' in m }}{% endfor %}"
    expected = "look[" + "Hello " * 30 + """][]{"at": "sky"}[{'a': 1}]"""
    assert sampled(trained, tmp_path, corpus, chat_template=template) == [expected]
    assert documents_of(corpus)[0]["conversation"] == messages
    assert template_arguments({"conversation": [USER], "tools": ""})["tools"] is None
    with pytest.raises(quantkit.TextError, match='"tools" is a string that is not valid JSON'):
        template_arguments({"conversation": [USER], "tools": "[cut"})


def test_the_built_in_sample_ignores_stray_files(tmp_path, monkeypatch):
    expected = read_corpus("auto", None, None, "--")
    folder = shutil.copytree(resources.files("quantkit.calibration") / "sample", tmp_path / "sample")
    (folder / "__pycache__").mkdir(exist_ok=True)
    for name in ".DS_Store", "._chats.jsonl", "everyday.txt~":
        (folder / name).write_bytes(b"\xff")
    monkeypatch.setattr(resources, "files", lambda _: tmp_path)
    assert read_corpus("auto", None, None, "--") == expected


def test_provenance_names_no_folder_above_a_dataset(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.txt").write_text("Text")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    corpus = read_corpus([".", "data/", "~/data", Path("~/data/a.txt"), tmp_path / "data"], None, None, "--")
    assert corpus.provenance()["text"] == ". + data + data + a.txt + data"


def test_plain_text_that_starts_with_a_brace(tmp_path):
    assert documents_of(corpus_of(tmp_path, b"\xef\xbb\xbf{ int x; }\r\n", "code.c")) == ["{ int x; }\n"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LINES + '{"text": "cut', "Line 3 of .* not valid JSON"),
        (LINES + '{"prompt": "a", "label": "b"}', "Line 3 of .* keys prompt, label"),
        ('{"conversations": [{"from": "human"}]}', '{"from": "human"} in "conversations".*ShareGPT'),
        (LINES + '{"text": "a",}', "Line 3 of .* double quotes: column 14|Line 3 of .* trailing comma"),
        ('{"instruction": "Q", "output": "A", "history": ["Q"]}', '"history" as pairs'),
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
    assert sampled(trained, tmp_path / "none", corpus) == ["Hello " * 30 + "\n\nHi."]


def test_datasets_get_equal_shares_of_the_windows(trained, tmp_path):
    for letter, length in ("a", 100_000), ("b", 1_000), ("c", 50), ("d", 5):
        (tmp_path / letter).write_text(letter * length)
    corpus = read_corpus([tmp_path / letter for letter in "abcd"], 7, 40, "--")
    with language.running(language.with_tokenizer(changed(trained, tmp_path / "in"))) as runner:
        sample = sample_windows(corpus, runner)
    assert [language.tokenizer().decode(window) for window in sample.windows] == [x * 40 for x in "aaabbbc"]
    assert sample.warnings == [f"{tmp_path / 'd'} was left out, since it does not fill one window."]
    assert corpus.provenance()["text"] == "a + b + c + d"


@pytest.mark.slow
def test_the_command_line_takes_several_datasets(trained, tmp_path):
    source = language.with_tokenizer(changed(trained, tmp_path / "in"))
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text("A line of prose. " * 20)
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": SHAREGPT}] * 40))
    flags = ["--calibration-context", "64", "--calibration-windows", "4", "--json"]
    flags += ["--calibrate", str(tmp_path / "notes"), "--calibrate", str(tmp_path / "chats.json")]
    result = CliRunner().invoke(app, ["convert", str(source), str(tmp_path / "out"), "--to", "ct-fp8", *flags])
    assert json.loads(result.stdout)["calibration"]["tokens"] == 256
    assert json.loads((tmp_path / "out" / "quantkit.json").read_text())["calibration"]["text"] == "notes + chats.json"
    with pytest.raises(quantkit.UsageError, match="no other --calibrate"):
        quantkit.convert(source, tmp_path / "both", "ct-fp8", calibrate=["none", tmp_path / "notes"])


def test_a_template_gets_the_tools_and_a_fixed_date_and_may_refuse_some_chats(trained, tmp_path):
    records = [{"messages": [{"role": "system", "content": "No."}]}, {"messages": CHAT, "tools": [{"name": "look"}]}]
    template = "{{ raise_exception('system') if messages[0].role == 'system' }}"
    template += "{{ strftime_now('%Y') }}{{ tools }}{{ messages }}"
    [window] = sampled(trained, tmp_path, corpus_of(tmp_path, json.dumps(records)), chat_template=template)
    assert window.startswith("2025-01-01[{'name': 'look'}][{'role': 'user'")
    with pytest.raises(quantkit.TextError, match=r"refuses 1 chats.*system"):
        sampled(trained, tmp_path / "all", corpus_of(tmp_path, json.dumps(records[:1])), chat_template=template)


NO_TOOLS = (
    "{% for m in messages %}{{ raise_exception('no') if m.role == 'tool' }}[{{ m.role }}]{{ m.content }}{% endfor %}"
)


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, NO_TOOLS, "{{ raise_exception('never') }}"])
def test_the_built_in_sample_suits_any_template(trained, tmp_path, template):
    corpus = read_corpus("auto", 1800, 128, "--")
    source = language.with_tokenizer(changed(trained, tmp_path / "in"), chat_template=template)
    with language.running(source) as runner:
        sample = sample_windows(corpus, runner)
    text = language.tokenizer().decode(sample.windows.flatten())
    assert (tuple(sample.windows.shape), sample.warnings) == ((1800, 128), [])
    assert ("[assistant]" in text) == (template == NO_TOOLS)
    assert all(mark in text for mark in ("def ", "\\frac", "的"))


@pytest.mark.slow
def test_auto_is_deterministic_and_recorded(trained, tmp_path, convert, monkeypatch):
    source = language.with_tokenizer(changed(trained, tmp_path / "in"))
    sizes = {"calibration_windows": 4, "calibration_context": 64}
    (first, report), (second, _) = (convert(source, "ct-fp8", calibrate=word, **sizes) for word in ("auto", "AUTO"))
    assert (report.calibration.text, report.calibration.tokens, report.calibration.plain) == ("auto", 256, [])
    assert tiny.files_of(first) == tiny.files_of(second)
    recorded = json.loads((first / "quantkit.json").read_text())["calibration"]
    assert recorded == read_corpus("auto", 4, 64, "--").provenance()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "auto").write_text("A file of that name.")
    assert documents_of(read_corpus("./auto", None, None, "--")) == ["A file of that name."]


def test_too_little_text_or_too_long_a_window(trained, tmp_path):
    with pytest.raises(quantkit.TextError, match=r"hold 5 tokens.*Use more text"):
        sampled(trained, tmp_path / "short", corpus_of(tmp_path, "Short", "a.txt"))
    with pytest.raises(quantkit.TextError, match=r"--context 1000000 is beyond the model's .* positions"):
        sampled(trained, tmp_path / "long", corpus_of(tmp_path, "Short", "a.txt", context=10**6))
