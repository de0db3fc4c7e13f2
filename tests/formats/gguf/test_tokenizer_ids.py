"""The source tokenizer, llama.cpp and the tokenizer rebuilt from the GGUF keys give the same ids."""

import base64
import json
import os
import re
import struct
from itertools import pairwise
from pathlib import Path

import pytest
from tokenizers import Tokenizer, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from conftest import download
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.formats.gguf.tokenizer.bpe import PIECE_PRES
from quantkit.formats.gguf.tokenizer.exporting import export_tokenizer
from quantkit.formats.gguf.tokenizer.importing import import_tokenizer
from quantkit.formats.gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from quantkit.formats.gguf.tokenizer.special import safe_name
from quantkit.formats.gguf.tokenizer.vocabulary import TokenizerMismatch
from quantkit.io.containers.gguf import Value, read_header
from tests.support.vocabularies import (
    AWKWARD,
    LLAMA3,
    MARKS,
    TEXT,
    LlamaCpp,
    auto_tokenizer,
    byte_level_tokenizer,
    checkpoint_of,
    export,
    key,
    piece_tokenizer,
    splits,
    structures,
)

pytestmark = pytest.mark.slow

ADDED = "<|begin|> a<think>\n two wörds<|endoftext|><|endoftext|>  b"
WIDE_CAPITALS = "Мир|É"
CASE_AND_MARKS = "(?<=[a-zA-Z])[A-Z]+|[\u0300-\u036f\u0900-\u097f]|Мир"
NUMBERS = r"(?<=\s\s)\d+|\d+(?=[^\W\d])"
INEXACT = {  # the pre-tokenizers that llama.cpp approximates, and a regex for the text on which the ids differ
    **dict.fromkeys(("tekken", "tekken-num3", "gpt-4o", "inkling2"), WIDE_CAPITALS),
    **dict.fromkeys(("kimi-k2", "flint", "youtu"), CASE_AND_MARKS),
    **dict.fromkeys(("deepseek-llm", "deepseek-coder"), "\u3000"),
    "tiny_aya": f"{CASE_AND_MARKS}|{NUMBERS}",
    "afmoe": r"\d",
}
TWINS = {"glm4": "llama-bpe", "inkling2": "gpt-4o"}  # what is written for these where the merges build every token
REFERENCE_VOCABULARIES = Path(os.environ.get("QUANTKIT_TEST_VOCABULARIES", ""))


def rebuilt(metadata):
    return Tokenizer.from_str(import_tokenizer(metadata).side_files["tokenizer.json"].decode())


def exported_again(metadata, model_type="llama"):
    imported = import_tokenizer(metadata)
    checkpoint = Checkpoint("gguf", {"model_type": model_type, **imported.token_ids}, {}, imported.side_files)
    return export_tokenizer(checkpoint, len(key(metadata, "tokens"))).metadata


def probe(pre):
    return re.sub(INEXACT.get(pre, ""), "", TEXT + ADDED + MARKS)


def structured(pre):
    return byte_level_tokenizer(structures()[pre], ignore_merges=PRE_TOKENIZERS[pre].ignore_merges)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_structure_gets_its_pre_tokenizer(pre, tmp_path):
    tokenizer = structured(pre)
    metadata, warnings = export(tokenizer, spare_rows=5)
    assert key(metadata, "pre") == TWINS.get(pre, pre)
    assert ["approximates" in warning for warning in warnings] == [True] * (pre in INEXACT)
    assert exported_again(metadata) == metadata
    text = probe(pre)
    expected = tokenizer.encode(text).ids
    assert auto_tokenizer(import_tokenizer(metadata).side_files).encode(text) == expected
    assert LlamaCpp(tmp_path, metadata).encode(text) == expected


def test_gpt_4o_becomes_its_twin_only_if_ignore_merges_matters(tmp_path):
    data = json.loads(structured("inkling2").to_str())
    data["model"]["merges"] = []
    tokenizer = Tokenizer.from_str(json.dumps(data))
    assert LlamaCpp(tmp_path, export(tokenizer).metadata).encode(TEXT) == tokenizer.encode(TEXT).ids


def test_other_regexes_are_judged_by_their_ids(tmp_path):
    """This one cuts more finely than any of llama.cpp's, which only matters if a token spans the cuts."""
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.Punctuation(), *structures()["llama-bpe"]]
    [warning] = export(byte_level_tokenizer(steps)).warnings[:1]
    assert isinstance(warning, TokenizerMismatch) and "gives other ids" in warning

    respelled = byte_level_tokenizer(splits(LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}\p{N}?\p{N}?")))
    metadata, [warning] = export(respelled)
    assert not isinstance(warning, TokenizerMismatch) and "the same ids" in warning
    assert LlamaCpp(tmp_path, metadata).encode(TEXT + MARKS) == respelled.encode(TEXT + MARKS).ids


@pytest.mark.parametrize("adds_bos", [True, False])
def test_gemma_4(adds_bos, tmp_path):
    data = json.loads(piece_tokenizer("gemma").to_str())
    data["model"]["merges"] = [merge for merge in data["model"]["merges"] if "\n" not in "".join(merge)]
    data["model"]["vocab"] = {
        f"<unused{id}>" if "\n" in text[1:] or text.startswith("\n") else text: id
        for text, id in data["model"]["vocab"].items()
    }
    data["added_tokens"] = [token for token in data["added_tokens"] if token["content"] != "</s>"]
    tokenizer = Tokenizer.from_str(json.dumps(data | ({} if adds_bos else {"post_processor": None})))
    tokenizer.add_special_tokens(["<eos>", "<turn|>", "<|tool_response>", "<|channel>"])
    metadata, warnings = export(
        tokenizer, config={"model_type": "gemma4_text"}, eos_token="<eos>", tokenizer_class="TokenizersBackend"
    )
    assert (key(metadata, "model"), warnings) == ("gemma4" if adds_bos else "llama", [])  # "gemma4" always adds BOS
    assert key(metadata, "token_type")[-3:] == [3, 4, 4]
    text = TEXT + MARKS + "<|channel> a</s> <table>b<turn|>"
    llama_cpp = LlamaCpp(tmp_path, metadata)
    assert tokenizer.encode(text).ids == llama_cpp.encode(text) == rebuilt(metadata).encode(text).ids
    assert llama_cpp.stops() == {tokenizer.token_to_id(text) for text in ("<eos>", "<turn|>", "<|tool_response>")}
    for pre in PIECE_PRES if adds_bos else ():
        changes = {"model": "gpt2", "pre": pre, "metaspace.prepend_scheme": "first" if "domyn" in pre else "never"}
        metadata |= {f"tokenizer.ggml.{name}": Value("string", value) for name, value in changes.items()}
        assert rebuilt(metadata).encode(text).ids == LlamaCpp(tmp_path, metadata).encode(text), pre


def ranked(tokenizer):
    """Each token's bytes in base64, by rank."""
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    texts = map(tokenizer.id_to_token, range(tokenizer.get_vocab_size(with_added_tokens=False)))
    return [base64.b64encode(bytes(map(byte_of.get, text))).decode() for text in texts]


def tiktoken_ids(tokenizer, text):
    """tiktoken's rule: within each piece, join the neighbours that make the token of lowest rank."""
    vocab, ids = tokenizer.get_vocab(), []
    for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text):
        parts = list(piece)
        while joins := [(vocab[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in vocab]:
            at = min(joins)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        ids += map(vocab.get, parts)
    return ids


@pytest.mark.parametrize(
    ("pre", "file", "name", "stop", "offset"),
    [
        ("kimi-k2", "tiktoken.model", "TikTokenTokenizer", "[EOS]", 5),
        ("qwen2", "hy.tiktoken", "HYTokenizer", "<|eos|>", 3),
    ],
)
def test_tiktoken_files(pre, file, name, stop, offset, tmp_path):
    tokenizer = structured(pre)
    ranks = ranked(tokenizer)
    files = {file: "".join(f"{text} {rank}\n" for rank, text in enumerate(ranks)).encode()}
    listed = {len(ranks) + offset: {"content": stop, "special": True}} if pre == "kimi-k2" else {}
    checkpoint = checkpoint_of(files=files, tokenizer_class=name, eos_token=stop, added_tokens_decoder=listed)
    metadata, warnings = export_tokenizer(checkpoint, len(ranks) + 256)
    assert (key(metadata, "pre"), len(warnings)) == (pre, 1)
    text = re.sub(CASE_AND_MARKS, "", TEXT)
    assert LlamaCpp(tmp_path, metadata).encode(text + stop) == [*tiktoken_ids(tokenizer, text), len(ranks) + offset]
    with pytest.raises(CheckpointError, match="does not list tokens by rank"):
        export_tokenizer(checkpoint_of(files={file: b"version https://git-lfs\n"}, tokenizer_class=name), 2000)


def test_tekken_json_alone_and_beside_a_wrong_regex(tmp_path):
    tokenizer = structured("tekken")
    vocab = [{"rank": rank, "token_bytes": text} for rank, text in enumerate([*ranked(tokenizer), "AAAA"])]
    size = len(vocab) - 1 + 10
    pattern = json.loads(tokenizer.to_str())["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    tekken = {
        "config": {"pattern": pattern, "default_vocab_size": size, "default_num_special_tokens": 10},
        "vocab": vocab,
        "special_tokens": [
            {"rank": id, "token_str": text} for id, text in enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        ],
    }
    llama_cpp = LlamaCpp(tmp_path, export_tokenizer(checkpoint_of(files={"tekken.json": tekken}), size).metadata)
    assert llama_cpp.encode("[INST]" + TEXT) == [1, 3, *(id + 10 for id in tiktoken_ids(tokenizer, TEXT))]
    assert llama_cpp.stops() == {2}
    metadata, warnings = export(structured("llama-bpe"), files={"tekken.json": tekken})
    assert key(metadata, "pre") == "tekken" and "fix_mistral_regex" in warnings[0]


def test_the_probe_text_tells_all_pre_tokenizers_apart():
    distinct = PRE_TOKENIZERS.keys() - {"dbrx", "ufakzeka", *TWINS}  # these differ from others in little or nothing
    assert len({tuple(structured(pre).encode(TEXT + MARKS).ids) for pre in distinct}) == len(distinct)


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_ignore_merges_chooses_between_pre_tokenizers_that_split_alike(ignore_merges, tmp_path):
    data = json.loads(byte_level_tokenizer(structures()["llama-bpe"], ignore_merges).to_str())
    data["model"]["merges"] = []
    tokenizer = Tokenizer.from_str(json.dumps(data))
    metadata, warnings = export(tokenizer)
    assert warnings == []
    assert tokenizer.encode(TEXT).ids == rebuilt(metadata).encode(TEXT).ids == LlamaCpp(tmp_path, metadata).encode(TEXT)


@pytest.mark.parametrize("pre", [pre for pre, rule in PRE_TOKENIZERS.items() if rule.aliases or rule.adds_bos])
def test_aliases_split_as_their_pre_tokenizer(pre, tmp_path):
    metadata = export(structured(pre)).metadata
    del metadata["tokenizer.ggml.add_bos_token"]  # its default depends on `pre`
    for alias in [*PRE_TOKENIZERS[pre].aliases.split(), pre]:
        metadata["tokenizer.ggml.pre"] = Value("string", alias)
        assert rebuilt(metadata).encode(probe(pre)).ids == LlamaCpp(tmp_path, metadata).encode(probe(pre)), alias


@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "phi3", "gemma3_text", "qwen2", "qwen3", "deepseek_v3"])
def test_the_model_type_does_not_change_the_rebuilt_tokenizer(model_type):
    tokenizer = structured("qwen2")
    loaded = auto_tokenizer(import_tokenizer(export(tokenizer).metadata).side_files, model_type)
    assert loaded.encode(TEXT + ADDED) == tokenizer.encode(TEXT + ADDED).ids
    assert loaded.decode(loaded.encode(TEXT + ADDED)) == TEXT + ADDED
    assert len(loaded) == tokenizer.get_vocab_size()


def test_tokens_that_the_post_processor_adds(tmp_path):
    tokenizer = byte_level_tokenizer()
    pairs = [(text, tokenizer.token_to_id(text)) for text in ("<|begin|>", "<|endoftext|>")]
    template = processors.TemplateProcessing(single="<|begin|> $A <|endoftext|>", special_tokens=pairs)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    metadata, warnings = export(tokenizer, add_bos_token=False, bos_token="<|endoftext|>")
    assert warnings == []
    expected = tokenizer.encode("fox").ids
    assert auto_tokenizer(import_tokenizer(metadata).side_files).encode("fox") == expected
    assert LlamaCpp(tmp_path, metadata).encode("fox") == expected


@pytest.mark.parametrize(
    ("style", "model_type", "texts"),
    [
        ("llama2", "llama", [" leading", "a</s>b <s> c"]),
        ("mistral", "mistral", []),
        ("gemma", "gemma2", [" leading", "a<table> b</s>c" + " " * 9 + "d"]),
        ("phi3", "phi3", ["<|user|>\n hi <|end|>\n<|endoftext|> a<s> b</s>  c"]),
    ],
)
def test_sentencepiece_styles(style, model_type, texts, tmp_path):
    tokenizer = piece_tokenizer(style)
    checkpoint = checkpoint_of(tokenizer, {"model_type": model_type}, tokenizer_class="PreTrainedTokenizerFast")
    metadata, warnings = export_tokenizer(checkpoint, tokenizer.get_vocab_size() + 3)
    assert ["puts a space" in warning for warning in warnings] == [True] * (style == "mistral")
    assert key(metadata, "add_space_prefix") == (style != "gemma")
    llama_cpp = LlamaCpp(tmp_path, metadata, "my-phi3-tune" if style == "llama2" else "tune")
    source = auto_tokenizer(checkpoint.side_files, model_type)
    back = auto_tokenizer(import_tokenizer(llama_cpp.metadata).side_files, model_type)
    for text in [TEXT + MARKS, *texts]:
        assert source.encode(text) == llama_cpp.encode(text) == back.encode(text)
    assert back.decode(back.encode(TEXT), skip_special_tokens=True) == TEXT

    again = exported_again(llama_cpp.metadata)
    assert again | {"tokenizer.ggml.scores": None} == metadata | {"tokenizer.ggml.scores": None}
    assert LlamaCpp(tmp_path, again).encode(TEXT) == source.encode(TEXT)


@pytest.mark.parametrize("add_prefix_space", [None, False])
def test_the_llama_class_decides_the_prefix_space(add_prefix_space, tmp_path):
    tokenizer = piece_tokenizer("llama2")
    checkpoint = checkpoint_of(tokenizer, tokenizer_class="LlamaTokenizerFast", add_prefix_space=add_prefix_space)
    metadata, warnings = export_tokenizer(checkpoint, tokenizer.get_vocab_size())
    assert len(warnings) == key(metadata, "add_space_prefix") == (add_prefix_space is None)
    assert LlamaCpp(tmp_path, metadata).encode(TEXT) == auto_tokenizer(checkpoint.side_files).encode(TEXT)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    encoded = b""
    for number, value in fields:
        if isinstance(value, bytes):
            encoded += varint(number << 3 | 2) + varint(len(value)) + value
        elif isinstance(value, float):
            encoded += varint(number << 3 | 5) + struct.pack("<f", value)
        else:
            encoded += varint(number << 3) + varint(value % 2**64)
    return encoded


def model_file(tokenizer, algorithm=2):
    """Serialize as tokenizer.model. A token's score is its negated id, because ids follow the merge order."""
    types = [2, 3, 3] + [6] * 256 + [1] * (tokenizer.get_vocab_size() - 259)
    pieces = [message((1, tokenizer.id_to_token(id).encode()), (2, -1.0 * id), (3, t)) for id, t in enumerate(types)]
    trainer = message((3, algorithm), (35, 1), (43, -1))
    return message(*((1, piece) for piece in pieces), (2, trainer), (3, message((1, b"identity"), (4, 0))))


def test_a_model_file_alone(tmp_path):
    tokenizer = piece_tokenizer("llama2")
    size = tokenizer.get_vocab_size()
    files = {"tokenizer.model": model_file(tokenizer), "added_tokens.json": {"<tool>": size}}
    metadata, warnings = export_tokenizer(checkpoint_of(files=files), size + 1)
    assert warnings == []
    assert [key(metadata, f"{slot}_token_id") for slot in ("unknown", "bos", "eos")] == [0, 1, 2]
    assert LlamaCpp(tmp_path, metadata).encode(TEXT + "<tool>") == [*tokenizer.encode(TEXT).ids, size]


def test_tokenizer_json_wins_over_a_model_file():
    tokenizer = piece_tokenizer("gemma")
    assert export(tokenizer, files={"tokenizer.model": model_file(piece_tokenizer("llama2"))}) == export(tokenizer)


def test_unusable_model_files_are_refused():
    tokenizer = piece_tokenizer("llama2")
    for content, found in [
        (model_file(tokenizer, algorithm=1), "holds a Unigram model"),
        (model_file(tokenizer)[:-3], "middle of a field"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a SentencePiece model"),
        (message((1, 5), (2, 5)), "not a SentencePiece model"),
        (b"", "no pieces"),
    ]:
        with pytest.raises(CheckpointError, match=found):
            export_tokenizer(checkpoint_of(files={"tokenizer.model": content}), 1000)


@pytest.mark.parametrize(
    ("texts", "uncovered"),
    [
        (["<|im_end|>", "<stop1>", "<stop2>", "<|eot_id|>"], []),
        (["<stop1>", "<stop2>", "<stop3>"], ["<stop3>"]),
        (["<|call|>", "<|return|>", "<|end|>"], ["<|end|>"]),
        (["<|tool_response>", "</s>"], ["</s>"]),
        (["<|eot|>", "[e~[", "<|ifm|im_end|>", "<stop1>", "<stop2>"], []),
        (["<|file_sep|>", "<reponame>", "<stop1>", "<stop2>"], []),
    ],
)
def test_stop_tokens_end_generation_or_are_named(texts, uncovered, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([*texts, "<|fim_pad|>", "[PAD]"])
    stops, missed = ([tokenizer.token_to_id(text) for text in each] for each in (texts, uncovered))
    files = {"generation_config.json": {"eos_token_id": stops}}
    metadata, warnings = export(tokenizer, files=files, eos_token="<|endoftext|>")
    assert [f"ids {id} cannot" in warning for id, warning in zip(missed, warnings, strict=True)] == [True] * len(missed)
    printed = LlamaCpp(tmp_path, metadata).stops()
    assert set(stops) - printed == set(missed)
    assert set(json.loads(import_tokenizer(metadata).side_files["generation_config.json"])["eos_token_id"]) == printed


def test_repeated_texts_and_nul_do_not_abort_llama_cpp(tmp_path):
    data = json.loads(byte_level_tokenizer().to_str())
    end = data["added_tokens"][-1]["id"] + 1
    texts = ["<think>", f"[PAD{end + 4}]", "a\0", "\ud800"]
    data["added_tokens"] += [{"id": end + at, "content": text} for at, text in enumerate(texts)]
    metadata, warnings = export_tokenizer(checkpoint_of(data), end + 5)
    assert f"unused padding: ({end}, '<think>'), ({end + 2}, " in warnings[-1]
    assert LlamaCpp(tmp_path, metadata).encode(f"<think>[PAD{end + 4}]") == [end - 2, end + 1]


def test_the_name_switches_phi3_behaviour_only_where_needed():
    plain, phi3 = (export(piece_tokenizer(style)).metadata for style in ("llama2", "phi3"))
    assert [safe_name(name, plain) for name in ("PHI-3.5", "delphi3", "Phi-4")] == ["PHI 3.5", "delphi 3", "Phi-4"]
    assert [safe_name(name, phi3) for name in ("Phi-3-mini", "tune")] == ["Phi-3-mini", "tune (Phi-3 tokenizer)"]


@pytest.mark.real
@pytest.mark.parametrize(
    ("repo", "pre", "stops"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm", {0, 2, 4}), ("openai-community/gpt2", "gpt-2", {50256})],
)
def test_published_tokenizers(repo, pre, stops, tmp_path):
    folder = download(repo)
    config = json.loads((folder / "config.json").read_text())
    files = {file.name: file for file in folder.iterdir() if file.suffix in (".json", ".txt")}
    metadata, warnings = export_tokenizer(Checkpoint("bf16", config, {}, files), config["vocab_size"])
    assert (key(metadata, "pre"), warnings) == (pre, [])
    assert exported_again(metadata) == metadata
    source, llama_cpp = Tokenizer.from_file(str(folder / "tokenizer.json")), LlamaCpp(tmp_path, metadata)
    back = auto_tokenizer(import_tokenizer(metadata).side_files, config["model_type"])
    for text in (TEXT + MARKS, f"  <|im_start|>user\n{AWKWARD[1]}<|im_end|>\n<|endoftext|>  "):
        assert source.encode(text).ids == llama_cpp.encode(text) == back.encode(text)
    assert llama_cpp.stops() == stops
    if pre == "gpt-2":
        del files["tokenizer.json"]
        assert export_tokenizer(Checkpoint("bf16", config, {}, files), config["vocab_size"]).metadata == metadata


@pytest.mark.parametrize("name", ["gpt-2", "phi-3", "gemma-4"])
def test_vocabularies_written_by_llama_cpp(name, tmp_path):
    path = REFERENCE_VOCABULARIES / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip(f"set QUANTKIT_TEST_VOCABULARIES to a folder with llama.cpp's {path.name}")
    metadata = read_header(path).metadata
    imported = import_tokenizer(metadata)
    assert imported.warnings == []
    tokenizer = auto_tokenizer(imported.side_files, metadata["general.architecture"].data)
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [[int(id) for id in line.split()] for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    text = "".join([*texts, TEXT, "<|user|>\n a</s> b<|endoftext|> c", *(" " * count + "x" for count in range(40))])
    ids = LlamaCpp(tmp_path, metadata).encode(text)
    assert tokenizer.encode(text) == ids
    assert LlamaCpp(tmp_path, exported_again(metadata, metadata["general.architecture"].data)).encode(text) == ids
