"""A model that ties its embeddings and stores a head as well. Loaders disagree on which of the two counts."""

from collections.abc import Iterator

from quantkit.architectures.embeddings import find_embedding, find_head, says_tied
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.errors import Finding
from quantkit.core.stored_tensor import StoredTensor
from quantkit.io import remote

_SAMPLES = 64, 64 << 10  # how many, and the bytes of each
_SAMPLES_FROM_HUB = 8, 512


def tied_pair(checkpoint: Checkpoint) -> tuple[Weight, Weight] | None:
    if not says_tied(checkpoint.config):
        return None
    embedding, head = find_embedding(checkpoint.weights), find_head(checkpoint.weights)
    return (embedding, head) if embedding and head and embedding.shape == head.shape else None


def check_head(checkpoint: Checkpoint) -> Iterator[Finding]:
    """From 4 MB of each, or 4 kB on the hub, evenly spread. Two stored in different ways are left to `--deep`."""
    if (pair := tied_pair(checkpoint)) and pair[0].encoding == pair[1].encoding:
        parts = [(part, pair[1].parts[key]) for key, part in pair[0].parts.items()]
        if any(_sample(ours) != _sample(theirs) for ours, theirs in parts if not (ours.strides or theirs.strides)):
            yield head_differs(*pair)


def head_differs(embedding: Weight, head: Weight) -> Finding:
    return Finding(
        "tied-head-differs",
        head.name,
        f"config.json ties the embeddings, but {head.name} differs from {embedding.name}. Some loaders use the one "
        "and some the other.",
        "Set tie_word_embeddings to false if the head was trained, or else remove it.",
        "warning",
    )


def _sample(tensor: StoredTensor) -> list[bytes]:
    on_hub = remote.find(tensor.path)
    count, size = _SAMPLES_FROM_HUB if on_hub else _SAMPLES
    size = min(size, tensor.nbytes)
    starts = sorted({tensor.offset + (tensor.nbytes - size) * index // (count - 1) for index in range(count)})
    if on_hub:
        return remote.in_parallel(lambda start: bytes(on_hub.fetch(start, start + size)), starts)
    with open(tensor.path, "rb") as file:
        return [file.read(size) for start in starts if file.seek(start) >= 0]
