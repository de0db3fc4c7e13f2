"""Reading a checkpoint's side files: the tokenizer, the generation config and other files beside the weights."""

import weakref
from functools import lru_cache

from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import refuse
from quantkit.io.files import read_whole
from quantkit.io.json_files import read_json

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
MODEL_FILE = "tokenizer.model"
_VOCABULARIES = (TOKENIZER, "tekken.json", "vocab.json", "vocab.txt", ".model", ".tiktoken")  # name endings


def vocabulary_files(checkpoint: Checkpoint) -> list[str]:
    """Return the names of the side files that can hold a vocabulary, of any kind."""
    return sorted(filter(is_vocabulary, checkpoint.side_files))


def is_vocabulary(name: str) -> bool:
    return "/" not in name and name.endswith(_VOCABULARIES)


def side_bytes(checkpoint: Checkpoint, name: str) -> bytes:
    return read_whole(checkpoint.side_files[name])


def side_text(checkpoint: Checkpoint, name: str) -> str:
    try:
        return side_bytes(checkpoint, name).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise refuse("damaged-file", name, f"is not UTF-8 at byte {error.start}", "Save it as UTF-8.") from None


def side_json(checkpoint: Checkpoint, name: str) -> Json:
    """Return a side file's JSON object, or {} if there is no such file. The object may be cached: do not modify it."""
    if name not in checkpoint.side_files:
        return {}
    content = side_bytes(checkpoint, name)
    if name != TOKENIZER:
        return read_json(content, name)
    weakref.finalize(checkpoint, _parse_tokenizer.cache_clear)  # Gemma's tokenizer takes 200 MB once parsed
    return _parse_tokenizer(content)


@lru_cache(maxsize=1)  # the file can have tens of megabytes, and a conversion reads it up to six times
def _parse_tokenizer(content: bytes) -> Json:
    return read_json(content, TOKENIZER)


def has_own_code(checkpoint: Checkpoint) -> bool:
    """Whether the config points to modeling code, in the checkpoint or on the hub, that may replace transformers'."""
    classes = checkpoint.config.get("auto_map")
    targets = [str(each) for key, each in classes.items() if "Model" in key] if isinstance(classes, dict) else []
    return any("--" in each or f"{each.rpartition('.')[0]}.py" in checkpoint.side_files for each in targets)
