"""Load a checkpoint's tokenizer with transformers, from its tokenizer files, and tokenize text with it."""

from pathlib import Path

import transformers
from transformers import PreTrainedTokenizerBase

from quantkit.architectures.reference.meta_model import config_folder, wrap_errors
from quantkit.architectures.side_files import side_json
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.io.files import read_whole
from quantkit.io.json_files import dump_json, read_json
from quantkit.runner.text import VOCABULARIES, has_tokenizer

_SETTINGS = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"}
_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"


def load_tokenizer(checkpoint: Checkpoint, name: str, verbatim: bool = False) -> PreTrainedTokenizerBase:
    """Load the tokenizer. Unless `verbatim`, transformers' own class may override parts of tokenizer.json."""
    files = checkpoint.side_files
    if not has_tokenizer(checkpoint):
        raise CheckpointError(
            f"{name} has no tokenizer that transformers can load. It needs tokenizer.json and tokenizer_config.json "
            "in its folder. Convert a single-file model to a folder first."
        )
    with config_folder(checkpoint.config) as folder:
        for file in files.keys() & {*VOCABULARIES, *_SETTINGS, _TEMPLATE}:
            with wrap_errors(f"Cannot read {file} of {name}"):
                (folder / file).write_bytes(_read_without_bom(files[file], file))
        with wrap_errors(f"transformers cannot load the tokenizer of {name}"):
            as_stored = verbatim and "tokenizer.json" in files
            loader = transformers.PreTrainedTokenizerFast if as_stored else transformers.AutoTokenizer
            tokenizer: PreTrainedTokenizerBase = loader.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.chat_template:
        tokenizer.chat_template = side_json(checkpoint, _PROCESSOR_TEMPLATE).get("chat_template")
    return tokenizer


def _read_without_bom(file: Path | bytes, name: str) -> bytes:
    """Read a tokenizer file without any byte-order mark, which transformers would reject or treat as text."""
    if name.endswith(".json"):
        return dump_json(read_json(file, name), indent=None)
    content = read_whole(file)
    return content if name.endswith(".model") else content.decode("utf-8-sig").encode()


def tokenize(
    tokenizer: PreTrainedTokenizerBase, text: str, add_special: bool = False, parse_special: bool = True
) -> list[int]:
    with wrap_errors("The tokenizer fails; check tokenizer_config.json"):
        return list(tokenizer.encode(text, add_special_tokens=add_special, split_special_tokens=not parse_special))


def leading_bos(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return [BOS] if the tokenizer really prepends a token, whatever its config says. Otherwise return []."""
    with_special, plain = (tokenize(tokenizer, "a", add) for add in (True, False))
    return with_special[:1] if with_special[: len(plain)] != plain else []
