"""Read vocabularies in tiktoken's form, which lists each token's bytes by rank and has no merges.

Kimi and Hunyuan keep their regex and special tokens in remote code, which is never run. Mistral's are in tekken.json.
"""

from base64 import b64decode
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import NonNegativeInt

from quantkit.architectures.side_files import side_json, side_text
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import CheckpointError
from quantkit.formats.gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS, split_steps
from quantkit.formats.gguf.tokenizer.settings import TokenizerSettings
from quantkit.formats.gguf.tokenizer.vocabulary import AddedToken, Tokenizer, merge_finder
from quantkit.io.json_files import Config, parse_config

TEKKEN = "tekken.json"
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_ALPHABET = {byte: 0x100 + at for at, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))}


class _RemoteClass(NamedTuple):
    file: str
    module: str
    pre: str
    special: tuple[str, ...] = ()
    """The special tokens that the code puts after the vocabulary. Without any, tokenizer_config.json lists them."""
    normalizers: tuple[Json, ...] = ()


_HUNYUAN_SPECIAL = ("endoftext", "startoftext", "bos", "eos", "pad", *(f"extra_{number}" for number in range(205)))
_REMOTE_CLASSES = {
    "TikTokenTokenizer": _RemoteClass("tiktoken.model", "tokenization_kimi", "kimi-k2"),
    "HYTokenizer": _RemoteClass(
        "hy.tiktoken", "tokenization_hy", "qwen2", tuple(f"<|{name}|>" for name in _HUNYUAN_SPECIAL), ({"type": "NFC"},)
    ),
}


class _TekkenConfig(Config):
    pattern: str
    default_vocab_size: NonNegativeInt
    default_num_special_tokens: NonNegativeInt


class _TekkenSpecial(Config):
    rank: NonNegativeInt
    token_str: str


def read_ranks(checkpoint: Checkpoint, settings: TokenizerSettings) -> Tokenizer | None:
    """Return None unless the checkpoint has such a vocabulary, and its regex and special tokens are known."""
    if side_json(checkpoint, TEKKEN).get("special_tokens"):  # early versions leave them to mistral-common's code
        return _from_tekken(side_json(checkpoint, TEKKEN))
    remote = _REMOTE_CLASSES.get(settings.tokenizer_class)
    if not remote or remote.file not in checkpoint.side_files:
        return None
    if remote.module not in str(side_json(checkpoint, "tokenizer_config.json").get("auto_map", remote.module)):
        return None  # another model's class of the same name
    lines = (line.split() for line in side_text(checkpoint, remote.file).splitlines() if line)
    tokenizer = _from_ranks(remote.file, ((text, rank) for text, rank in lines), PRE_TOKENIZERS[remote.pre].patterns)
    first = len(tokenizer.vocab)
    last = max((token.id for token in settings.added), default=0)
    texts = remote.special or [f"<|reserved_token_{id}|>" for id in range(first, min(last, first + 1024))]
    listed = {token.id for token in settings.added}
    added = [AddedToken(id, text, special=True) for id, text in enumerate(texts, first) if id not in listed]
    return tokenizer._replace(added=added, normalizers=list(remote.normalizers), template=([], []))


def tekken_steps(data: Json) -> list[Json]:
    return split_steps(parse_config(_TekkenConfig, data.get("config"), TEKKEN).pattern)


def _from_tekken(data: Json) -> Tokenizer:
    config = parse_config(_TekkenConfig, data.get("config"), TEKKEN)
    if not isinstance(vocab := data.get("vocab"), list) or not isinstance(data["special_tokens"], list):
        raise CheckpointError(f"vocab and special_tokens in {TEKKEN} should be lists. Fetch the file again.")
    reserved = config.default_num_special_tokens
    ranks = ((each["token_bytes"], each["rank"] + reserved) for each in vocab[: config.default_vocab_size - reserved])
    tokenizer = _from_ranks(TEKKEN, ranks, (config.pattern,))
    listed = (parse_config(_TekkenSpecial, each, TEKKEN) for each in data["special_tokens"])
    texts = {id: f"<SPECIAL_{id}>" for id in range(min(reserved, len(vocab) + 1000))}
    texts |= {each.rank: each.token_str for each in listed}
    ids = {text: id for id, text in texts.items()}
    return tokenizer._replace(
        vocab=ids | tokenizer.vocab,
        added=[AddedToken(id, text, special=True) for id, text in texts.items()],
        model=tokenizer.model | {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
        template=([ids["<s>"]] if "<s>" in ids else [], []),
    )


def _from_ranks(file: str, ranks: Iterable[tuple[str, str | int]], patterns: tuple[str, ...]) -> Tokenizer:
    """`ranks` pairs each token's bytes, in base64, with its id. tiktoken joins the pair that makes the lowest id."""
    try:
        vocab = {
            b64decode(text, validate=True).decode("latin-1").translate(_BYTE_ALPHABET): int(id) for text, id in ranks
        }
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{file} does not list tokens by rank ({error!r}). Fetch it again.") from None
    if min(vocab.values(), default=-1) < 0:
        raise CheckpointError(f"{file} is empty or has a negative rank. Fetch it again.")
    cuts = merge_finder(vocab)
    merges = [merge for text in sorted(vocab, key=vocab.__getitem__) for merge in cuts(text)]
    return Tokenizer(file, vocab, merges, [], [], split_steps(*patterns), {"ignore_merges": True})
