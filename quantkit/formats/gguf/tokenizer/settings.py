"""Read tokenizer_config.json, special_tokens_map.json and added_tokens.json, with transformers' precedence."""

from typing import NamedTuple

from pydantic import Field, NonNegativeInt

from quantkit.architectures.config import model_type
from quantkit.architectures.side_files import TOKENIZER_CONFIG, side_json
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.core.names import first_few
from quantkit.formats.gguf.tokenizer.vocabulary import AddedToken, Tokenizer
from quantkit.io.json_files import Config, parse_config

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_END_OF_TEXT = "<|endoftext|>"
_DEFAULT_CLASSES = {  # the default tokenizer class, by the prefix of `model_type`
    "gpt2": "GPT2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen": "Qwen2Tokenizer",
    "gemma": "GemmaTokenizer",
}
_DEFAULT_TEXTS = {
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

    def with_id(self, id: int) -> AddedToken:
        normalized = not self.special if self.normalized is None else self.normalized
        return AddedToken(id, self.content, self.special, normalized, self.lstrip, self.rstrip, self.single_word)


class TokenizerConfig(Config):
    tokenizer_class: str = ""
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_prefix_space: bool | None = None
    legacy: bool = False
    clean_up_tokenization_spaces: bool = False
    cleans_up_bpe: bool = Field(False, alias="clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")
    added_tokens_decoder: dict[NonNegativeInt, AddedEntry] | None = None


class TokenizerSettings(NamedTuple):
    options: TokenizerConfig
    tokenizer_class: str
    """The declared class, or else the model type's default."""
    role_texts: dict[str, str]
    """The text of the special token for each role, such as "bos"."""
    default_texts: dict[str, str]
    """The tokenizer class's default texts, for the roles that no file mentions."""
    special: list[str]
    """The text of every token that the files declare as special."""
    added: list[AddedToken]


def checked_vocab(data: object, where: str) -> dict[str, int]:
    if not isinstance(data, dict):
        raise CheckpointError(f"{where} has no mapping from tokens to ids. Fix or replace it.")
    if wrong := first_few(item for item in data.items() if type(item[1]) is not int or item[1] < 0):
        raise CheckpointError(f"{where} has ids that are not whole numbers from 0 up: {wrong}. Fix or replace it.")
    return data


def _token_text(token: object) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""


def read_settings(checkpoint: Checkpoint) -> TokenizerSettings:
    config = side_json(checkpoint, TOKENIZER_CONFIG)
    options = parse_config(TokenizerConfig, config, TOKENIZER_CONFIG)
    if options.added_tokens_decoder is None:
        config = {**config, **side_json(checkpoint, "special_tokens_map.json")}
    role_texts = {role: text for role in _ROLES if (text := _token_text(config.get(f"{role}_token")))}
    special = list(role_texts.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(extra := config.get(key), list | dict):
            special += filter(None, map(_token_text, extra.values() if isinstance(extra, dict) else extra))
    if options.added_tokens_decoder is None:
        listed = checked_vocab(side_json(checkpoint, "added_tokens.json"), "added_tokens.json")
        added = [AddedToken(id, text, text in special, text not in special) for text, id in listed.items()]
    else:
        added = [entry.with_id(id) for id, entry in options.added_tokens_decoder.items()]
    family = model_type(checkpoint.config)
    implied = next((name for prefix, name in _DEFAULT_CLASSES.items() if family.startswith(prefix)), "")
    tokenizer_class = options.tokenizer_class.removesuffix("Fast") or implied
    defaults = _DEFAULT_TEXTS.get(tokenizer_class, {})
    defaults = {role: text for role, text in defaults.items() if f"{role}_token" not in config}
    return TokenizerSettings(options, tokenizer_class, role_texts, defaults, special, added)


def collect_added_tokens(source: Tokenizer, settings: TokenizerSettings, warnings: list[str]) -> list[AddedToken]:
    """Return the added tokens of all files, sorted by id, followed by the other special tokens."""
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
            f"The added tokens {first_few(moved)} keep the ids that the files state. transformers gives them "
            "other ids, because it numbers added tokens from the end of the vocabulary without gaps."
        )
    known = {token.content for token in added}
    end = max([*source.vocab.values(), *(token.id for token in added)], default=-1) + 1
    for text in dict.fromkeys([*settings.special, *(text for text in settings.default_texts.values() if text in ids)]):
        if text not in known:
            added.append(AddedToken(ids.get(text, end), text, special=True))
            end += text not in ids
    named = {*settings.role_texts.values(), *settings.default_texts.values()}
    return [token._replace(special=True) if token.content in named else token for token in added]
