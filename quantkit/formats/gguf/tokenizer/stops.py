"""Stop tokens that a file's keys miss."""

from typing import NamedTuple

from quantkit.architectures.stop_tokens import named_eos_ids, turn_ends
from quantkit.core.checkpoint import Checkpoint
from quantkit.formats.gguf.tokenizer import special
from quantkit.formats.gguf.tokenizer.templates import TEMPLATE_KEY
from quantkit.formats.gguf.tokenizer.vocabulary import PREFIX
from quantkit.io.containers.gguf import Metadata, Value

_SPARE_SLOTS = ("eot", "eom")


class Missed(NamedTuple):
    text: str
    id: int
    known_by_text: bool
    """llama.cpp itself stops there. It counts as missed only while there is a key to spare for it."""


def _key(slot: str) -> str:
    return f"{PREFIX}{slot}_token_id"


def missed_stops(checkpoint: Checkpoint, metadata: Metadata) -> list[Missed]:
    """Among the EOS ids of the original config and the tokens that end turns, those that llama.cpp misses first."""
    texts = tokens.data if (tokens := metadata.get(PREFIX + "tokens")) and tokens.kind == "string" else None
    if not isinstance(texts, list):
        return []
    ids = dict(zip(texts, range(len(texts)), strict=True))
    slots = {slot: id.data for slot in special.SLOTS if (id := metadata.get(_key(slot))) and type(id.data) is int}
    stops = special.ends_generation(ids, slots)
    template = metadata.get(TEMPLATE_KEY)
    ends = turn_ends(ids, (text for text in texts if text.endswith((">", "]"))))
    wanted = {id for text, id in ends.items() if not template or text in str(template.data)}
    named = {id for each in named_eos_ids(checkpoint).values() for id in each if id < len(texts)}
    missed = [Missed(texts[id], id, False) for id in sorted((wanted | named) - stops)]
    if any(slot not in slots for slot in _SPARE_SLOTS):
        missed += [Missed(texts[id], id, True) for id in sorted((wanted & stops) - set(slots.values()))]
    return missed


def with_missed_stops(checkpoint: Checkpoint, metadata: Metadata) -> Metadata:
    spare = [_key(slot) for slot in _SPARE_SLOTS if _key(slot) not in metadata]
    missed = missed_stops(checkpoint, metadata)
    return metadata | {key: Value("u32", each.id) for key, each in zip(spare, missed, strict=False)}
