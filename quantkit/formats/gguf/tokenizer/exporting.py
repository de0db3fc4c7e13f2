"""Export a checkpoint's tokenizer files as `tokenizer.*` keys, and warn where llama.cpp would give other ids."""

from typing import NamedTuple

from quantkit.architectures.config import model_type, text_config
from quantkit.architectures.side_files import TOKENIZER_CONFIG, side_json
from quantkit.architectures.vocabulary import stop_token_ids
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.names import first_few
from quantkit.formats.gguf.tokenizer import special
from quantkit.formats.gguf.tokenizer.bpe import export_bpe
from quantkit.formats.gguf.tokenizer.settings import TokenizerSettings, collect_added_tokens, read_settings
from quantkit.formats.gguf.tokenizer.sources import read_tokenizer
from quantkit.formats.gguf.tokenizer.spm import export_spm
from quantkit.formats.gguf.tokenizer.templates import export_templates
from quantkit.formats.gguf.tokenizer.vocabulary import (
    MATCHED_WHOLE,
    PREFIX,
    Tokenizer,
    TokenizerMismatch,
    Tokens,
    TokenType,
)
from quantkit.io.containers.gguf import Metadata, Value
from quantkit.io.files import GENERATION_CONFIG
from quantkit.io.json_files import Config, parse_config


class Exported(NamedTuple):
    metadata: Metadata
    warnings: list[str]


class _Suppressed(Config):
    suppress_tokens: tuple[int, ...] = ()


def export_tokenizer(checkpoint: Checkpoint, rows: int) -> Exported:
    """Build every `tokenizer.*` key, for a model whose embedding has `rows` rows."""
    settings = read_settings(checkpoint)
    warnings: list[str] = []
    if (source := read_tokenizer(checkpoint, settings, warnings)) is None:
        warning = "The source has no tokenizer, so llama.cpp will take only token ids. Copy in tokenizer.json for text."
        return Exported({PREFIX + "model": Value("string", "none")}, [warning])
    source = source._replace(added=collect_added_tokens(source, settings, warnings))
    tokens = Tokens.from_source(source, rows)
    if left_out := first_few((token.id, token.content) for token in source.added if token.id >= rows):
        warnings.append(f"These added tokens are left out, as the embedding has only {rows:,} rows: {left_out}.")
    source = source._replace(added=[token for token in source.added if token.id < rows])

    if is_byte_level := any(step["type"] == "ByteLevel" for step in source.pre_tokenizers):
        keys = export_bpe(source, settings, tokens, warnings)
    else:
        keys = export_spm(source, settings, model_type(checkpoint.config), tokens, warnings)
    tokens.replace_invalid(source.vocab, warnings)

    ids = tokens.ids()
    special_ids = _read_special_ids(checkpoint, source, settings, ids)
    if not is_byte_level and "unknown" in special_ids and tokens.types[special_ids["unknown"]] == TokenType.CONTROL:
        tokens.types[special_ids["unknown"]] = TokenType.UNKNOWN
    for id in (ids[text] for text in special.PRINTED_TEXTS if text in ids):
        if tokens.types[id] == TokenType.CONTROL:
            tokens.types[id] = TokenType.USER_DEFINED
    keys |= _decoding_keys(checkpoint, settings, rows)
    keys |= _add_bos_eos_keys(source, settings, special_ids, rows, warnings)
    candidates = special.forced_control_ids(ids, special_ids) | {token.id for token in source.added}
    _add_stop_ids(stop_token_ids(checkpoint, {tokens.texts[id]: id for id in candidates}), ids, special_ids, warnings)
    keys |= {"tokens": Value("string", tokens.texts), "token_type": Value("i32", tokens.types)}
    metadata = {PREFIX + key: value for key, value in keys.items()}
    metadata |= {special.id_key(role): Value("u32", special_ids[role]) for role in special.ROLES if role in special_ids}
    metadata |= _check_token_matching(source, tokens, ids, special_ids, warnings)
    return Exported(metadata | export_templates(checkpoint, warnings), warnings)


def _decoding_keys(checkpoint: Checkpoint, settings: TokenizerSettings, rows: int) -> Metadata:
    """Return `clean_spaces`, without which llama.cpp may drop spaces before punctuation, and `suppress_tokens`."""
    options = settings.options
    cleans = options.clean_up_tokenization_spaces and options.cleans_up_bpe
    listed = parse_config(_Suppressed, side_json(checkpoint, GENERATION_CONFIG), GENERATION_CONFIG).suppress_tokens
    suppressed = [id for id in listed if 0 <= id < rows]
    return {"clean_spaces": Value("bool", cleans)} | (
        {"suppress_tokens": Value("i32", suppressed)} if suppressed else {}
    )


def _read_special_ids(
    checkpoint: Checkpoint, source: Tokenizer, settings: TokenizerSettings, ids: dict[str, int]
) -> dict[str, int]:
    """Return the token id for each role, such as "bos": from the tokenizer files, or else from config.json."""
    special_ids = {}
    config = text_config(checkpoint.config)
    for hf_role, role in special.HF_TO_GGUF_ROLE.items():
        key = f"{hf_role}_token"
        texts = settings.role_texts.get(hf_role), source.model.get(key), settings.default_texts.get(hf_role)
        stated = config.get(f"{key}_id")
        candidates = [ids.get(text) for text in texts if isinstance(text, str)]
        candidates += stated if isinstance(stated, list) else [stated]
        if usable := [id for id in candidates if type(id) is int and 0 <= id < len(ids)]:
            special_ids[role] = usable[0]
    return special_ids


def _add_bos_eos_keys(
    source: Tokenizer, settings: TokenizerSettings, special_ids: dict[str, int], rows: int, warnings: list[str]
) -> Metadata:
    """Return `add_bos_token` and `add_eos_token`. A token that the post-processor adds becomes the BOS or EOS."""
    options = settings.options
    if source.template is None:
        add_bos = source.scores is not None if options.add_bos_token is None else options.add_bos_token
        flags = {"bos": add_bos and "bos" in special_ids, "eos": options.add_eos_token and "eos" in special_ids}
        return {f"add_{role}_token": Value("bool", flag) for role, flag in flags.items()}
    keys = {}
    declared = (options.add_bos_token, options.add_eos_token)
    for role, added_ids, wanted in zip(("bos", "eos"), source.template, declared, strict=True):
        if adds := bool(added_ids) and 0 <= added_ids[0] < rows:
            special_ids[role] = added_ids[0]
        if missed := added_ids[adds:]:
            message = f"llama.cpp adds one {role.upper()} at most, so it omits the ids {first_few(missed)}."
            warnings.append(TokenizerMismatch(message))
        if wanted and not added_ids:
            warnings.append(
                f"{TOKENIZER_CONFIG} sets add_{role}_token, but {source.file} adds no such token, so neither "
                f"transformers nor this file does. If the model needs {role.upper()}, add it to the post_processor."
            )
        keys[f"add_{role}_token"] = Value("bool", adds)
    return keys


def _add_stop_ids(stops: list[int], ids: dict[str, int], special_ids: dict[str, int], warnings: list[str]) -> None:
    usable = [id for id in stops if id < len(ids)]
    if "eos" in special_ids or usable:
        eos = special_ids["eos"] if "eos" in special_ids else usable[0]
        special_ids |= special.assign_stop_roles(ids, eos, usable)
        special_ids.setdefault("bos", special_ids["eos"])  # llama.cpp would default to an ordinary token
    else:
        message = (
            "The source names no EOS token, so llama.cpp will end generation at an ordinary one (id 11, or 2 for "
            f"SentencePiece). Set eos_token in {TOKENIZER_CONFIG}."
        )
        warnings.append(TokenizerMismatch(message))
    if missed := sorted(set(stops) - special.eog_ids(ids, special_ids)):
        warnings.append(
            f"The stop tokens with ids {', '.join(map(str, missed))} cannot end generation in llama.cpp, which takes "
            "three ids from the vocabulary and knows the rest by their text. Pass their texts as stop strings."
        )


def _check_token_matching(
    source: Tokenizer, tokens: Tokens, ids: dict[str, int], special_ids: dict[str, int], warnings: list[str]
) -> Metadata:
    """Warn where llama.cpp matches added tokens unlike transformers. Ask for Phi-3's rstrip if that is closer."""
    forced = [id for id in sorted(special.forced_control_ids(ids, special_ids)) if tokens.types[id] == TokenType.NORMAL]
    if found := first_few(tokens.texts[id] for id in forced):
        warnings.append(f"llama.cpp treats the ordinary tokens {found} as special, and matches their text whole.")
    wanted = {tokens.texts[token.id] for token in source.added if token.rstrip}
    as_phi3 = special.phi3_rstrip_tokens({*tokens.of_type(*MATCHED_WHOLE), *(tokens.texts[id] for id in forced)}, ids)
    strips = len(wanted ^ as_phi3) < len(wanted)
    differing = {
        "rstrip": sorted(wanted ^ as_phi3 if strips else wanted),
        "lstrip": [token.content for token in source.added if token.lstrip],
        "single_word": [token.content for token in source.added if token.single_word],
    }
    for option, texts in differing.items():
        if texts:
            warnings.append(f"llama.cpp cannot follow the {option} setting of {first_few(texts)}: nearby ids differ.")
    return {special.RSTRIP_KEY: Value("bool", True)} if strips else {}
