"""Reading a checkpoint's vocabulary from its tokenizer's JSON files."""

from typing import NamedTuple

from quantkit.architectures.config import is_number
from quantkit.architectures.side_files import TOKENIZER, TOKENIZER_CONFIG, side_json
from quantkit.core.checkpoint import Checkpoint, Json


class Vocabulary(NamedTuple):
    ids: dict[str, int]
    """Each token's id, by its text. The base tokens are missing if they are not in a JSON file."""
    added: dict[str, Json]
    eos_texts: set[str]
    truncation: object


def read_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    config, tokenizer = side_json(checkpoint, TOKENIZER_CONFIG), side_json(checkpoint, TOKENIZER)
    added = _added_tokens(config) | _added_tokens(tokenizer)
    base = _base_tokens(tokenizer) if tokenizer else side_json(checkpoint, "vocab.json")
    ids = base | side_json(checkpoint, "added_tokens.json") | {text: int(token["id"]) for text, token in added.items()}
    if set(map(type, ids.values())) - {int}:
        ids = {text: id for text, id in ids.items() if type(id) is int}
    named = (each.get("eos_token") for each in (config, side_json(checkpoint, "special_tokens_map.json")))
    eos_texts = {str(token.get("content") if isinstance(token, dict) else token) for token in named if token}
    return Vocabulary(ids, added, eos_texts, tokenizer.get("truncation"))


def _base_tokens(tokenizer: Json) -> Json:
    """Map each token's text to its id. BPE stores that mapping, and Unigram a list of pieces with their scores."""
    model = tokenizer.get("model")
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    if isinstance(vocabulary, list):
        return {str(piece[0]): id for id, piece in enumerate(vocabulary) if isinstance(piece, list) and piece}
    return vocabulary if isinstance(vocabulary, dict) else {}


def _added_tokens(config: Json) -> dict[str, Json]:
    """Return the added tokens of tokenizer_config.json or tokenizer.json, by their text."""
    by_id, listed = config.get("added_tokens_decoder"), config.get("added_tokens")
    if isinstance(by_id, dict):
        listed = [{**token, "id": id} for id, token in by_id.items() if isinstance(token, dict)]
    return {
        str(token.get("content")): token
        for token in (listed if isinstance(listed, list) else [])
        if isinstance(token, dict) and is_number(str(token.get("id")))
    }
