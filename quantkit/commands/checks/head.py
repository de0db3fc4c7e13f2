"""Check that a stored lm_head equals the embedding that it is tied to. Loaders disagree on which of the two to use."""

from collections.abc import Iterator

from quantkit.architectures.embeddings import find_embedding, find_head, is_tied_when_loaded
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.errors import Finding
from quantkit.core.stored_tensor import StoredTensor
from quantkit.formats.tied_head import is_copy
from quantkit.io import remote

_SAMPLES, _SAMPLE_BYTES = 8, 512


def tied_pair(checkpoint: Checkpoint) -> tuple[Weight, Weight] | None:
    """Return (embedding, head) if the config ties them, and yet both are stored with the same shape."""
    if not is_tied_when_loaded(checkpoint.config):
        return None
    embedding, head = find_embedding(checkpoint.weights), find_head(checkpoint.weights)
    return (embedding, head) if embedding and head and embedding.shape == head.shape else None


def check_tied_head(checkpoint: Checkpoint) -> Iterator[Finding]:
    if pair := differing_pair(checkpoint):
        yield head_differs(*pair)


def differing_pair(checkpoint: Checkpoint) -> tuple[Weight, Weight] | None:
    """Return the tied pair if the head is no copy. On the hub, only 4 kB of samples are compared.

    Only `--deep` compares a quantized matrix with one that is stored in another way.
    """
    if (pair := tied_pair(checkpoint)) is None or any(part.strides for each in pair for part in each.parts.values()):
        return None
    embedding, head = pair
    alike = embedding.encoding == head.encoding
    if all(remote.find(part.path) for each in pair for part in each.parts.values()):
        same = not alike or all(_samples(part) == _samples(head.parts[key]) for key, part in embedding.parts.items())
    else:
        same = (not alike and any(each.encoding.quantized for each in pair)) or is_copy(head, embedding)
    return None if same else pair


def head_differs(embedding: Weight, head: Weight) -> Finding:
    return Finding(
        "tied-head-differs",
        head.name,
        f"config.json ties the embeddings, but {head.name} differs from {embedding.name}. Some loaders use the one "
        "and some the other.",
        "Set tie_word_embeddings to false if the head was trained, or else remove it.",
        "warning",
    )


def _samples(tensor: StoredTensor) -> list[bytes]:
    file, size = remote.find(tensor.path), min(_SAMPLE_BYTES, tensor.nbytes)
    assert file
    starts = sorted({tensor.offset + (tensor.nbytes - size) * index // (_SAMPLES - 1) for index in range(_SAMPLES)})
    return remote.in_parallel(lambda start: bytes(file.fetch(start, start + size)), starts)
