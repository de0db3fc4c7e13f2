"""Small trained tokenizers in the styles of real models, and llama.cpp as the reference for their ids."""

import json
import re
import shutil
import subprocess
from functools import cache
from itertools import takewhile

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from quantkit.core.checkpoint import Checkpoint
from quantkit.formats.gguf.tokenizer.exporting import export_tokenizer
from quantkit.formats.gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from quantkit.formats.gguf.tokenizer.special import safe_name
from quantkit.io.containers.gguf import Value, lay_out_file
from quantkit.runner.tokenizer import load_tokenizer

AWKWARD = [
    "The quick brown fox's den isn't where they'd SAID IT'S; we'll see, I'M sure you've heard.",
    "1 22 333 4444 55555 1234567890123 3.14159 1,000,000 x86_64 a1b22c333  7   88",
    "tabs\t\tand  two   three    four spaces \n \n\n\r\n  indented\r\n\tend  \n",
    "def parseHTTPResponse(self):\n    return {'a': [1, 2]}  # ok!!!\n\n/usr/bin/\n/env;\n\n$x+=`y`|~z",
    "你好，世界。今日はカタカナ123です 한국어 문장 ＡＢＣ！",
    "café naïve straße señor привет мир 🙂🙂 👩‍🚀 ✓ → … “quoted” — dash\u00a0nbsp\u3000wide",
]
MARKS = "cafe\u0301 nai\u0308ve हिन्दी भाषा ПриветМир ÉCOLE"
TEXT = "\n".join(AWKWARD)

_TAIL = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SHORT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+@|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*@|"
)
LLAMA3 = _SHORT + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _TAIL


def splits(*patterns, behavior="isolated", invert=False):
    return [*(pre.Split(Regex(pattern), behavior, invert) for pattern in patterns), byte_level(use_regex=False)]


def byte_level(use_regex=True):
    return pre.ByteLevel(add_prefix_space=False, use_regex=use_regex)


def structures():
    """Return Hugging Face pre-tokenizer steps for each value of llama.cpp's `pre`."""
    *deepseek_coder, last = splits("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+")
    kimi = _CASED.replace("@", _SHORT + "?").replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
    return {
        **{name: splits(*each.patterns) for name, each in PRE_TOKENIZERS.items()},
        "kimi-k2": splits(r"[\p{Han}]+|" + kimi + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _TAIL),
        "bloom": splits(" ?[^(\\s|[.,!?…。，、।۔،])]+"),
        "gpt-2": [byte_level()],
        "smollm": [pre.Digits(individual_digits=True), byte_level()],
        "llama-bpe": splits(LLAMA3),
        "dbrx": splits(LLAMA3, behavior="removed", invert=True),
        "qwen2": splits(LLAMA3.replace("{1,3}", "")),
        "qwen35": splits(_SHORT + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _TAIL),
        "tekken": splits(_CASED.replace("@", "") + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _TAIL),
        "gpt-4o": splits(_CASED.replace("@", _SHORT + "?") + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _TAIL),
        "seed-coder": splits(_SHORT + "|[^\r\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\r\n]+|" + _TAIL),
        "deepseek-coder": [*deepseek_coder, pre.Digits(individual_digits=True), last],
        "falcon": [pre.Punctuation("contiguous"), byte_level(), pre.Split(Regex("[0-9][0-9][0-9]"), "isolated")],
    }


@cache
def _byte_level_json():
    """Train BPE on unsplit text, so that merges cross every boundary and a wrong pre-tokenizer changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = byte_level(use_regex=False)
    whole = f"{TEXT}\n{MARKS}"
    windows = [whole[at : at + size] for size in (2, 3, 5) for at in range(len(whole))]
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(windows, trainer)
    tokenizer.add_special_tokens(["<|begin|>", "<|endoftext|>"])
    tokenizer.add_tokens(["<think>", "two wörds"])
    return tokenizer.to_str()


def byte_level_tokenizer(steps=None, ignore_merges=False):
    tokenizer = Tokenizer.from_str(_byte_level_json())
    tokenizer.pre_tokenizer = pre.Sequence(steps or [byte_level()])
    tokenizer.model.ignore_merges = ignore_merges
    return tokenizer


@cache
def _pieces_json():
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(Regex("▁*[^▁]+"), "isolated")
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=520, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator(AWKWARD[:4], trainer)  # the rest falls back to bytes
    data = json.loads(tokenizer.to_str())
    return json.dumps(data | {"added_tokens": data["added_tokens"][:3], "pre_tokenizer": None})


def piece_tokenizer(style):
    tokenizer = Tokenizer.from_str(_pieces_json())
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    if style == "mistral":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    elif style == "gemma":
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "<table>")])
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if style == "phi3":
        stripping = [AddedToken(text, rstrip=True, normalized=False) for text in ("</s>", "<|user|>", "<|end|>")]
        tokenizer.add_special_tokens(["<|endoftext|>", *stripping])
    return tokenizer


def checkpoint_of(tokenizer=None, config=None, files=None, **settings):
    """`tokenizer` is an object or its JSON, and `settings` go into tokenizer_config.json."""
    data = json.loads(tokenizer.to_str()) if isinstance(tokenizer, Tokenizer) else tokenizer
    eos = {"eos_token": "</s>" if "</s>" in json.dumps(data) else "<|endoftext|>"} if data else {}
    contents = {"tokenizer.json": data, "tokenizer_config.json": eos | settings, **(files or {})}
    side_files = {
        name: content if isinstance(content, bytes) else json.dumps(content).encode()
        for name, content in contents.items()
        if content is not None
    }
    return Checkpoint("bf16", config or {"model_type": "llama"}, {}, side_files)


def export(tokenizer, spare_rows=0, **arguments):
    return export_tokenizer(checkpoint_of(tokenizer, **arguments), tokenizer.get_vocab_size() + spare_rows)


def key(metadata, name):
    return metadata[f"tokenizer.ggml.{name}"].data


def auto_tokenizer(side_files, model_type="llama"):
    return load_tokenizer(Checkpoint("bf16", {"model_type": model_type}, {}, dict(side_files)), "the model")


class LlamaCpp:
    """Runs llama-tokenize on a GGUF file that holds only a vocabulary."""

    def __init__(self, folder, metadata, name="model"):
        self.program = shutil.which("llama-tokenize")
        if not self.program:
            pytest.skip("needs llama.cpp's llama-tokenize on PATH")
        general = {"general.architecture": "llama", "general.name": safe_name(name, metadata)}
        self.metadata = {key: Value("string", text) for key, text in general.items()} | metadata
        self.path = folder / "vocabulary.gguf"
        self.path.write_bytes(lay_out_file(self.path.name, self.metadata, {})[0])
        self.command = [self.program, "-m", self.path, "--ids", "--no-escape", "--stdin"]

    def encode(self, text):
        result = subprocess.run(self.command, input=text.encode(), capture_output=True)
        assert result.returncode == 0, result.stderr[-2000:]
        return json.loads(result.stdout)

    def stops(self):
        """Its logging thread loses lines at exit, so it is kept waiting for its input until the log has been read."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen([*self.command, "--verbose"], **pipes) as process:
            log = b"".join(takewhile(lambda line: b"max token length" not in line, process.stderr))
            process.communicate(b"a")
        assert process.returncode == 0, log[-2000:]
        return {int(id) for id in re.findall(rb"EOG token += (\d+)", log)}
