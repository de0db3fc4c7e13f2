"""Read a checkpoint's vocabulary from tokenizer.json, or else ranks, tokenizer.model, or vocab.json and merges.txt."""

import struct
from typing import Any

from pydantic import NonNegativeInt

from quantkit.architectures.side_files import MODEL_FILE, TOKENIZER, side_bytes, side_json, side_text, vocabulary_files
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import CheckpointError
from quantkit.formats.gguf.tokenizer.bpe import pre_tokenizer_steps
from quantkit.formats.gguf.tokenizer.pre_tokenizers import PRE_BY_CLASS, matching_names
from quantkit.formats.gguf.tokenizer.ranks import TEKKEN, read_ranks, tekken_steps
from quantkit.formats.gguf.tokenizer.settings import AddedEntry, TokenizerSettings, checked_vocab
from quantkit.formats.gguf.tokenizer.spm import normalizer_steps
from quantkit.formats.gguf.tokenizer.vocabulary import MATCHED_WHOLE, AddedToken, Merge, Tokenizer, TokenType
from quantkit.io.containers.sentencepiece import PIECE, read_fields
from quantkit.io.json_files import parse_config

_NEEDS_BPE = "GGUF output needs byte-level BPE or SentencePiece BPE; choose another format."
_SAVE_AS_JSON = "Load the tokenizer in transformers and call save_pretrained, which writes tokenizer.json."

# Protobuf field numbers of tokenizer.model, one line for each message. Its piece types are numbered as in GGUF.
_TRAINER, _NORMALIZER = 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_ROLE_IDS = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2), "pad": (43, -1)}  # the field and its default
_CHARACTER_MAP, _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES = 2, 3, 4
_ALGORITHMS = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}


class _NumberedEntry(AddedEntry):
    id: NonNegativeInt


def read_tokenizer(checkpoint: Checkpoint, settings: TokenizerSettings, warnings: list[str]) -> Tokenizer | None:
    files = checkpoint.side_files.keys()
    if TOKENIZER in files:
        source = _from_json(side_json(checkpoint, TOKENIZER))
        return _with_tekken_regex(source, side_json(checkpoint, TEKKEN), warnings) if TEKKEN in files else source
    if ranked := read_ranks(checkpoint, settings):
        return ranked
    if MODEL_FILE in files:
        return _from_model_file(side_bytes(checkpoint, MODEL_FILE))
    if files >= {"vocab.json", "merges.txt"}:
        return _from_vocab_and_merges(checkpoint, settings)
    if found := vocabulary_files(checkpoint):
        raise CheckpointError(
            f"The vocabulary is only in {found[0]}, which does not say enough about splitting and special tokens for "
            "GGUF. Add a tokenizer.json: transformers writes one in save_pretrained, or for a tiktoken encoding in "
            "convert_tiktoken_to_fast."
        )
    return None


def _with_tekken_regex(source: Tokenizer, tekken: Json, warnings: list[str]) -> Tokenizer:
    """Several of Mistral's tokenizer.json have Llama 3's regex by mistake. vLLM and SGLang read tekken.json."""
    is_byte_level = any(step["type"] == "ByteLevel" for step in source.pre_tokenizers)
    if not is_byte_level or "llama-bpe" not in matching_names(source.pre_tokenizers):
        return source
    warnings.append(
        f"{TOKENIZER} has Llama 3's regex, so that of {TEKKEN} is used, which the model was trained with. "
        "transformers does the same with fix_mistral_regex=True."
    )
    return source._replace(pre_tokenizers=tekken_steps(tekken))


def _from_json(data: Json) -> Tokenizer:
    model = data.get("model")
    if not isinstance(model, dict):
        raise CheckpointError(f"{TOKENIZER} has no model. Fix or replace it.")
    kind = model.get("type") or ("BPE" if "merges" in model else "non-BPE")  # early files name no type
    affixes = [key for key in ("continuing_subword_prefix", "end_of_word_suffix") if model.get(key)]
    if kind != "BPE" or affixes:
        found = f"a BPE model with {affixes[0]} {model[affixes[0]]!r}" if kind == "BPE" else f"a {kind} model"
        raise CheckpointError(f"{TOKENIZER} holds {found}, which llama.cpp would run differently. {_NEEDS_BPE}")
    added = [
        parse_config(_NumberedEntry, entry, f"An added token of {TOKENIZER}")
        for entry in _get_list(data, "added_tokens")
    ]
    return Tokenizer(
        TOKENIZER,
        checked_vocab(model.get("vocab"), TOKENIZER),
        _parse_merges(_get_list(model, "merges"), TOKENIZER),
        [entry.with_id(entry.id) for entry in added],
        _flatten_steps(data.get("normalizer"), "normalizers"),
        _flatten_steps(data.get("pre_tokenizer"), "pretokenizers"),
        {key: value for key, value in model.items() if key not in ("vocab", "merges")},
        _parse_post_processor(_flatten_steps(data.get("post_processor"), "processors")),
    )


def _from_vocab_and_merges(checkpoint: Checkpoint, settings: TokenizerSettings) -> Tokenizer:
    if settings.tokenizer_class not in PRE_BY_CLASS:
        raise CheckpointError(
            "vocab.json and merges.txt do not say how text is split, and the tokenizer class is "
            f"{settings.tokenizer_class or 'not named'}, not {' or '.join(PRE_BY_CLASS)}. {_SAVE_AS_JSON}"
        )
    pre = PRE_BY_CLASS[settings.tokenizer_class]
    lines = [line for line in side_text(checkpoint, "merges.txt").split("\n") if line]
    return Tokenizer(
        "vocab.json",
        checked_vocab(side_json(checkpoint, "vocab.json"), "vocab.json"),
        _parse_merges([line for line in lines if not line.startswith("#version")], "merges.txt"),
        [],
        [] if pre == "gpt-2" else [{"type": "NFC"}],
        pre_tokenizer_steps(pre),
        {},
    )


def _get_list(data: Json, key: str) -> list[Any]:
    items = data.get(key) or []
    if not isinstance(items, list):
        raise CheckpointError(f"{key} in {TOKENIZER} should be a list, not {items!r:.60}. Fix or replace the file.")
    return items


def _flatten_steps(step: object, key: str) -> list[Json]:
    """Return the steps of one pipeline stage, such as the normalizer, with nested sequences flattened."""
    if step is None:
        return []
    if not isinstance(step, dict) or not isinstance(step.get("type"), str):
        raise CheckpointError(f"One of the {key} in {TOKENIZER} has no type: {step!r:.60}. Fix or replace the file.")
    if step["type"] != "Sequence":
        return [step]
    return [each for inner in _get_list(step, key) for each in _flatten_steps(inner, key)]


def _parse_merges(entries: list[Any], where: str) -> list[Merge]:
    merges = []
    for entry in entries:
        match entry.split(" ") if isinstance(entry, str) else entry:
            case [str() as left, str() as right]:
                merges.append((left, right))
            case _:
                raise CheckpointError(f"{where} has the merge {entry!r:.60}, which is not two tokens. Fix it.")
    # Keep only the last copy of a repeated merge: `tokenizers` uses its rank, and llama.cpp would use the first's.
    return list(dict.fromkeys(reversed(merges)))[::-1]


def _parse_post_processor(processors: list[Json]) -> tuple[list[int], list[int]]:
    """Return the ids added before and after a text. Given tokenizer.json, transformers ignores `add_bos_token`."""
    before: list[int] = []
    after: list[int] = []
    try:
        for step in processors:
            if step["type"] in ("BertProcessing", "RobertaProcessing"):
                before, after = [int(step["cls"][1]), *before], [*after, int(step["sep"][1])]
            elif step["type"] == "TemplateProcessing":
                sides: list[list[int]] = [[]]
                for piece in step["single"]:
                    if "Sequence" in piece:
                        sides.append([])
                    else:
                        sides[-1] += map(int, step["special_tokens"][piece["SpecialToken"]["id"]]["ids"])
                before, after = sides[0] + before, after + sides[1]
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"The post_processor of {TOKENIZER} is malformed ({error!r}). Fix it.") from None
    return before, after


def _from_model_file(data: bytes) -> Tokenizer:
    try:
        return _from_protobuf(list(read_fields(data)))
    except (ValueError, TypeError, struct.error) as error:
        raise CheckpointError(
            f"{MODEL_FILE} is not a SentencePiece model: {error}. Fetch it again, or add the model's tokenizer.json."
        ) from None


def _from_protobuf(fields: list[tuple[int, Any]]) -> Tokenizer:
    """Read the few fields of SentencePiece's model message that affect token ids."""
    pieces = [dict(read_fields(value)) for number, value in fields if number == PIECE]
    trainer, normalizer = (dict(read_fields(dict(fields).get(number, b""))) for number in (_TRAINER, _NORMALIZER))
    if not pieces or not trainer:
        raise ValueError("it has no pieces or no trainer settings")
    algorithm = _ALGORITHMS.get(trainer.get(_ALGORITHM, 1), "unknown")
    if algorithm != "BPE" or trainer.get(_SPACE_AS_SUFFIX):
        found = "BPE model with spaces at the ends of words" if algorithm == "BPE" else f"{algorithm} model"
        raise CheckpointError(f"{MODEL_FILE} holds a {found}, which llama.cpp would run differently. {_NEEDS_BPE}")
    texts = [str(piece.get(_TEXT, b""), "utf-8") for piece in pieces]
    types = [piece.get(_TYPE, TokenType.NORMAL) for piece in pieces]
    special = (TokenType.UNKNOWN, TokenType.CONTROL)
    normalizers: list[Json] = [{"type": "Precompiled"}] if normalizer.get(_CHARACTER_MAP) else []
    if normalizer.get(_REMOVE_EXTRA_SPACES, True):
        normalizers.append({"type": "remove_extra_whitespaces"})
    model: Json = {"byte_fallback": bool(trainer.get(_BYTE_FALLBACK))}
    for role, (number, default) in _ROLE_IDS.items():
        if 0 <= (id := trainer.get(number, default)) < len(texts):
            model[f"{role}_token"] = texts[id]
    return Tokenizer(
        MODEL_FILE,
        {text: id for id, text in enumerate(texts)},
        [],
        [AddedToken(id, texts[id], type in special) for id, type in enumerate(types) if type in MATCHED_WHOLE],
        normalizers + normalizer_steps(bool(normalizer.get(_DUMMY_PREFIX, True))),
        [],
        model,
        scores=[struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces],
    )
