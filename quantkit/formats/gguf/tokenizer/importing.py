"""From the standard `tokenizer.*` keys to side files under which transformers gives llama.cpp's ids."""

from math import isfinite
from typing import Any, NamedTuple

from quantkit.architectures.side_files import TOKENIZER, TOKENIZER_CONFIG
from quantkit.core.checkpoint import Json
from quantkit.core.errors import refuse
from quantkit.formats.gguf.tokenizer import special
from quantkit.formats.gguf.tokenizer.byte_level import import_byte_level
from quantkit.formats.gguf.tokenizer.splits import RULES, rule_name
from quantkit.formats.gguf.tokenizer.spm import import_pieces
from quantkit.formats.gguf.tokenizer.templates import template_file
from quantkit.formats.gguf.tokenizer.vocabulary import (
    CONTROL,
    MATCHED_WHOLE,
    NORMAL,
    PREFIX,
    ROLE_SLOTS,
    UNUSED,
    USER_DEFINED,
    Added,
    Tokens,
    make_distinct,
)
from quantkit.io.containers.gguf import Metadata
from quantkit.io.inventory import GENERATION_CONFIG
from quantkit.io.json_files import dump_json

_INTEGERS = ("u32", "i32", "u64", "i64", "u16", "i16", "u8", "i8")
_AGAIN = "Convert or fetch the file again."
_REALS = ("f32", "f64")
_DEFAULT_SLOTS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_IMPOSED_RULES = {"qwen2": "qwen2", "qwen35": "qwen35", "qwen35moe": "qwen35"}
"""Architectures for which AutoTokenizer takes its own class, and so its own split, whatever the files say."""


class Imported(NamedTuple):
    side_files: dict[str, bytes]
    token_ids: dict[str, int | list[int]]
    """For config.json."""
    warnings: list[str]


def _get(metadata: Metadata, key: str, kinds: tuple[str, ...], default: Any = None, array: bool = False) -> Any:
    if key not in metadata:
        return default
    kind, data = metadata[key]
    if kind not in kinds or isinstance(data, list) != array:
        found, expected = (("an array of " if each else "") for each in (isinstance(data, list), array))
        raise refuse("invalid-config", key, f"is {found}{kind}, not {expected}{kinds[0]}", _AGAIN)
    return data


def _per_token(metadata: Metadata, key: str, kinds: tuple[str, ...], count: int, default: float) -> list[Any]:
    values = list(_get(metadata, PREFIX + key, kinds, [default] * count, array=True))
    if len(values) != count:
        raise refuse("invalid-config", PREFIX + key, f"has {len(values):,} entries for {count:,} tokens", _AGAIN)
    return values


def import_tokenizer(metadata: Metadata) -> Imported:
    warnings: list[str] = []
    model = _get(metadata, PREFIX + "model", ("string",), "none")
    pre = _get(metadata, PREFIX + "pre", ("string",)) or "default"
    rule = rule_name(pre) if model == "gpt2" else None
    texts = list(_get(metadata, PREFIX + "tokens", ("string",), [], array=True))
    tokens = Tokens(texts, _per_token(metadata, "token_type", _INTEGERS, len(texts), NORMAL))
    make_distinct(tokens, {}, warnings)
    ids = tokens.ids()
    slots = _slots(metadata, model, len(texts), warnings)
    stops = sorted(special.ends_generation(ids, slots), key=lambda id: (id != slots.get("eos"), id))
    token_ids: dict[str, int | list[int]] = {
        f"{role}_token_id": slots[ROLE_SLOTS[role]] for role in ("bos", "pad") if ROLE_SLOTS[role] in slots
    }
    if stops:
        token_ids["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    generation = token_ids | _sampling(metadata)
    files = {GENERATION_CONFIG: dump_json(generation)} if generation else {}

    if model == "llama" or rule:
        if not texts:
            raise refuse("invalid-config", f"{PREFIX}tokens", "is missing or empty", _AGAIN)
        files |= _tokenizer_files(metadata, rule, tokens, ids, slots, warnings)
    else:
        found = f"the split rule {pre!r}" if model == "gpt2" else f"a tokenizer of the kind {model!r}"
        found = "no tokenizer" if model in ("none", "no_vocab") else f"{found}, which quantkit cannot rebuild"
        warnings.append(f"The file has {found}. To work with text, copy in the original model's tokenizer files.")
    return Imported(files, token_ids, warnings)


def _slots(metadata: Metadata, model: str, count: int, warnings: list[str]) -> dict[str, int]:
    """The special ids, with llama.cpp's defaults for those that are absent or out of range."""
    slots = {slot: id for slot, id in _DEFAULT_SLOTS.get(model, {}).items() if id < count}
    for slot in special.SLOTS:
        id = _get(metadata, key := f"{PREFIX}{slot}_token_id", _INTEGERS)
        if id is not None and 0 <= id < count:
            slots[slot] = id
        elif id is not None and count:
            warnings.append(f"{key} is ignored, as in llama.cpp: it is {id}, and there are {count:,} tokens.")
        elif model == "gpt2" and slot == "eos":
            warnings.append(f"{key} is missing, so generation ends at id 11, as in llama.cpp.")
    return slots


def _sampling(metadata: Metadata) -> Json:
    values: Json = {}
    for key, name in _SAMPLING.items():
        value = _get(metadata, f"general.sampling.{key}", _REALS + _INTEGERS)
        if value is not None and isfinite(value):
            values[name] = float(f"{value:.7g}")  # the decimal that the float32 was rounded from
    if (top_k := _get(metadata, "general.sampling.top_k", _INTEGERS)) is not None:
        values["top_k"] = max(top_k, 0)
    if values.get("temperature", 1) <= 0:  # greedy, under which transformers rejects sampling settings
        values = {name: value for name, value in values.items() if name == "repetition_penalty"}
    return values | ({"do_sample": True} if values.keys() - {"repetition_penalty"} else {})


def _tokenizer_files(
    metadata: Metadata,
    rule: str | None,
    tokens: Tokens,
    ids: dict[str, int],
    slots: dict[str, int],
    warnings: list[str],
) -> dict[str, bytes]:
    """`rule` is None for SentencePiece."""
    added = _added_tokens(metadata, tokens, ids, slots)
    vocab, in_use = dict(ids), set(slots.values())
    for id in reversed(range(len(ids))):
        if tokens.types[id] != UNUSED or not tokens.texts[id].startswith("[PAD") or id in in_use:
            break
        vocab.popitem()
    add_bos = _get(metadata, PREFIX + "add_bos_token", ("bool",), rule is None or RULES[rule].ignore_merges)
    add_eos = _get(metadata, PREFIX + "add_eos_token", ("bool",), False)
    around = {slot: slots[slot] for slot, add in (("bos", add_bos), ("eos", add_eos)) if add and slot in slots}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [token._asdict() for token in added],
        "post_processor": _post_processor(around, tokens.texts),
        **_pipeline(metadata, rule, tokens, vocab, warnings),
    }
    # Naming a token makes transformers match its text whole, which llama.cpp does only for some types.
    matched = {token.id for token in added}
    names = {role: slots.get(slot, -1) for role, slot in ROLE_SLOTS.items()}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would replace the pipeline
        **{f"{role}_token": tokens.texts[id] if id in matched else None for role, id in names.items()},
        "add_bos_token": "bos" in around,
        "add_eos_token": "eos" in around,
        "clean_up_tokenization_spaces": False,
    }
    files = {TOKENIZER: dump_json(tokenizer, indent=None), TOKENIZER_CONFIG: dump_json(config)}
    for key in metadata:
        if file := template_file(key):
            files[file] = _get(metadata, key, ("string",)).encode(errors="replace")
    return files


def _pipeline(metadata: Metadata, rule: str | None, tokens: Tokens, vocab: dict[str, int], warnings: list[str]) -> Json:
    architecture = _get(metadata, "general.architecture", ("string",), "")
    if (imposed := _IMPOSED_RULES.get(architecture, rule)) != rule:
        warnings.append(
            f"AutoTokenizer splits text by the {imposed} rule for every {architecture} model, and this file uses "
            f"{rule or 'SentencePiece'}. Load the tokenizer with PreTrainedTokenizerFast to get llama.cpp's ids."
        )
    if rule is None:
        scores = _per_token(metadata, "scores", _REALS + _INTEGERS, len(tokens.texts), 0.0)
        add_space_prefix = _get(metadata, PREFIX + "add_space_prefix", ("bool",), True)
        return import_pieces(tokens, scores, add_space_prefix, vocab, warnings)
    if rule == "default":
        warnings.append(
            f"{PREFIX}pre names no split rule. The tokenizer uses llama.cpp's default, which the model was probably "
            "not trained with; copy in the original model's tokenizer files."
        )
    if (merges := _get(metadata, PREFIX + "merges", ("string",), array=True)) is None:
        raise refuse("invalid-config", f"{PREFIX}merges", "is missing, and BPE needs it", _AGAIN)
    return import_byte_level(rule, merges, vocab, warnings)


def _added_tokens(metadata: Metadata, tokens: Tokens, ids: dict[str, int], slots: dict[str, int]) -> list[Added]:
    types = {id: type for id, type in enumerate(tokens.types) if type in MATCHED_WHOLE and tokens.texts[id]}
    types |= dict.fromkeys(special.made_control(ids, slots), CONTROL)
    stripping = set()
    if special.is_phi3(_get(metadata, "general.name", ("string",), "")):
        stripping = special.stripping_as_phi3({tokens.texts[id] for id in types}, ids)
    return [
        Added(id, tokens.texts[id], special=type != USER_DEFINED, rstrip=tokens.texts[id] in stripping)
        for id, type in sorted(types.items())
    ]


def _post_processor(around: dict[str, int], texts: list[str]) -> Json:
    def sequence(name: str, type_id: int) -> list[Json]:
        bos, eos = (
            [{"SpecialToken": {"id": texts[around[slot]], "type_id": type_id}}] if slot in around else []
            for slot in ("bos", "eos")
        )
        return [*bos, {"Sequence": {"id": name, "type_id": type_id}}, *eos]

    return {
        "type": "TemplateProcessing",
        "single": sequence("A", 0),
        "pair": sequence("A", 0) + sequence("B", 1),
        "special_tokens": {texts[id]: {"id": texts[id], "ids": [id], "tokens": [texts[id]]} for id in around.values()},
    }
