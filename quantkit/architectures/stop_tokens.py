"""The token ids that end generation."""

from collections.abc import Mapping
from functools import partial

from quantkit.architectures.config import text_config
from quantkit.checkpoint import Checkpoint, Json
from quantkit.inventory import CONFIG, GENERATION_CONFIG
from quantkit.jsonfiles import Config, parse_config, side_json

# A chat model often names only its end of turn as EOS, and still ends raw text with another of these.
_MARKERS = frozenset(
    """
    <|eot_id|> <|eom_id|> <|im_end|> <|end|> <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance>
    </s> <eos> <EOT> _<EOT> [EOT] [EOS] <|return|> <|call|> <|calls|> <|flush|> <turn|> <|tool_response>
    <｜end▁of▁sentence｜>
    """.split()  # noqa: SIM905
)


class _Eos(Config):
    eos_token_id: int | tuple[int | None, ...] = ()


def stop_token_ids(checkpoint: Checkpoint, vocabulary: Mapping[str, int] | None = None) -> list[int]:
    """The EOS ids of the config, the generation config and the tokenizer, and every end marker in the vocabulary.

    That is read from the tokenizer's JSON files, unless a loaded tokenizer gives its `vocabulary`.
    """
    side_file = partial(side_json, checkpoint)
    ids: set[int] = set()
    for name, config in (
        (CONFIG, checkpoint.config),
        (CONFIG, text_config(checkpoint.config)),
        (GENERATION_CONFIG, side_file(GENERATION_CONFIG)),
    ):
        eos = parse_config(_Eos, config, name).eos_token_id
        ids.update(id for id in ([eos] if isinstance(eos, int) else eos) if id is not None and id >= 0)

    tokenizer_config, tokenizer = side_file("tokenizer_config.json"), side_file("tokenizer.json")
    added = _added_tokens(tokenizer_config) | _added_tokens(tokenizer)
    tokens = vocabulary
    if tokens is None:
        base = _base_tokens(tokenizer) if tokenizer else side_file("vocab.json")
        tokens = base | side_file("added_tokens.json") | {text: int(token["id"]) for text, token in added.items()}
    texts = set(_MARKERS)
    if tokens.keys() & {"<|call|>", "<|calls|>"} and tokens.keys() & {"<|return|>", "<|flush|>"}:
        texts.remove("<|end|>")  # there it only closes one message of a turn
    if "<|tool_response>" in tokens or "</s>" not in added or added["</s>"].get("special") is False:
        texts.remove("</s>")  # there it is an HTML tag
    for config in (tokenizer_config, side_file("special_tokens_map.json")):
        if token := config.get("eos_token"):
            texts.add(str(token.get("content") if isinstance(token, dict) else token))
    return sorted(ids.union(tokens[text] for text in texts & tokens.keys() if isinstance(tokens[text], int)))


def _base_tokens(tokenizer: Json) -> Json:
    """Text to id. BPE stores that mapping, and Unigram a list of pieces with their scores."""
    model = tokenizer.get("model")
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    if isinstance(vocabulary, list):
        return {str(piece[0]): id for id, piece in enumerate(vocabulary) if isinstance(piece, list) and piece}
    return vocabulary if isinstance(vocabulary, dict) else {}


def _added_tokens(config: Json) -> dict[str, Json]:
    """By their text, from tokenizer_config.json or from tokenizer.json."""
    by_id, listed = config.get("added_tokens_decoder"), config.get("added_tokens")
    if isinstance(by_id, dict):
        listed = [{**token, "id": id} for id, token in by_id.items() if isinstance(token, dict)]
    return {
        str(token.get("content")): token
        for token in (listed if isinstance(listed, list) else [])
        if isinstance(token, dict) and str(token.get("id")).isdecimal()
    }
