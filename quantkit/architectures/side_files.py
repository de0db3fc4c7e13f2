"""A checkpoint's side files: what the tokenizer's are called, and reading them."""

import weakref
from functools import lru_cache

from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import refuse
from quantkit.io.files import read_whole
from quantkit.io.json_files import read_json

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
MODEL_FILE = "tokenizer.model"
_VOCABULARIES = (TOKENIZER, "tekken.json", "vocab.json", "vocab.txt", ".model", ".tiktoken")  # how the names end


def vocabulary_files(checkpoint: Checkpoint) -> list[str]:
    """Those that can hold a vocabulary, of any kind."""
    return sorted(name for name in checkpoint.side_files if "/" not in name and name.endswith(_VOCABULARIES))


def side_bytes(checkpoint: Checkpoint, name: str) -> bytes:
    return read_whole(checkpoint.side_files[name])


def side_text(checkpoint: Checkpoint, name: str) -> str:
    try:
        return side_bytes(checkpoint, name).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise refuse("damaged-file", name, f"is not UTF-8 at byte {error.start}", "Save it as UTF-8.") from None


def side_json(checkpoint: Checkpoint, name: str) -> Json:
    """The JSON object in a side file, or an empty one if there is no such file. Callers must not change it."""
    if name not in checkpoint.side_files:
        return {}
    content = side_bytes(checkpoint, name)
    if name != TOKENIZER:
        return read_json(content, name)
    weakref.finalize(checkpoint, _parse_tokenizer.cache_clear)  # parsed, Gemma's takes 200 MB
    return _parse_tokenizer(content)


@lru_cache(maxsize=1)  # it can have tens of megabytes, and a conversion asks for it up to six times
def _parse_tokenizer(content: bytes) -> Json:
    return read_json(content, TOKENIZER)
