"""From a checkpoint's side files to the `tokenizer.*` keys."""

from typing import NamedTuple

from quantkit.architectures.config import model_type, text_config
from quantkit.architectures.side_files import TOKENIZER_CONFIG
from quantkit.architectures.stop_tokens import stop_token_ids
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.names import first_few
from quantkit.formats.gguf.tokenizer import special
from quantkit.formats.gguf.tokenizer.byte_level import export_byte_level
from quantkit.formats.gguf.tokenizer.settings import TokenizerSettings, gather_added, read_settings
from quantkit.formats.gguf.tokenizer.sources import read_tokenizer
from quantkit.formats.gguf.tokenizer.spm import export_pieces
from quantkit.formats.gguf.tokenizer.templates import export_templates
from quantkit.formats.gguf.tokenizer.vocabulary import (
    CONTROL,
    MATCHED_WHOLE,
    NORMAL,
    PREFIX,
    ROLE_SLOTS,
    UNKNOWN,
    Tokenizer,
    Tokens,
    list_tokens,
    make_distinct,
)
from quantkit.io.containers.gguf import Metadata, Value


class Exported(NamedTuple):
    metadata: Metadata
    warnings: list[str]


def export_tokenizer(checkpoint: Checkpoint, rows: int) -> Exported:
    """Every `tokenizer.*` key, for an embedding of `rows` rows."""
    settings = read_settings(checkpoint)
    if (source := read_tokenizer(checkpoint, settings)) is None:
        warning = "The source has no tokenizer, so llama.cpp will take only token ids. Copy in tokenizer.json for text."
        return Exported({PREFIX + "model": Value("string", "none")}, [warning])
    warnings: list[str] = []
    source = source._replace(added=gather_added(source, settings, warnings))
    tokens = list_tokens(source, rows)
    if left_out := first_few((token.id, token.content) for token in source.added if token.id >= rows):
        warnings.append(f"These added tokens are left out, as the embedding has only {rows:,} rows: {left_out}.")
    source = source._replace(added=[token for token in source.added if token.id < rows])

    is_byte_level = any(step["type"] == "ByteLevel" for step in source.pre_tokenizers)
    if is_byte_level:
        keys = export_byte_level(source, settings, tokens, warnings)
    else:
        keys = export_pieces(source, settings, model_type(checkpoint.config), tokens, warnings)
    make_distinct(tokens, source.vocab, warnings)

    ids = tokens.ids()
    slots = _named_slots(checkpoint, source, settings, ids)
    if not is_byte_level and "unknown" in slots and tokens.types[slots["unknown"]] == CONTROL:
        tokens.types[slots["unknown"]] = UNKNOWN
    keys |= _add_around_text(source, settings, slots, rows, warnings)
    markers = {*special.made_control(ids, slots), *(token.id for token in source.added)}
    _add_stops(stop_token_ids(checkpoint, {tokens.texts[id]: id for id in markers}), ids, slots, warnings)
    keys |= {"tokens": Value("string", tokens.texts), "token_type": Value("i32", tokens.types)}
    keys |= {f"{slot}_token_id": Value("u32", slots[slot]) for slot in special.SLOTS if slot in slots}
    metadata = {PREFIX + key: value for key, value in keys.items()}
    metadata |= _matching(source, tokens, ids, slots, warnings)
    return Exported(metadata | export_templates(checkpoint, warnings), warnings)


def _named_slots(
    checkpoint: Checkpoint, source: Tokenizer, settings: TokenizerSettings, ids: dict[str, int]
) -> dict[str, int]:
    """The tokenizer's choice for each role, or else the model config's."""
    slots = {}
    config = text_config(checkpoint.config)
    for role, slot in ROLE_SLOTS.items():
        texts = (settings.names.get(role), source.model.get(f"{role}_token"), settings.default_names.get(role))
        stated = config.get(f"{role}_token_id")
        candidates = [ids.get(text) for text in texts if isinstance(text, str)]
        candidates += stated if isinstance(stated, list) else [stated]
        if usable := [id for id in candidates if type(id) is int and 0 <= id < len(ids)]:
            slots[slot] = usable[0]
    return slots


def _add_around_text(
    source: Tokenizer, settings: TokenizerSettings, slots: dict[str, int], rows: int, warnings: list[str]
) -> Metadata:
    """`add_bos_token` and `add_eos_token`. The token that is really added takes the slot."""
    options = settings.options
    if source.template is None:
        add_bos = source.scores is not None if options.add_bos_token is None else options.add_bos_token
        flags = {"bos": add_bos and "bos" in slots, "eos": options.add_eos_token and "eos" in slots}
        return {f"add_{slot}_token": Value("bool", flag) for slot, flag in flags.items()}
    keys = {}
    declared = (options.add_bos_token, options.add_eos_token)
    for slot, around, wanted in zip(("bos", "eos"), source.template, declared, strict=True):
        if adds := bool(around) and 0 <= around[0] < rows:
            slots[slot] = around[0]
        if missed := around[adds:]:
            warnings.append(
                f"llama.cpp adds one {slot.upper()} at most, and not the tokenizer's ids {first_few(missed)}."
            )
        if wanted and not around:
            warnings.append(
                f"{TOKENIZER_CONFIG} sets add_{slot}_token, but {source.file} adds no such token and transformers "
                f"follows that. So does this file; if the model needs {slot.upper()}, add it to the post_processor."
            )
        keys[f"add_{slot}_token"] = Value("bool", adds)
    return keys


def _add_stops(stops: list[int], ids: dict[str, int], slots: dict[str, int], warnings: list[str]) -> None:
    usable = [id for id in stops if id < len(ids)]
    if "eos" in slots or usable:
        slots |= special.stop_slots(ids, slots["eos"] if "eos" in slots else usable[0], usable)
        slots.setdefault("bos", slots["eos"])  # llama.cpp would otherwise take an ordinary token
    else:
        warnings.append(
            "The source names no EOS token, so llama.cpp will end generation at an ordinary one (id 11, or 2 for "
            f"SentencePiece). Set eos_token in {TOKENIZER_CONFIG}."
        )
    if missed := sorted(set(stops) - special.ends_generation(ids, slots)):
        warnings.append(
            f"The stop tokens with ids {', '.join(map(str, missed))} cannot end generation in llama.cpp, which takes "
            "three ids from the vocabulary and knows the rest by their text. Pass their texts as stop strings."
        )


def _matching(
    source: Tokenizer, tokens: Tokens, ids: dict[str, int], slots: dict[str, int], warnings: list[str]
) -> Metadata:
    """Compares how the two sides match added tokens, and asks for Phi-3's behaviour where that comes closer."""
    forced = [id for id in sorted(special.made_control(ids, slots)) if tokens.types[id] == NORMAL]
    if found := first_few(tokens.texts[id] for id in forced):
        warnings.append(f"llama.cpp treats the ordinary tokens {found} as special, and matches their text whole.")
    wanted = {tokens.texts[token.id] for token in source.added if token.rstrip}
    offered = special.stripping_as_phi3({*tokens.of_type(*MATCHED_WHOLE), *(tokens.texts[id] for id in forced)}, ids)
    strips = len(wanted ^ offered) < len(wanted)
    differing = {
        "rstrip": sorted(wanted ^ offered if strips else wanted),
        "lstrip": [token.content for token in source.added if token.lstrip],
        "single_word": [token.content for token in source.added if token.single_word],
    }
    for option, texts in differing.items():
        if texts:
            warnings.append(
                f"llama.cpp cannot follow the {option} setting of {first_few(texts)}, so ids near them differ."
            )
    return {special.STRIPS_KEY: Value("bool", True)} if strips else {}
