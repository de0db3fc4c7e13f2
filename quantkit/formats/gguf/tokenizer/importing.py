"""Rebuild Hugging Face tokenizer files from the `tokenizer.*` keys, so that transformers gives llama.cpp's ids."""

from math import isfinite
from typing import Any, NamedTuple

from quantkit.architectures.side_files import TOKENIZER, TOKENIZER_CONFIG
from quantkit.architectures.vocabulary import has_html_tags
from quantkit.core.checkpoint import Json
from quantkit.core.errors import refuse
from quantkit.formats.gguf.tokenizer import special
from quantkit.formats.gguf.tokenizer.bpe import PIECE_PRES, import_bpe, resolve_pre
from quantkit.formats.gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from quantkit.formats.gguf.tokenizer.spm import import_merged_pieces, import_spm
from quantkit.formats.gguf.tokenizer.templates import template_file
from quantkit.formats.gguf.tokenizer.vocabulary import MATCHED_WHOLE, PREFIX, AddedToken, Tokens, TokenType
from quantkit.io.containers.gguf import Metadata
from quantkit.io.files import GENERATION_CONFIG
from quantkit.io.json_files import dump_json

_INTEGERS = ("u32", "i32", "u64", "i64", "u16", "i16", "u8", "i8")
_REALS = ("f32", "f64")
_RECONVERT = "Convert or fetch the file again."
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_ALWAYS_BOS = ("gemma4", "granite-embed-multi-311m")
_STOPS_BY_PRE = {"flint": ("<|user|>", "<|observation|>")}
_FORCED_PRE = {"qwen2": "qwen2", "qwen35": "qwen35", "qwen35moe": "qwen35"}
"""The pre-tokenizer that AutoTokenizer uses for each of these architectures, whatever the tokenizer files say."""


class Imported(NamedTuple):
    side_files: dict[str, bytes]
    token_ids: dict[str, int | list[int]]
    """The `*_token_id` entries for config.json."""
    warnings: list[str]


def _get(metadata: Metadata, key: str, kinds: tuple[str, ...], default: Any = None, array: bool = False) -> Any:
    """Return a key's value, or `default` if the key is absent. Refuse a value whose type is not one of `kinds`."""
    if key not in metadata:
        return default
    kind, data = metadata[key]
    if kind not in kinds or isinstance(data, list) != array:
        found, expected = (("an array of " if each else "") for each in (isinstance(data, list), array))
        raise refuse("invalid-config", key, f"is {found}{kind}, not {expected}{kinds[0]}", _RECONVERT)
    return data


def _get_per_token(metadata: Metadata, key: str, kinds: tuple[str, ...], count: int, default: float) -> list[Any]:
    values = list(_get(metadata, PREFIX + key, kinds, [default] * count, array=True))
    if len(values) != count:
        raise refuse("invalid-config", PREFIX + key, f"has {len(values):,} entries for {count:,} tokens", _RECONVERT)
    return values


def import_tokenizer(metadata: Metadata) -> Imported:
    warnings: list[str] = []
    model = _get(metadata, PREFIX + "model", ("string",), "none")
    stated = _get(metadata, PREFIX + "pre", ("string",)) or "default"
    pre = resolve_pre(stated) if model == "gpt2" else "gemma4" if model == "gemma4" else None
    texts = list(_get(metadata, PREFIX + "tokens", ("string",), [], array=True))
    tokens = Tokens(texts, _get_per_token(metadata, "token_type", _INTEGERS, len(texts), TokenType.NORMAL))
    tokens.replace_invalid({}, warnings)
    ids = tokens.ids()
    special_ids = _read_special_ids(metadata, model, len(texts), warnings)
    by_pre = {ids[text] for text in _STOPS_BY_PRE.get(stated, ()) if text in ids}
    stops = sorted(special.eog_ids(ids, special_ids) | by_pre, key=lambda id: (id != special_ids.get("eos"), id))
    config_keys = {"bos": "bos_token_id", "padding": "pad_token_id"}
    token_ids: Json = {key: special_ids[role] for role, key in config_keys.items() if role in special_ids}
    if stops:
        token_ids["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    generation = token_ids | _sampling_config(metadata)
    if suppressed := _get(metadata, PREFIX + "suppress_tokens", _INTEGERS, array=True):
        generation["suppress_tokens"] = [id for id in suppressed if 0 <= id < len(texts)]
    files = {GENERATION_CONFIG: dump_json(generation)} if generation else {}

    if model == "llama" or pre in (*PRE_TOKENIZERS, *PIECE_PRES):
        if not texts:
            raise refuse("invalid-config", f"{PREFIX}tokens", "is missing or empty", _RECONVERT)
        files |= _tokenizer_files(metadata, pre, tokens, special_ids, warnings)
    else:
        found = f"the pre-tokenizer {stated!r}" if model == "gpt2" else f"a tokenizer of the kind {model!r}"
        found = "no tokenizer" if model in ("none", "no_vocab") else f"{found}, which quantkit cannot rebuild"
        warnings.append(f"The file has {found}. To work with text, copy in the original model's tokenizer files.")
    return Imported(files, token_ids, warnings)


def _read_special_ids(metadata: Metadata, model: str, count: int, warnings: list[str]) -> dict[str, int]:
    """Return the token id for each role, with llama.cpp's default where a key is absent or out of range."""
    special_ids = {role: id for role, id in _DEFAULT_IDS.get(model, {}).items() if id < count}
    for role in special.ROLES:
        id = _get(metadata, key := special.id_key(role), _INTEGERS)
        if id is not None and 0 <= id < count:
            special_ids[role] = id
        elif id is not None and count:
            warnings.append(f"{key} is ignored, as in llama.cpp: it is {id}, and there are {count:,} tokens.")
        elif model == "gpt2" and role == "eos":
            warnings.append(f"{key} is missing, so generation ends at id 11, as in llama.cpp.")
    return special_ids


def _sampling_config(metadata: Metadata) -> Json:
    values: Json = {}
    for key, name in _SAMPLING.items():
        value = _get(metadata, f"general.sampling.{key}", _REALS + _INTEGERS)
        if value is not None and isfinite(value):
            values[name] = float(f"{value:.7g}")  # recovers the decimal that was rounded to float32
    if (top_k := _get(metadata, "general.sampling.top_k", _INTEGERS)) is not None:
        values["top_k"] = max(top_k, 0)
    if values.get("temperature", 1) <= 0:  # greedy decoding, for which transformers rejects sampling settings
        values = {name: value for name, value in values.items() if name == "repetition_penalty"}
    return values | ({"do_sample": True} if values.keys() - {"repetition_penalty"} else {})


def _tokenizer_files(
    metadata: Metadata, pre: str | None, tokens: Tokens, special_ids: dict[str, int], warnings: list[str]
) -> dict[str, bytes]:
    """Build tokenizer.json, its config and the chat templates. `pre` is None for SentencePiece."""
    vocab, in_use = tokens.ids(), set(special_ids.values())
    added = _added_tokens(metadata, tokens, vocab, special_ids)
    for id in reversed(range(len(vocab))):  # drop the padding at the end of the vocabulary
        if tokens.types[id] != TokenType.UNUSED or not tokens.texts[id].startswith("[PAD") or id in in_use:
            break
        vocab.popitem()
    by_default = pre is None or (pre in PRE_TOKENIZERS and PRE_TOKENIZERS[pre].adds_bos)
    add_bos = _get(metadata, PREFIX + "add_bos_token", ("bool",), by_default) or pre in _ALWAYS_BOS
    add_eos = _get(metadata, PREFIX + "add_eos_token", ("bool",), False)
    adds = {"bos": add_bos, "eos": add_eos}
    bos_eos = {role: special_ids[role] for role in adds if adds[role] and role in special_ids}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [token._asdict() for token in added],
        "post_processor": _post_processor(bos_eos, tokens.texts),
        **_pipeline(metadata, pre, tokens, vocab, warnings),
    }
    # transformers matches the text of a named special token whole. llama.cpp does so only for some token types.
    matched = {token.id for token in added}
    role_ids = {hf_role: special_ids.get(role, -1) for hf_role, role in special.HF_TO_GGUF_ROLE.items()}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would replace the pipeline
        **{f"{role}_token": tokens.texts[id] if id in matched else None for role, id in role_ids.items()},
        "add_bos_token": "bos" in bos_eos,
        "add_eos_token": "eos" in bos_eos,
        "clean_up_tokenization_spaces": _get(metadata, PREFIX + "clean_spaces", ("bool",), False),
    }
    files = {TOKENIZER: dump_json(tokenizer, indent=None), TOKENIZER_CONFIG: dump_json(config)}
    for key in metadata:
        if file := template_file(key):
            files[file] = _get(metadata, key, ("string",)).encode(errors="replace")
    return files


def _pipeline(metadata: Metadata, pre: str | None, tokens: Tokens, vocab: dict[str, int], warnings: list[str]) -> Json:
    architecture = _get(metadata, "general.architecture", ("string",), "")
    if (forced := _FORCED_PRE.get(architecture, pre)) != pre:
        warnings.append(
            f"AutoTokenizer uses the {forced} pre-tokenizer for every {architecture} model, and this file uses "
            f"{pre or 'SentencePiece'}. Load the tokenizer with PreTrainedTokenizerFast to get llama.cpp's ids."
        )
    if pre is None:
        scores = _get_per_token(metadata, "scores", _REALS + _INTEGERS, len(tokens.texts), 0.0)
        add_space_prefix = _get(metadata, PREFIX + "add_space_prefix", ("bool",), True)
        return import_spm(tokens, scores, add_space_prefix, vocab, warnings)
    if pre == "default":
        warnings.append(
            f"{PREFIX}pre names no pre-tokenizer. llama.cpp's default is used, which the model was probably "
            "not trained with; copy in the original model's tokenizer files."
        )
    if (merges := _get(metadata, PREFIX + "merges", ("string",), array=True)) is None:
        raise refuse("invalid-config", f"{PREFIX}merges", "is missing, and BPE needs it", _RECONVERT)
    if pre in PIECE_PRES:
        scheme = _get(metadata, PREFIX + "metaspace.prepend_scheme", ("string",), "never")
        return import_merged_pieces(merges, scheme, vocab, warnings)
    return import_bpe(pre, merges, vocab, warnings)


def _added_tokens(
    metadata: Metadata, tokens: Tokens, ids: dict[str, int], special_ids: dict[str, int]
) -> list[AddedToken]:
    types = {id: type for id, type in enumerate(tokens.types) if type in MATCHED_WHOLE and tokens.texts[id]}
    types |= dict.fromkeys(special.forced_control_ids(ids, special_ids), TokenType.CONTROL)
    if has_html_tags(ids):
        types.pop(ids.get("</s>", -1), None)
    is_phi3 = special.is_phi3(_get(metadata, "general.name", ("string",), ""))
    rstrip = special.phi3_rstrip_tokens({tokens.texts[id] for id in types}, ids) if is_phi3 else set()
    return [
        AddedToken(id, tokens.texts[id], special=type != TokenType.USER_DEFINED, rstrip=tokens.texts[id] in rstrip)
        for id, type in sorted(types.items())
    ]


def _post_processor(bos_eos: dict[str, int], texts: list[str]) -> Json:
    """Build the post-processor that adds the BOS and EOS ids of `bos_eos`, which is keyed by role."""

    def sequence(name: str, type_id: int) -> list[Json]:
        bos, eos = (
            [{"SpecialToken": {"id": texts[bos_eos[role]], "type_id": type_id}}] if role in bos_eos else []
            for role in ("bos", "eos")
        )
        return [*bos, {"Sequence": {"id": name, "type_id": type_id}}, *eos]

    return {
        "type": "TemplateProcessing",
        "single": sequence("A", 0),
        "pair": sequence("A", 0) + sequence("B", 1),
        "special_tokens": {texts[id]: {"id": texts[id], "ids": [id], "tokens": [texts[id]]} for id in bos_eos.values()},
    }
