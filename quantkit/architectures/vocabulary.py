"""A checkpoint's vocabulary, read from its tokenizer's JSON files, and the token ids that end generation."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from quantkit.architectures.config import is_number, text_config
from quantkit.architectures.side_files import TOKENIZER, TOKENIZER_CONFIG, side_json
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.io.files import CONFIG, GENERATION_CONFIG
from quantkit.io.json_files import Config, parse_config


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


# A chat model often names only its end-of-turn token as EOS, but still ends raw text with another of these tokens.
END_TEXTS = (  # end-of-turn tokens come first, as the best candidates for GGUF's `eot_token_id`
    *("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>", "<|return|>"),
    *("<|eot|>", "[e~[", "<|ifm|im_end|>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<|eom_id|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<eos>", "[EOS]", "</s>"),
)
"""The tokens that llama.cpp recognizes as stop tokens by their text. GGUF output relies on this list being exact."""
_ENDS_TURN = re.compile(r"(?i)[<\[]\|?(end_?of_?(turn|utterance)(_token)?|eot(_id)?|im_end)\|?[>\]]|<\|end\|>|<turn\|>")


class _Eos(Config):
    eos_token_id: int | tuple[int | None, ...] = ()


def end_of_turn_tokens(ids: Mapping[str, int], texts: Iterable[str]) -> dict[str, int]:
    """Return the tokens among `texts` that look like a chat's end-of-turn token, with their ids."""
    ends = {text: ids[text] for text in texts if _ENDS_TURN.fullmatch(text)}
    return {text: id for text, id in ends.items() if text != "<|end|>" or not closes_messages_only(ids)}


def closes_messages_only(ids: Mapping[str, int]) -> bool:
    """Whether `<|end|>` only closes one message of a turn, as in gpt-oss."""
    return bool(ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"})


def has_html_tags(ids: Mapping[str, int]) -> bool:
    """Whether llama.cpp takes `</s>` for an ordinary token, as in Gemma 4."""
    return "<|tool_response>" in ids or '<rfl:parameter name="' in ids


def declared_eos_ids(checkpoint: Checkpoint) -> dict[str, set[int]]:
    """Return the EOS ids in config.json and in generation_config.json, by file name."""
    named: dict[str, set[int]] = {CONFIG: set(), GENERATION_CONFIG: set()}
    for name, config in (
        (CONFIG, checkpoint.config),
        (CONFIG, text_config(checkpoint.config)),
        (GENERATION_CONFIG, side_json(checkpoint, GENERATION_CONFIG)),
    ):
        eos = parse_config(_Eos, config, name).eos_token_id
        named[name].update(id for id in ([eos] if isinstance(eos, int) else eos) if id is not None and id >= 0)
    return named


def stop_token_ids(checkpoint: Checkpoint, vocabulary: Mapping[str, int] | None = None) -> list[int]:
    """Return the EOS ids of the configs and the tokenizer, and the ids of the `END_TEXTS` in the vocabulary.

    The vocabulary is read from the tokenizer's JSON files, unless the caller passes a loaded tokenizer's.
    """
    ids, added, eos_texts, _ = read_vocabulary(checkpoint)
    tokens = ids if vocabulary is None else vocabulary
    texts = set(END_TEXTS)
    if closes_messages_only(tokens):
        texts.remove("<|end|>")
    if has_html_tags(tokens) or "</s>" not in added or added["</s>"].get("special") is False:
        texts.remove("</s>")  # in these vocabularies it is an HTML tag
    return sorted(
        {tokens[text] for text in texts | eos_texts if text in tokens}.union(*declared_eos_ids(checkpoint).values())
    )
