"""A checkpoint's tokenizer, loaded by transformers from the side files."""

from pathlib import Path

import transformers
from transformers import PreTrainedTokenizerBase

from quantkit.architectures.side_files import side_json
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.io.files import read_whole
from quantkit.io.json_files import dump_json, read_json
from quantkit.runner.builder import blamed_on, config_folder

_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json"}
_SETTINGS = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"}
_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return not _VOCABULARIES.isdisjoint(checkpoint.side_files)


def load_tokenizer(checkpoint: Checkpoint, name: str, verbatim: bool = False) -> PreTrainedTokenizerBase:
    """transformers' classes replace some steps of tokenizer.json with their own, unless `verbatim`."""
    files = checkpoint.side_files
    if not has_tokenizer(checkpoint):
        raise CheckpointError(
            f"{name} has no tokenizer that transformers can load. It needs tokenizer.json and tokenizer_config.json "
            "in its folder; convert a single file to one first."
        )
    with config_folder(checkpoint) as folder:
        for file in files.keys() & {*_VOCABULARIES, *_SETTINGS, _TEMPLATE}:
            with blamed_on(f"Cannot read {file} of {name}"):
                (folder / file).write_bytes(_cleaned(files[file], file))
        with blamed_on(f"transformers cannot load the tokenizer of {name}"):
            as_stored = verbatim and "tokenizer.json" in files
            loader = transformers.PreTrainedTokenizerFast if as_stored else transformers.AutoTokenizer
            tokenizer: PreTrainedTokenizerBase = loader.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.chat_template:
        tokenizer.chat_template = side_json(checkpoint, _PROCESSOR_TEMPLATE).get("chat_template")
    return tokenizer


def _cleaned(file: Path | bytes, name: str) -> bytes:
    """The file without the byte-order mark of an editor, which transformers fails on or takes for text."""
    if name.endswith(".json"):
        return dump_json(read_json(file, name), indent=None)
    content = read_whole(file)
    return content if name.endswith(".model") else content.decode("utf-8-sig").encode()


def tokenize(
    tokenizer: PreTrainedTokenizerBase, text: str, add_special: bool = False, parse_special: bool = True
) -> list[int]:
    with blamed_on("The tokenizer fails; check tokenizer_config.json"):
        return list(tokenizer.encode(text, add_special_tokens=add_special, split_special_tokens=not parse_special))


def leading_bos(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The one token, or none, that the tokenizer really puts before a text, whatever its config says."""
    with_special, plain = (tokenize(tokenizer, "a", add) for add in (True, False))
    return with_special[:1] if with_special[: len(plain)] != plain else []
