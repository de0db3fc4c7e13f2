"""Exporting and importing tokenizer files: what is accepted, what gets a warning and what is refused."""

import json
import subprocess
import sys

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

from quantkit.core.errors import CheckpointError
from quantkit.formats.gguf.tokenizer.exporting import export_tokenizer
from quantkit.formats.gguf.tokenizer.importing import import_tokenizer
from quantkit.io.containers.gguf import Value
from tests.support.vocabularies import (
    auto_tokenizer,
    byte_level,
    byte_level_tokenizer,
    checkpoint_of,
    export,
    key,
    piece_tokenizer,
    structures,
)

BOM = b"\xef\xbb\xbf"


def changed(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def with_token(tokenizer, text, **options):
    tokenizer.add_tokens([AddedToken(text, **options)])
    return tokenizer


def with_model(tokenizer, **settings):
    data = json.loads(tokenizer.to_str())
    data["model"] |= settings
    return Tokenizer.from_str(json.dumps(data))


def test_importing_the_package_loads_no_heavy_library():
    heavy = {"torch", "numpy", "transformers", "tokenizers", "gguf", "sentencepiece", "google.protobuf"}
    code = "import sys; from quantkit.formats.gguf.tokenizer import exporting, importing; print(*sys.modules)"
    assert heavy.isdisjoint(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("name", ["tekken.json", "qwen.tiktoken", "tiktoken.model"])
def test_a_vocabulary_of_another_kind_is_refused(name):
    with pytest.raises(CheckpointError, match=f"only in {name}"):
        export_tokenizer(checkpoint_of(files={name: b"{}"}), 1000)


def test_spare_rows_are_padded_and_added_tokens_are_typed():
    tokenizer = byte_level_tokenizer()
    size, (metadata, _) = tokenizer.get_vocab_size(), export(tokenizer, spare_rows=2)
    assert key(metadata, "tokens")[-3:] == ["two wörds", f"[PAD{size}]", f"[PAD{size + 1}]"]
    assert key(metadata, "token_type")[-7:] == [1, 3, 3, 4, 4, 5, 5]


def test_only_added_tokens_may_lie_beyond_the_embedding():
    tokenizer = byte_level_tokenizer()
    metadata, [warning] = export(tokenizer, spare_rows=-1)
    assert key(metadata, "tokens")[-1] == "<think>"
    assert "left out" in warning and "two wörds" in warning
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    with pytest.raises(CheckpointError, match=f"2 tokens beyond .* ids {size - 2}, {size - 1}"):
        export(tokenizer, spare_rows=-6)


def test_tokens_that_only_the_config_adds_get_the_ids_of_transformers():
    tokenizer = byte_level_tokenizer()
    size = tokenizer.get_vocab_size()
    checkpoint = checkpoint_of(
        tokenizer,
        tokenizer_class="PreTrainedTokenizerFast",
        added_tokens_decoder={size: {"content": "<listed>", "special": True}},
        pad_token="<named>",
    )
    metadata, warnings = export_tokenizer(checkpoint, size + 2)
    assert key(metadata, "tokens")[-2:] == auto_tokenizer(checkpoint.side_files).convert_ids_to_tokens([size, size + 1])
    assert (key(metadata, "padding_token_id"), warnings) == (size + 1, [])


def test_vocab_and_merges_alone_with_bom_and_crlf():
    tokenizer = changed(byte_level_tokenizer(structures()["qwen2"]), normalizer=normalizers.NFC())
    data = json.loads(tokenizer.to_str())
    files = {
        "vocab.json": BOM + json.dumps(data["model"]["vocab"]).encode(),
        "merges.txt": BOM + "\r\n".join(["#version: 0.2", *map(" ".join, data["model"]["merges"]), ""]).encode(),
    }
    added, config = {token.pop("id"): token for token in data["added_tokens"]}, {"model_type": "qwen3"}
    checkpoint = checkpoint_of(None, config, files, added_tokens_decoder=added)
    assert export_tokenizer(checkpoint, tokenizer.get_vocab_size()) == export(tokenizer, config=config)
    with pytest.raises(CheckpointError, match="do not say how text is split"):
        export_tokenizer(checkpoint_of(files=files), tokenizer.get_vocab_size())


def two_bos():
    return processors.TemplateProcessing(single="a b $A", special_tokens=[("a", 5), ("b", 6)])


WARNED = {
    "normalizer ('NFC')": lambda: export(changed(byte_level_tokenizer(), normalizer=normalizers.NFC())),
    "space before each text": lambda: export(byte_level_tokenizer([pre.ByteLevel(add_prefix_space=True)])),
    "ignore_merges on": lambda: export(with_model(byte_level_tokenizer(ignore_merges=True), merges=[])),
    "lstrip setting of '<x>'": lambda: export(with_token(byte_level_tokenizer(), "<x>", lstrip=True)),
    "rstrip setting of '<x>'": lambda: export(with_token(byte_level_tokenizer(), "<x>", rstrip=True)),
    "rstrip setting of '<y>'": lambda: export(with_token(piece_tokenizer("phi3"), "<y>", normalized=False)),
    "single_word setting": lambda: export(with_token(byte_level_tokenizer(), "<x>", single_word=True)),
    "sets add_bos_token": lambda: export(byte_level_tokenizer(), add_bos_token=True),
    "one BOS at most": lambda: export(changed(byte_level_tokenizer(), post_processor=two_bos())),
    "ids 99999 cannot": lambda: export(byte_level_tokenizer(), config={"eos_token_id": 99999}),
    "names no EOS": lambda: export(
        changed(Tokenizer(models.BPE({"a": 0}, [])), pre_tokenizer=byte_level()), eos_token=None
    ),
    "No merge of tokenizer.json makes": lambda: export(with_model(piece_tokenizer("llama2"), merges=[])),
    "'<x>' only after a space": lambda: export(with_token(piece_tokenizer("llama2"), "<x>", normalized=True)),
    "splits at spaces": lambda: export(
        changed(piece_tokenizer("mistral"), pre_tokenizer=pre.Metaspace(prepend_scheme="never"))
    ),
    "without gaps": lambda: export(byte_level_tokenizer(), 2000, added_tokens_decoder={2000: {"content": "<x>"}}),
    "has no tokenizer": lambda: export_tokenizer(checkpoint_of(), 10),
}


@pytest.mark.parametrize("expected", WARNED)
def test_differences_are_warned_of(expected):
    [warning] = WARNED[expected]().warnings
    assert expected in warning


def test_an_ignore_merges_mismatch_is_silent_when_merges_build_every_token():
    assert export(byte_level_tokenizer(ignore_merges=True)).warnings == []


REFUSED = {
    "a WordPiece model": lambda: Tokenizer(models.WordPiece({"[UNK]": 0})),
    "a Unigram model": lambda: Tokenizer(models.Unigram([("a", 0.0)], 0)),
    "end_of_word_suffix '</w>'": lambda: with_model(byte_level_tokenizer(), end_of_word_suffix="</w>"),
    "neither byte-level .*Whitespace": lambda: byte_level_tokenizer([pre.Whitespace()]),
    "byte_fallback off": lambda: with_model(piece_tokenizer("llama2"), byte_fallback=False),
    "lacks the byte tokens": lambda: with_model(piece_tokenizer("llama2"), vocab={"<unk>": 0}, merges=[]),
}


@pytest.mark.parametrize("found", REFUSED)
def test_what_llama_cpp_cannot_run_is_refused(found):
    with pytest.raises(CheckpointError, match=found):
        export(REFUSED[found](), spare_rows=1000)


@pytest.mark.parametrize(
    ("part", "found"),
    [
        ({"model": None}, "has no model"),
        ({"model": {"type": "BPE", "vocab": {"a": "0"}}}, "not whole numbers"),
        ({"model": {"type": "BPE", "vocab": {"a": 0, "b": 0}}}, "id 0 to both"),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a"]}}, "not two tokens"),
        ({"added_tokens": [{"id": -1, "content": "a"}]}, "An added token"),
        ({"added_tokens": 3}, "should be a list"),
        ({"pre_tokenizer": {"pretokenizers": []}}, "has no type"),
        ({"post_processor": {"type": "TemplateProcessing"}}, "post_processor"),
    ],
)
def test_a_corrupt_tokenizer_json_is_refused(part, found):
    with pytest.raises(CheckpointError, match=found):
        export_tokenizer(checkpoint_of(json.loads(byte_level_tokenizer().to_str()) | part), 2000)


LISTED = [{"name": "default", "template": "config"}, {"name": "tool-use", "template": "tools"}]
PROCESSOR = {"chat_template.json": {"chat_template": "processor"}}
JINJA = {"chat_template.jinja": BOM + b"a\r\nb", "additional_chat_templates/rag.jinja": "é".encode()}


@pytest.mark.parametrize(
    ("files", "in_config", "expected"),
    [
        (PROCESSOR, None, {"": "processor"}),
        (PROCESSOR, "config", {"": "config"}),
        ({}, LISTED, {"": "config", ".tool_use": "tools", "s": ["tool_use"]}),
        (PROCESSOR | JINJA, LISTED, {"": "a\nb", ".rag": "é", "s": ["rag"]}),
    ],
)
def test_chat_templates_by_precedence_and_back(files, in_config, expected):
    tokenizer = byte_level_tokenizer()
    metadata = export(tokenizer, files=files, chat_template=in_config).metadata
    prefix = "tokenizer.chat_template"
    assert {name.removeprefix(prefix): value.data for name, value in metadata.items() if prefix in name} == expected
    assert export(tokenizer, files=import_tokenizer(metadata).side_files).metadata == metadata


def test_a_template_name_cannot_leave_the_folder():
    metadata = export(byte_level_tokenizer()).metadata | {"tokenizer.chat_template./../x": Value("string", "t")}
    assert import_tokenizer(metadata).side_files["additional_chat_templates/____x.jinja"] == b"t"


@pytest.mark.parametrize("forced", [False, True])
def test_spaces_are_cleaned_only_where_transformers_does_so(forced):
    tokenizer = changed(byte_level_tokenizer(), decoder=decoders.ByteLevel())
    settings = {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": forced}
    checkpoint = checkpoint_of(
        tokenizer, clean_up_tokenization_spaces=True, tokenizer_class="TokenizersBackend", **settings
    )
    source = auto_tokenizer(checkpoint.side_files)
    metadata = export_tokenizer(checkpoint, tokenizer.get_vocab_size()).metadata
    assert key(metadata, "clean_spaces") == (source.decode(source.encode("a .")) == "a.") == forced


def test_suppressed_tokens_go_both_ways():
    metadata = export(
        byte_level_tokenizer(), files={"generation_config.json": {"suppress_tokens": [7, 99999]}}
    ).metadata
    assert metadata["tokenizer.ggml.suppress_tokens"] == Value("i32", [7])
    assert json.loads(import_tokenizer(metadata).side_files["generation_config.json"])["suppress_tokens"] == [7]


def test_generation_config_holds_the_sampling_values():
    sampling = {"temp": Value("f32", 0.699999988079071), "top_k": Value("i32", 20)}
    metadata = export(piece_tokenizer("llama2")).metadata
    imported = import_tokenizer(metadata | {f"general.sampling.{name}": value for name, value in sampling.items()})
    assert imported.token_ids == {"bos_token_id": 1, "eos_token_id": 2}
    expected = imported.token_ids | {"temperature": 0.7, "top_k": 20, "do_sample": True}
    assert json.loads(imported.side_files["generation_config.json"]) == expected


@pytest.mark.parametrize(
    ("name", "text", "found"), [("pre", "soprano", "'soprano'"), ("model", "t5", "'t5'"), ("model", "none", "no ")]
)
def test_an_unknown_tokenizer_leaves_the_weights_usable(name, text, found):
    metadata = export(byte_level_tokenizer()).metadata
    files, token_ids, [warning] = import_tokenizer(metadata | {f"tokenizer.ggml.{name}": Value("string", text)})
    assert list(files) == ["generation_config.json"] and found in warning
    assert token_ids["eos_token_id"] == key(metadata, "eos_token_id")


def test_what_transformers_would_reject_is_left_out_with_a_warning():
    metadata = export(byte_level_tokenizer()).metadata
    key(metadata, "merges").append("no such")
    key(metadata, "tokens")[-1] = "\udcff"
    files, _, warnings = import_tokenizer(metadata | {"general.architecture": Value("string", "qwen2")})
    assert [text in warning for text, warning in zip(("UTF-8", "qwen2", "no such"), warnings, strict=True)] == [
        True
    ] * 3
    assert auto_tokenizer(files).decode(auto_tokenizer(files).encode("fox")) == "fox"


@pytest.mark.parametrize("make", [byte_level_tokenizer, lambda: piece_tokenizer("llama2")])
def test_metadata_of_a_wrong_type_or_length_is_refused(make):
    metadata = export(make(), chat_template="t").metadata
    for name, (kind, data) in metadata.items():
        wrong = [
            Value("u8" if kind == "string" else "string", data),
            Value(kind, data[0] if type(data) is list else []),
        ]
        if name.endswith(("token_type", "scores")):
            wrong.append(Value(kind, data[:-1]))
        for value in wrong:
            with pytest.raises(CheckpointError, match=name):
                import_tokenizer(metadata | {name: value})
