"""Match a checkpoint's weights to the slots of its GGUF architecture."""

from typing import NamedTuple

from quantkit.architectures.embeddings import ties_embeddings
from quantkit.architectures.experts import find_stacks
from quantkit.architectures.gguf.architecture import EMBEDDING, OUTPUT, Architecture, Slot
from quantkit.architectures.roles import tower_of
from quantkit.core.checkpoint import Checkpoint, Omission, Weight
from quantkit.core.errors import CheckpointError
from quantkit.core.names import natural_key, some_of, without_wrappers
from quantkit.formats.gguf.placement import weight_names


class Assignment(NamedTuple):
    slots: dict[Slot, list[Weight]]
    """The weight for each slot, or one weight for each expert."""
    dropped: list[Omission]
    tied: bool
    copied_head: bool
    """Whether `output.weight` is a copy of the tied embedding, for an architecture that requires both tensors."""
    vocab_size: int


def gather(checkpoint: Checkpoint, architecture: Architecture) -> Assignment:
    """Assign the checkpoint's weights to the architecture's slots. Refuse a missing, misshapen or unexpected weight."""
    weights = dict(checkpoint.weights)
    for stacks in find_stacks(checkpoint.weights):
        stacks.split_in(weights)
    dropped = [Omission(name, "GGUF holds the language model alone") for name in weights if tower_of(name)]
    unused = {without_wrappers(name): weight for name, weight in weights.items() if not tower_of(name)}

    names = {slot.tensor: slot.name for slot in architecture.outer_slots(0)}
    tied = ties_embeddings(checkpoint.config, checkpoint.weights)
    if tied and names[EMBEDDING] not in unused and names[OUTPUT] in unused:
        unused[names[EMBEDDING]] = unused.pop(names[OUTPUT])
    # Where llama.cpp allows it, a stored head is kept even if tied: transformers uses it whenever it differs.
    if tied and architecture.head == "never" and (head := unused.pop(names[OUTPUT], None)):
        dropped.append(Omission(head.name, "llama.cpp uses the embedding instead, which is right only if they match"))
    embedding = unused.get(names[EMBEDDING])
    copied_head = tied and architecture.head == "always" and names[OUTPUT] not in unused
    if copied_head and embedding:
        unused[names[OUTPUT]] = embedding._replace(name=names[OUTPUT])
    architecture.config.require(tied or architecture.head != "never", "tie_word_embeddings", "always ties them")

    vocab_size = embedding.shape[0] if embedding and embedding.shape else 0
    slots = {}
    for slot in architecture.slots(vocab_size):
        if not slot.optional or slot.name in unused or (slot.tensor == OUTPUT and not tied):
            slots[slot] = [_take_weight(name, slot, unused, architecture) for name in weight_names(slot)]
    reasons = {weight.name: architecture.reason_to_drop(name) for name, weight in unused.items()}
    if unknown := sorted((name for name, reason in reasons.items() if not reason), key=natural_key):
        raise CheckpointError(
            f"llama.cpp's {architecture.name} architecture has no place for {some_of(unknown)}, and the model would "
            "not be the same without it. Check that config.json belongs to these weights."
        )
    dropped += [Omission(name, str(reason)) for name, reason in reasons.items()]
    return Assignment(slots, dropped, tied, copied_head, vocab_size)


def _take_weight(name: str, slot: Slot, unused: dict[str, Weight], architecture: Architecture) -> Weight:
    saved = architecture.saved_name(name)
    weight = unused.pop(name, None) or unused.pop(without_wrappers(saved), None)
    if weight is None and slot.tensor == OUTPUT:
        raise CheckpointError(
            f"The source lacks {saved}, as a classifier or an embedding model does. For GGUF, name a model that "
            "generates text."
        )
    if weight is None:
        raise CheckpointError(
            f"The source lacks {saved}, which its config.json calls for. A GGUF file needs it even under --allow. "
            "Fetch the model again."
        )
    if weight.shape != slot.shape or not weight.parameters:
        raise CheckpointError(
            f"{weight.name} is {list(weight.shape)}, where config.json calls for {list(slot.shape)}. "
            "Check that both come from one model."
        )
    return weight
