"""tokenizer_config.json and the small files beside it, with the precedence that transformers gives them."""

from typing import NamedTuple

from pydantic import NonNegativeInt

from quantkit.architectures.config import model_type
from quantkit.architectures.side_files import TOKENIZER_CONFIG, side_json
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.core.names import first_few
from quantkit.formats.gguf.tokenizer.vocabulary import Added, Tokenizer
from quantkit.io.json_files import Config, parse_config

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_END_OF_TEXT = "<|endoftext|>"
_CLASSES = {  # by the start of the model type
    "gpt2": "GPT2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen": "Qwen2Tokenizer",
    "gemma": "GemmaTokenizer",
}
_DEFAULT_NAMES = {
    "GPT2Tokenizer": dict.fromkeys(("unk", "bos", "eos"), _END_OF_TEXT),
    "Qwen2Tokenizer": dict.fromkeys(("unk", "eos", "pad"), _END_OF_TEXT),
    "Qwen3_5Tokenizer": dict.fromkeys(("unk", "eos", "pad"), _END_OF_TEXT),
    "GemmaTokenizer": {role: f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
    "LlamaTokenizer": {"unk": "<unk>", "bos": "<s>", "eos": "</s>"},
}


class AddedEntry(Config):
    content: str
    special: bool = False
    normalized: bool | None = None
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    def at(self, id: int) -> Added:
        normalized = not self.special if self.normalized is None else self.normalized
        return Added(id, self.content, self.special, normalized, self.lstrip, self.rstrip, self.single_word)


class TokenizerConfig(Config):
    tokenizer_class: str = ""
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_prefix_space: bool | None = None
    legacy: bool = False
    added_tokens_decoder: dict[NonNegativeInt, AddedEntry] | None = None


class TokenizerSettings(NamedTuple):
    options: TokenizerConfig
    tokenizer_class: str
    """As declared, or else as the model type implies."""
    names: dict[str, str]
    """The text for each role, such as "bos"."""
    default_names: dict[str, str]
    """The class's texts for the roles that no file mentions."""
    special: list[str]
    """Every text that the files call a special token."""
    added: list[Added]


def token_ids(data: object, where: str) -> dict[str, int]:
    if not isinstance(data, dict):
        raise CheckpointError(f"{where} has no mapping from tokens to ids. Mend or replace it.")
    if wrong := first_few(item for item in data.items() if type(item[1]) is not int or item[1] < 0):
        raise CheckpointError(f"{where} has ids that are not whole numbers from 0 up: {wrong}. Mend or replace it.")
    return data


def _text(token: object) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""


def read_settings(checkpoint: Checkpoint) -> TokenizerSettings:
    config = side_json(checkpoint, TOKENIZER_CONFIG)
    options = parse_config(TokenizerConfig, config, TOKENIZER_CONFIG)
    if options.added_tokens_decoder is None:
        config = {**config, **side_json(checkpoint, "special_tokens_map.json")}
    names = {role: text for role in _ROLES if (text := _text(config.get(f"{role}_token")))}
    special = list(names.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(extra := config.get(key), list | dict):
            special += filter(None, map(_text, extra.values() if isinstance(extra, dict) else extra))
    if options.added_tokens_decoder is None:
        listed = token_ids(side_json(checkpoint, "added_tokens.json"), "added_tokens.json")
        added = [Added(id, text, text in special, text not in special) for text, id in listed.items()]
    else:
        added = [entry.at(id) for id, entry in options.added_tokens_decoder.items()]
    implied = next((name for start, name in _CLASSES.items() if model_type(checkpoint.config).startswith(start)), "")
    tokenizer_class = options.tokenizer_class.removesuffix("Fast") or implied
    defaults = _DEFAULT_NAMES.get(tokenizer_class, {})
    defaults = {role: text for role, text in defaults.items() if f"{role}_token" not in config}
    return TokenizerSettings(options, tokenizer_class, names, defaults, special, added)


def gather_added(source: Tokenizer, settings: TokenizerSettings, warnings: list[str]) -> list[Added]:
    """The added tokens of every file by id, then the special tokens that no file has numbered."""
    first, last = source.added, settings.added
    if settings.options.added_tokens_decoder is None and source.scores is None:
        first, last = last, first  # tokenizer.json says more about a token than added_tokens.json
    added = sorted({token.id: token for token in (*first, *last) if token.content}.values())
    ids, moved = dict(source.vocab), []
    for token in added:
        if ids.setdefault(token.content, len(ids)) != token.id and token.content not in source.vocab:
            moved.append((token.id, token.content))
    if moved and source.scores is None:
        warnings.append(
            f"The added tokens {first_few(moved)} keep these ids, as the files state them. transformers gives them "
            "others, because it numbers added tokens from the end of the vocabulary without gaps."
        )
    known = {token.content for token in added}
    end = max([*source.vocab.values(), *(token.id for token in added)], default=-1) + 1
    for text in dict.fromkeys([*settings.special, *(text for text in settings.default_names.values() if text in ids)]):
        if text not in known:
            added.append(Added(ids.get(text, end), text, special=True))
            end += text not in ids
    named = {*settings.names.values(), *settings.default_names.values()}
    return [token._replace(special=True) if token.content in named else token for token in added]
