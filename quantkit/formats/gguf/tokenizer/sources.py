"""Finds a checkpoint's vocabulary: tokenizer.json, else tokenizer.model, else vocab.json with merges.txt."""

from typing import Any

from pydantic import NonNegativeInt

from quantkit.architectures.side_files import MODEL_FILE, TOKENIZER, side_bytes, side_json, side_text, vocabulary_files
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import CheckpointError
from quantkit.formats.gguf.tokenizer.model_file import read_model_file
from quantkit.formats.gguf.tokenizer.settings import AddedEntry, TokenizerSettings, token_ids
from quantkit.formats.gguf.tokenizer.splits import CLASS_SPLITS, pre_tokenizer_steps
from quantkit.formats.gguf.tokenizer.vocabulary import Merge, Tokenizer
from quantkit.io.json_files import parse_config

_SAVE_AS_JSON = "Load the tokenizer in transformers and call save_pretrained, which writes tokenizer.json."


class _NumberedEntry(AddedEntry):
    id: NonNegativeInt


def read_tokenizer(checkpoint: Checkpoint, settings: TokenizerSettings) -> Tokenizer | None:
    files = checkpoint.side_files.keys()
    if TOKENIZER in files:
        return _from_json(side_json(checkpoint, TOKENIZER))
    if MODEL_FILE in files:
        return read_model_file(side_bytes(checkpoint, MODEL_FILE))
    if files >= {"vocab.json", "merges.txt"}:
        return _from_vocab_and_merges(checkpoint, settings)
    if found := vocabulary_files(checkpoint):
        raise CheckpointError(f"The vocabulary is only in {found[0]}, which is not enough for GGUF. {_SAVE_AS_JSON}")
    return None


def _from_json(data: Json) -> Tokenizer:
    model = data.get("model")
    if not isinstance(model, dict):
        raise CheckpointError(f"{TOKENIZER} has no model. Mend or replace it.")
    kind = model.get("type") or ("BPE" if "merges" in model else "non-BPE")  # early files name no type
    affixes = [key for key in ("continuing_subword_prefix", "end_of_word_suffix") if model.get(key)]
    if kind != "BPE" or affixes:
        found = f"a BPE model with {affixes[0]} {model[affixes[0]]!r}" if kind == "BPE" else f"a {kind} model"
        raise CheckpointError(
            f"{TOKENIZER} holds {found}, which llama.cpp would run differently. "
            "GGUF output needs byte-level BPE or SentencePiece BPE; choose another format."
        )
    added = [
        parse_config(_NumberedEntry, entry, f"An added token of {TOKENIZER}") for entry in _list(data, "added_tokens")
    ]
    return Tokenizer(
        TOKENIZER,
        token_ids(model.get("vocab"), TOKENIZER),
        _merges(_list(model, "merges"), TOKENIZER),
        [entry.at(entry.id) for entry in added],
        _steps(data.get("normalizer"), "normalizers"),
        _steps(data.get("pre_tokenizer"), "pretokenizers"),
        {key: value for key, value in model.items() if key not in ("vocab", "merges")},
        _template(_steps(data.get("post_processor"), "processors")),
    )


def _from_vocab_and_merges(checkpoint: Checkpoint, settings: TokenizerSettings) -> Tokenizer:
    if settings.tokenizer_class not in CLASS_SPLITS:
        raise CheckpointError(
            "vocab.json and merges.txt do not say how text is split, and the tokenizer class is "
            f"{settings.tokenizer_class or 'not named'}, where {' or '.join(CLASS_SPLITS)} would tell. {_SAVE_AS_JSON}"
        )
    pre = CLASS_SPLITS[settings.tokenizer_class]
    lines = [line for line in side_text(checkpoint, "merges.txt").split("\n") if line]
    return Tokenizer(
        "vocab.json",
        token_ids(side_json(checkpoint, "vocab.json"), "vocab.json"),
        _merges([line for line in lines if not line.startswith("#version")], "merges.txt"),
        [],
        [] if pre == "gpt-2" else [{"type": "NFC"}],
        pre_tokenizer_steps(pre),
        {},
    )


def _list(data: Json, key: str) -> list[Any]:
    items = data.get(key) or []
    if not isinstance(items, list):
        raise CheckpointError(f"{key} in {TOKENIZER} should be a list, not {items!r:.60}. Mend or replace the file.")
    return items


def _steps(step: object, key: str) -> list[Json]:
    """One stage of the pipeline, with its sequences flattened."""
    if step is None:
        return []
    if not isinstance(step, dict) or not isinstance(step.get("type"), str):
        raise CheckpointError(f"One of the {key} in {TOKENIZER} has no type: {step!r:.60}. Mend or replace the file.")
    if step["type"] != "Sequence":
        return [step]
    return [each for inner in _list(step, key) for each in _steps(inner, key)]


def _merges(entries: list[Any], where: str) -> list[Merge]:
    merges = []
    for entry in entries:
        match entry.split(" ") if isinstance(entry, str) else entry:
            case [str() as left, str() as right]:
                merges.append((left, right))
            case _:
                raise CheckpointError(f"{where} has the merge {entry!r:.60}, which is not two tokens. Mend it.")
    return list(dict.fromkeys(reversed(merges)))[::-1]  # of repeats, tokenizers ranks the last and llama.cpp the first


def _template(processors: list[Json]) -> tuple[list[int], list[int]]:
    """The ids around a single text. With tokenizer.json present, transformers ignores `add_bos_token`."""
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
        raise CheckpointError(f"The post_processor of {TOKENIZER} is malformed ({error!r}). Mend it.") from None
    return before, after
