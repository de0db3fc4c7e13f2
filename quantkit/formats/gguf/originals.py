"""The source's config and tokenizer files, kept under our own keys because the standard ones lose detail.

A digest of the standard keys goes with them. If another tool has edited those since, they win.
"""

import hashlib
import re
from typing import NamedTuple

from quantkit.architectures.side_files import TOKENIZER, side_json, side_text
from quantkit.architectures.stop_tokens import stop_token_ids
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.io.containers.gguf import Metadata, Value, pack_value
from quantkit.io.inventory import CONFIG, GENERATION_CONFIG
from quantkit.io.json_files import dump_json, read_json

_VERSION = 1
_FILE = "quantkit.file."
_TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|generation_config|chat_template)\.json"
    r"|(chat_template|additional_chat_templates/[\w-]+)\.jinja"
)


class Originals(NamedTuple):
    config: Json | None
    side_files: dict[str, bytes]
    float32: list[str] | None
    """The tensors, less their layer numbers, that were float32 before GGUF required it."""
    warnings: list[str]


def _digest(metadata: Metadata, prefix: str) -> Value:
    digest = hashlib.sha256()
    for key in sorted(key for key in metadata if key.startswith(prefix)):
        kind, data = metadata[key]
        texts = kind == "string" and isinstance(data, list)  # joining is many times faster than packing
        digest.update(ascii(key).encode() + pack_value(Value(kind, "\0".join(data) if texts else data)))
    return Value("string", digest.hexdigest())


def keep_originals(
    checkpoint: Checkpoint, config: Json, float32: list[str], metadata: Metadata, with_tokenizer: bool
) -> Metadata:
    """The keys to add to `metadata`, which holds the standard ones."""
    files = {CONFIG: dump_json(config).decode()}
    if with_tokenizer and TOKENIZER in checkpoint.side_files:
        for name in filter(_TOKENIZER_FILES.fullmatch, sorted(checkpoint.side_files)):
            files[name] = _as_text(checkpoint, name)
        generation = side_json(checkpoint, GENERATION_CONFIG)
        files[GENERATION_CONFIG] = dump_json(generation | {"eos_token_id": stop_token_ids(checkpoint) or None}).decode()
    return {
        "quantkit.version": Value("u32", _VERSION),
        "quantkit.model_digest": _digest(metadata, f"{metadata['general.architecture'].data}."),
        "quantkit.tokenizer_digest": _digest(metadata, "tokenizer."),
        "quantkit.float32": Value("string", " ".join(float32)),
        **{_FILE + name: Value("string", text) for name, text in sorted(files.items())},
    }


def holds_tokenizer(metadata: Metadata) -> bool:
    return _FILE + TOKENIZER in metadata


def _as_text(checkpoint: Checkpoint, name: str) -> str:
    if not name.endswith(".json"):
        return side_text(checkpoint, name)
    return dump_json(side_json(checkpoint, name), indent=None if name == TOKENIZER else 2).decode()


def restore_originals(metadata: Metadata, origin: str) -> Originals:
    if (version := metadata.get("quantkit.version")) != Value("u32", _VERSION):
        warning = (
            f"{origin} was written by a later quantkit, so its config and tokenizer are rebuilt from the standard "
            "keys. Upgrade quantkit to get the originals."
        )
        return Originals(None, {}, None, [warning] if version else [])
    files = {
        key.removeprefix(_FILE): str(value.data).encode("utf-8", "surrogateescape")
        for key, value in metadata.items()
        if key.startswith(_FILE)
    }
    config = read_json(files[CONFIG], f"The config in {origin}") if CONFIG in files else None
    side_files = {name: content for name, content in files.items() if _TOKENIZER_FILES.fullmatch(name)}
    edited = []
    if metadata.get("quantkit.model_digest") != _digest(metadata, f"{metadata['general.architecture'].data}."):
        config = None
        edited.append("config")
    if side_files and metadata.get("quantkit.tokenizer_digest") != _digest(metadata, "tokenizer."):
        side_files = {}
        edited.append("tokenizer")
    warnings = [
        f"The keys of {origin} were edited after it was written, so its {x} is rebuilt from them." for x in edited
    ]
    return Originals(
        config, side_files, str(metadata.get("quantkit.float32", Value("string", "")).data).split(), warnings
    )
