"""What llama.cpp infers from the texts of tokens and from the model's name."""

import re
from collections.abc import Mapping

from quantkit.architectures.stop_tokens import END_TEXTS, closes_messages_only
from quantkit.io.containers.gguf import Metadata, Value

STRIPS_KEY = "tokenizer.quantkit.strips_after_special"
"""Present if the source needs llama.cpp's Phi-3 behaviour, which only `general.name` can switch on."""

_FIM_END_TEXTS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_FIM_TEXTS = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"),
    **_FIM_END_TEXTS,
}
_STOP_SLOTS = ("eos", "eot", "eom", *_FIM_END_TEXTS)
SLOTS = ("bos", "eos", "eot", "eom", "unknown", "padding", "seperator", *_FIM_TEXTS)  # llama.cpp's spelling
"""Each has a key `<slot>_token_id`."""

_PHI3 = re.compile("(phi)-?(3)", re.IGNORECASE | re.ASCII)
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")
PHI3_TOKENS = {*_NEVER_STRIP, "</s>"}
"""A file with a Phi-3 name loads only if it has these."""


def _guessed(ids: Mapping[str, int], slots: Mapping[str, int]) -> dict[str, int]:
    """The empty fill-in-the-middle slots that llama.cpp fills by text."""
    found = {slot: [ids[text] for text in texts if text in ids] for slot, texts in _FIM_TEXTS.items()}
    return {slot: candidates[0] for slot, candidates in found.items() if candidates and slot not in slots}


def made_control(ids: Mapping[str, int], slots: Mapping[str, int]) -> set[int]:
    """The tokens that llama.cpp treats as control tokens whatever their type."""
    return {*(ids[text] for text in END_TEXTS if text in ids), *_guessed(ids, slots).values()}


def ends_generation(ids: Mapping[str, int], slots: Mapping[str, int]) -> set[int]:
    filled = {**slots, **_guessed(ids, slots)}
    stops = {ids[text] for text in END_TEXTS if text in ids} | {filled[slot] for slot in _STOP_SLOTS if slot in filled}
    if closes_messages_only(ids):
        stops.discard(ids.get("<|end|>", -1))
    if "<|tool_response>" in ids:
        stops.discard(ids.get("</s>", -1))
    return stops


def stop_slots(ids: Mapping[str, int], eos: int, stops: list[int]) -> dict[str, int]:
    """Slots for the stop tokens. Those that llama.cpp would not know by their text are served first."""
    # Of several candidates for a slot llama.cpp takes any, so the choice is written down.
    slots = {"eos": eos} | {slot: id for slot, id in _guessed(ids, {}).items() if slot in _FIM_END_TEXTS}
    known = [ids[text] for text in END_TEXTS if text in ids]
    ordered = [id for id in stops if id not in known] + [id for id in known if id in stops]
    return slots | dict(zip(("eot", "eom"), (id for id in ordered if id not in slots.values()), strict=False))


def is_phi3(name: str) -> bool:
    return _PHI3.search(name) is not None


def stripping_as_phi3(matched_whole: set[str], ids: Mapping[str, int]) -> set[str]:
    """The tokens that swallow the whitespace after them under a Phi-3 name. Empty if the file would not load."""
    return matched_whole.difference(_NEVER_STRIP) if ids.keys() >= PHI3_TOKENS else set()


def safe_name(name: str, metadata: Metadata) -> str:
    """The `general.name` under which llama.cpp tokenizes as the source does. `metadata` is the exported tokenizer."""
    if metadata.get(STRIPS_KEY) == Value("bool", True):
        return name if is_phi3(name) else f"{name} (Phi-3 tokenizer)".lstrip()
    return _PHI3.sub(r"\1 \2", name)
