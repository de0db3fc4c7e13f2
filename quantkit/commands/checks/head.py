"""Check that a stored lm_head equals the embedding that it is tied to. Loaders disagree on which of the two to use."""

from collections.abc import Iterator
from operator import eq

from quantkit.architectures.embeddings import declares_tied, find_embedding, find_head
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.errors import Finding
from quantkit.core.stored_tensor import StoredTensor
from quantkit.io import remote

_PIECE_BYTES = 256 << 10
_HUB_SAMPLES, _HUB_SAMPLE_BYTES = 8, 512


def tied_pair(checkpoint: Checkpoint) -> tuple[Weight, Weight] | None:
    """Return (embedding, head) if the config ties them, and yet both are stored with the same shape."""
    if not declares_tied(checkpoint.config):
        return None
    embedding, head = find_embedding(checkpoint.weights), find_head(checkpoint.weights)
    return (embedding, head) if embedding and head and embedding.shape == head.shape else None


def check_tied_head(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Only `--deep` compares a pair that is stored in different ways."""
    if (pair := tied_pair(checkpoint)) and have_same_bytes(*pair) is False:
        yield head_differs(*pair)


def have_same_bytes(embedding: Weight, head: Weight) -> bool | None:
    """Compare the two in full, or by 4 kB of samples on the hub. Return None if their bytes are not comparable."""
    parts = [(part, head.parts.get(key)) for key, part in embedding.parts.items()]
    if embedding.encoding != head.encoding or any(a.strides or b is None or b.strides for a, b in parts):
        return None
    return all(a == b or all(map(eq, _read_pieces(a), _read_pieces(b))) for a, b in parts if b)


def head_differs(embedding: Weight, head: Weight) -> Finding:
    return Finding(
        "tied-head-differs",
        head.name,
        f"config.json ties the embeddings, but {head.name} differs from {embedding.name}. Some loaders use the one "
        "and some the other.",
        "Set tie_word_embeddings to false if the head was trained, or else remove it.",
        "warning",
    )


def _read_pieces(tensor: StoredTensor) -> Iterator[bytes]:
    if on_hub := remote.find(tensor.path):
        count, size = _HUB_SAMPLES, min(_HUB_SAMPLE_BYTES, tensor.nbytes)
        starts = sorted({tensor.offset + (tensor.nbytes - size) * index // (count - 1) for index in range(count)})
        yield from remote.in_parallel(lambda start: bytes(on_hub.fetch(start, start + size)), starts)
        return
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset)
        for left in range(tensor.nbytes, 0, -_PIECE_BYTES):
            yield file.read(min(left, _PIECE_BYTES))
