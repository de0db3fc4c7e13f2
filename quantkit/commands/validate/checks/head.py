"""Check that a stored lm_head equals the embedding that it is tied to. Loaders disagree on which of the two to use."""

from collections.abc import Iterator

from quantkit.architectures.embeddings import declares_tied, find_embedding, find_head
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.errors import Finding
from quantkit.core.stored_tensor import StoredTensor
from quantkit.io import remote

_SAMPLES = 64, 64 << 10  # the number of samples, and the bytes in each
_SAMPLES_FROM_HUB = 8, 512


def tied_pair(checkpoint: Checkpoint) -> tuple[Weight, Weight] | None:
    """Return (embedding, head) if the config ties them, and yet both are stored with the same shape."""
    if not declares_tied(checkpoint.config):
        return None
    embedding, head = find_embedding(checkpoint.weights), find_head(checkpoint.weights)
    return (embedding, head) if embedding and head and embedding.shape == head.shape else None


def check_tied_head(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Compare 4 MB of evenly spaced samples, or 4 kB on the hub. Only `--deep` compares a pair stored differently."""
    if (pair := tied_pair(checkpoint)) and pair[0].encoding == pair[1].encoding:
        parts = [(part, pair[1].parts[key]) for key, part in pair[0].parts.items()]
        if any(_read_samples(a) != _read_samples(b) for a, b in parts if not (a.strides or b.strides)):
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


def _read_samples(tensor: StoredTensor) -> list[bytes]:
    on_hub = remote.find(tensor.path)
    count, size = _SAMPLES_FROM_HUB if on_hub else _SAMPLES
    size = min(size, tensor.nbytes)
    starts = sorted({tensor.offset + (tensor.nbytes - size) * index // (count - 1) for index in range(count)})
    if on_hub:
        return remote.in_parallel(lambda start: bytes(on_hub.fetch(start, start + size)), starts)
    with open(tensor.path, "rb") as file:
        return [file.read(size) for start in starts if file.seek(start) >= 0]
