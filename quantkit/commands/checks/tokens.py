"""Check that token ids fit the embedding, that generation will stop, and that the tokenizer does not truncate."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from quantkit.architectures.config import language_settings, text_config
from quantkit.architectures.embeddings import declares_tied, find_embedding, find_head
from quantkit.architectures.side_files import MODEL_FILE, TOKENIZER, TOKENIZER_CONFIG, side_bytes, side_json
from quantkit.architectures.vocabulary import Vocabulary, declared_eos_ids, end_of_turn_tokens, read_vocabulary
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.errors import CheckpointError, Finding
from quantkit.core.names import first_few
from quantkit.io.containers.sentencepiece import count_pieces
from quantkit.io.files import CONFIG, GENERATION_CONFIG

# Image, video and audio placeholders are replaced by features before the embedding lookup, so they need no row.
_PLACEHOLDER_KEYS = [f"{kind}_token_{word}" for kind in ("image", "video", "audio") for word in ("id", "index")]
_PLACEHOLDER = "<image_soft_token>"  # Gemma 3's text models keep it in their tokenizer


def check_tokens(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Run the token checks. If a side file cannot be read, report it and run the checks again without it."""
    try:
        yield from list(_check_vocabulary(checkpoint))
    except CheckpointError as error:
        subjects, files = {each.subject for each in error.findings}, checkpoint.side_files
        paths = set(map(Path, subjects))
        rest = {name: file for name, file in files.items() if name not in subjects and file not in paths}
        if len(rest) == len(files):
            raise
        yield from error.findings
        others = check_tokens(replace(checkpoint, side_files=rest))
        yield from (each for each in others if each.code != "stop-token-missing")  # the bad file may name them


def _check_vocabulary(checkpoint: Checkpoint) -> Iterator[Finding]:
    vocabulary, weights = read_vocabulary(checkpoint), checkpoint.weights
    if embedding := find_embedding(weights) or (find_head(weights) if declares_tied(checkpoint.config) else None):
        yield from _check_token_range(checkpoint, vocabulary, embedding)
        yield from _check_stop_tokens(checkpoint, vocabulary)
    if vocabulary.truncation:
        yield Finding(
            "tokenizer-truncates",
            TOKENIZER,
            f"{TOKENIZER} has truncation left on ({vocabulary.truncation!s:.100}), so servers that load it as it is "
            "silently cut long prompts.",
            'Set "truncation" to null.',
            "warning",
        )


def _check_token_range(checkpoint: Checkpoint, vocabulary: Vocabulary, embedding: Weight) -> Iterator[Finding]:
    config, rows = text_config(checkpoint.config), embedding.shape[0]
    found = {file: list(ids) for file, ids in declared_eos_ids(checkpoint).items()}
    for file, settings in ((CONFIG, config), (GENERATION_CONFIG, side_json(checkpoint, GENERATION_CONFIG))):
        found[file] += [id for key in ("bos_token_id", "pad_token_id") if type(id := settings.get(key)) is int]
    if max(vocabulary.ids.values(), default=0) >= rows:
        exempt = [vocabulary.ids.get(_PLACEHOLDER), *map(config.get, _PLACEHOLDER_KEYS)]
        file = TOKENIZER if TOKENIZER in checkpoint.side_files else "The tokenizer"
        found[file] = [id for id in vocabulary.ids.values() if id >= rows and id not in exempt]
    if MODEL_FILE in checkpoint.side_files and TOKENIZER not in checkpoint.side_files:
        found[MODEL_FILE] = list(range(rows, count_pieces(side_bytes(checkpoint, MODEL_FILE)) or 0))
    for file, ids in found.items():
        if beyond := sorted({id for id in ids if id >= rows}):
            message = f"{file} has token ids beyond the {rows:,} rows of the embedding {embedding.name}"
            remedy = "Use the files that the model was trained with, or resize the embedding."
            yield Finding("token-out-of-range", file, f"{message}: {first_few(beyond)}.", remedy)


def _check_stop_tokens(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Iterator[Finding]:
    named = declared_eos_ids(checkpoint)
    stop_ids = {vocabulary.ids[text] for text in vocabulary.eos_texts if text in vocabulary.ids}.union(*named.values())
    remedy = f"Add it to eos_token_id in {GENERATION_CONFIG}."
    settings = language_settings(checkpoint.config)
    if not (stop_ids or vocabulary.eos_texts) and settings is checkpoint.config:
        message = "No file names a stop token, so generation may run to its length limit."
        yield Finding("stop-token-missing", GENERATION_CONFIG, message, remedy, "warning")
    turn_ends = end_of_turn_tokens(vocabulary.ids, vocabulary.added)
    if ends := {text: id for text, id in turn_ends.items() if id not in stop_ids}:
        template = _chat_templates(checkpoint)
        for text, id in ends.items():
            if text in template:
                message = f"The chat template ends turns with {text} (id {id}), which no file names as a stop token."
                yield Finding("stop-token-missing", text, message, remedy, "warning")


def _chat_templates(checkpoint: Checkpoint) -> str:
    """Return all the chat templates as one string to search."""
    found = [side_json(checkpoint, name).get("chat_template") for name in (TOKENIZER_CONFIG, "chat_template.json")]
    return str([*found, *(side_bytes(checkpoint, name) for name in checkpoint.side_files if name.endswith(".jinja"))])
