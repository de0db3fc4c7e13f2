"""Special tokens: what llama.cpp infers from token texts and from the model's name, and where it ends generation.

Throughout, `ids` maps each token's text to its id, and `special_ids` maps a role, such as "eos", to its id.
"""

import re
from collections.abc import Mapping

from quantkit.architectures.vocabulary import (
    END_TEXTS,
    closes_messages_only,
    declared_eos_ids,
    end_of_turn_tokens,
    has_html_tags,
)
from quantkit.core.checkpoint import Checkpoint
from quantkit.formats.gguf.tokenizer.templates import TEMPLATE_KEY
from quantkit.formats.gguf.tokenizer.vocabulary import PREFIX
from quantkit.io.containers.gguf import Metadata, Value

_FIM_END_TEXTS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
_FIM_SPELLINGS = ("<|fim_{}|>", "<fim-{}>", "<fim_{}>", "<|code_{}|>", "<|{}|>", "<|plamo:fim_{}|>")
_FIM_TEXTS = {
    "fim_pre": (*(each.format("prefix") for each in _FIM_SPELLINGS), "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
    "fim_suf": (*(each.format("suffix") for each in _FIM_SPELLINGS), "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
    "fim_mid": (*(each.format("middle") for each in _FIM_SPELLINGS), "<｜fim▁end｜>", "<MID>", "▁<MID>"),
    **_FIM_END_TEXTS,
}
_EOG_ROLES = ("eos", "eot", "eom", *_FIM_END_TEXTS)
_EXTRA_STOP_ROLES = ("eot", "eom")
ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding", "seperator", *_FIM_TEXTS)  # the misspelling is llama.cpp's
HF_TO_GGUF_ROLE = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
PRINTED_TEXTS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'),
)
"""Gemma 4's markers of thoughts and tool calls. llama.cpp parses them from the text, where control tokens are blank."""
_HARMONY_TEXTS = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")

RSTRIP_KEY = "tokenizer.quantkit.strips_after_special"
"""Present if special tokens must strip the whitespace after them. llama.cpp does so only under a Phi-3 name."""
_PHI3 = re.compile("(phi)-?(3)", re.IGNORECASE | re.ASCII)
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")
PHI3_TOKENS = {*_NEVER_STRIP, "</s>"}
"""llama.cpp loads a file with a Phi-3 name only if the vocabulary has all of these tokens."""


def id_key(role: str) -> str:
    return f"{PREFIX}{role}_token_id"


def _guess_fim_ids(ids: Mapping[str, int], special_ids: Mapping[str, int]) -> dict[str, int]:
    """Return the ids that llama.cpp finds by their text, for the fill-in-the-middle roles that have no key."""
    found = {role: [ids[text] for text in texts if text in ids] for role, texts in _FIM_TEXTS.items()}
    return {role: candidates[0] for role, candidates in found.items() if candidates and role not in special_ids}


def forced_control_ids(ids: Mapping[str, int], special_ids: Mapping[str, int]) -> set[int]:
    """Return the ids that llama.cpp matches whole in a text, whatever their `token_type`."""
    texts = {*END_TEXTS, *_HARMONY_TEXTS} - ({"</s>"} if has_html_tags(ids) else set())
    return {*(ids[text] for text in texts if text in ids), *_guess_fim_ids(ids, special_ids).values()}


def eog_ids(ids: Mapping[str, int], special_ids: Mapping[str, int]) -> set[int]:
    """Return llama.cpp's end-of-generation (EOG) ids: those that the keys name, and those that it knows by text."""
    filled = {**special_ids, **_guess_fim_ids(ids, special_ids)}
    stops = {ids[text] for text in END_TEXTS if text in ids} | {filled[role] for role in _EOG_ROLES if role in filled}
    if closes_messages_only(ids):
        stops.discard(ids.get("<|end|>", -1))
    if has_html_tags(ids):
        stops.discard(ids.get("</s>", -1))
    return stops


def assign_stop_roles(ids: Mapping[str, int], eos: int, stops: list[int]) -> dict[str, int]:
    """Give the stop tokens roles that end generation. Tokens that llama.cpp does not know by text come first."""
    # If several texts fit a fill-in-the-middle role, llama.cpp picks any of them, so the key is always written.
    assigned = {"eos": eos} | {role: id for role, id in _guess_fim_ids(ids, {}).items() if role in _FIM_END_TEXTS}
    known = [ids[text] for text in END_TEXTS if text in ids]
    ordered = [id for id in stops if id not in known] + [id for id in known if id in stops]
    return assigned | dict(zip(_EXTRA_STOP_ROLES, (id for id in ordered if id not in assigned.values()), strict=False))


def missing_stop_tokens(checkpoint: Checkpoint, metadata: Metadata) -> list[tuple[str, int, bool]]:
    """List the configs' EOS tokens and the end-of-turn tokens that no key names, as (text, id, known by text).

    A token that llama.cpp knows by its text comes last, and is listed only if the `eot` or `eom` key is free.
    """
    texts = tokens.data if (tokens := metadata.get(PREFIX + "tokens")) and tokens.kind == "string" else None
    if not isinstance(texts, list):
        return []
    ids = dict(zip(texts, range(len(texts)), strict=True))
    special_ids = {role: id.data for role in ROLES if (id := metadata.get(id_key(role))) and type(id.data) is int}
    stops = eog_ids(ids, special_ids)
    template = metadata.get(TEMPLATE_KEY)
    ends = end_of_turn_tokens(ids, (text for text in texts if text.endswith((">", "]"))))
    wanted = {id for text, id in ends.items() if not template or text in str(template.data)}
    named = {id for each in declared_eos_ids(checkpoint).values() for id in each if id < len(texts)}
    missing = [(texts[id], id, False) for id in sorted((wanted | named) - stops)]
    if any(role not in special_ids for role in _EXTRA_STOP_ROLES):
        missing += [(texts[id], id, True) for id in sorted((wanted & stops) - set(special_ids.values()))]
    return missing


def with_missing_stop_tokens(checkpoint: Checkpoint, metadata: Metadata) -> Metadata:
    free_keys = [id_key(role) for role in _EXTRA_STOP_ROLES if id_key(role) not in metadata]
    missing = missing_stop_tokens(checkpoint, metadata)
    return metadata | {key: Value("u32", id) for key, (_, id, _) in zip(free_keys, missing, strict=False)}


def is_phi3(name: str) -> bool:
    return _PHI3.search(name) is not None


def phi3_rstrip_tokens(matched_whole: set[str], ids: Mapping[str, int]) -> set[str]:
    """Return the tokens that strip the whitespace after them under a Phi-3 name; none if the file would not load."""
    return matched_whole.difference(_NEVER_STRIP) if ids.keys() >= PHI3_TOKENS else set()


def safe_name(name: str, metadata: Metadata) -> str:
    """Return a `general.name` that mentions Phi-3 only if the exported tokenizer keys in `metadata` need it."""
    if metadata.get(RSTRIP_KEY) == Value("bool", True):
        return name if is_phi3(name) else f"{name} (Phi-3 tokenizer)".lstrip()
    return _PHI3.sub(r"\1 \2", name)
