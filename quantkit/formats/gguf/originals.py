"""Store the source's config and tokenizer files under `quantkit.*` keys, because the standard keys lose detail.

Digests of the standard keys are stored too. If another tool later edits those keys, they override the stored files.
"""

import hashlib
import re
from typing import NamedTuple

from quantkit.architectures.config import compute_dtype, model_dtype_of, with_compute_dtype
from quantkit.architectures.side_files import TOKENIZER, side_json, side_text
from quantkit.architectures.vocabulary import stop_token_ids
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.names import without_indices
from quantkit.formats.gguf.slots import Assignment
from quantkit.formats.gguf.tokenizer.outline import fill_outline, make_outline
from quantkit.io.containers.gguf import Header, Metadata, Value, pack_value
from quantkit.io.files import CONFIG, GENERATION_CONFIG
from quantkit.io.json_files import dump_json, read_json

STAND_INS = "quantkit.stand_ins"
_VERSION = 2
"""Version 1 is the same, except that it stores tokenizer.json whole, like the other files."""
_OUTLINE = "quantkit.tokenizer_outline"
_FILE_PREFIX = "quantkit.file."
_TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|generation_config|chat_template)\.json"
    r"|(config_sentence_transformers|sentence_bert_config)\.json"
    r"|(chat_template|additional_chat_templates/[\w-]+)\.jinja"
)


class Originals(NamedTuple):
    config: Json | None
    side_files: dict[str, bytes]
    float32: list[str] | None
    """The names, without layer numbers, of the tensors that were float32 in the source. None if unknown."""
    warnings: list[str]


def _digest(metadata: Metadata, prefix: str) -> Value:
    digest = hashlib.sha256()
    for key in sorted(key for key in metadata if key.startswith(prefix)):
        kind, data = metadata[key]
        texts = kind == "string" and isinstance(data, list)  # joining is many times faster than packing
        digest.update(ascii(key).encode() + pack_value(Value(kind, "\0".join(data) if texts else data)))
    return Value("string", digest.hexdigest())


def store_originals(
    checkpoint: Checkpoint, config: Json, assigned: Assignment, metadata: Metadata, provenance: Json
) -> Metadata:
    """Return the `quantkit.*` keys to add to `metadata`, which holds the standard keys."""
    config = config if compute_dtype(config) else with_compute_dtype(config, model_dtype_of(checkpoint))
    files = {CONFIG: dump_json(config).decode()}
    outline = {}
    if _has_original_tokenizer(checkpoint):
        text = dump_json(make_outline(side_json(checkpoint, TOKENIZER), metadata), indent=None).decode()
        outline = {_OUTLINE: Value("string", text)}
        for name in filter(_TOKENIZER_FILES.fullmatch, checkpoint.side_files.keys() - {TOKENIZER}):
            files[name] = _as_text(checkpoint, name)
        generation = side_json(checkpoint, GENERATION_CONFIG)
        files[GENERATION_CONFIG] = dump_json(generation | {"eos_token_id": stop_token_ids(checkpoint) or None}).decode()
    float32 = (slot.tensor for slot, weights in assigned.slots.items() if weights[0].encoding.value_dtype == "F32")
    return {
        "quantkit.version": Value("u32", _VERSION),
        "quantkit.model_digest": _digest(metadata, f"{metadata['general.architecture'].data}."),
        "quantkit.tokenizer_digest": _digest(metadata, "tokenizer."),
        "quantkit.float32": Value("string", " ".join(sorted(set(map(without_indices, float32))))),
        **{_FILE_PREFIX + name: Value("string", text) for name, text in sorted(files.items())},
        **outline,
        "quantkit.copied_head": Value("bool", assigned.copied_head),
        **({STAND_INS: Value("string", " ".join(assigned.stand_ins))} if assigned.stand_ins else {}),
        "quantkit.provenance": Value("string", dump_json(provenance, indent=None).decode()),
    }


def _has_original_tokenizer(checkpoint: Checkpoint) -> bool:
    """A tokenizer that was rebuilt from a GGUF source's standard keys is not an original."""
    source = checkpoint.native
    is_rebuilt = isinstance(source, Header) and not source.metadata.keys() & {_OUTLINE, _FILE_PREFIX + TOKENIZER}
    return TOKENIZER in checkpoint.side_files and not is_rebuilt


def _as_text(checkpoint: Checkpoint, name: str) -> str:
    return dump_json(side_json(checkpoint, name)).decode() if name.endswith(".json") else side_text(checkpoint, name)


def _as_bytes(value: Value) -> bytes:
    return str(value.data).encode("utf-8", "surrogateescape")


def restore_originals(metadata: Metadata, origin: str) -> Originals:
    """Return the stored config and tokenizer files, except those that later edits have made stale."""
    if (version := metadata.get("quantkit.version")) not in (Value("u32", 1), Value("u32", _VERSION)):
        warning = (
            f"{origin} was written by a later quantkit, so its config and tokenizer are rebuilt from the standard "
            "keys. Upgrade quantkit to get the originals."
        )
        return Originals(None, {}, None, [warning] if version else [])
    files = {
        key.removeprefix(_FILE_PREFIX): _as_bytes(value)
        for key, value in metadata.items()
        if key.startswith(_FILE_PREFIX)
    }
    config = read_json(files[CONFIG], f"The config in {origin}") if CONFIG in files else None
    side_files = {name: content for name, content in files.items() if _TOKENIZER_FILES.fullmatch(name)}
    warnings = []
    edited = f"The keys of {origin} were edited after it was written"
    if metadata.get("quantkit.model_digest") != _digest(metadata, f"{metadata['general.architecture'].data}."):
        config = None
        warnings.append(f"{edited}, so its config is rebuilt from them.")
    if side_files and metadata.get("quantkit.tokenizer_digest") != _digest(metadata, "tokenizer."):
        side_files = {}
        warnings.append(f"{edited}, so its tokenizer is rebuilt from them.")
    elif side_files and _OUTLINE in metadata:
        outline = read_json(_as_bytes(metadata[_OUTLINE]), f"The tokenizer in {origin}")
        side_files[TOKENIZER] = dump_json(fill_outline(outline, metadata, origin), indent=None)
    float32 = str(metadata.get("quantkit.float32", Value("string", "")).data).split()
    return Originals(config, side_files, float32, warnings)
