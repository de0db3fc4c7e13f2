"""Trained scalars that GGUF keeps in its metadata, as a list with one number for each layer."""

import struct
from collections.abc import Iterator
from math import isfinite

from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import EMBEDDING
from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import refuse
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.constant import Constant, full_like
from quantkit.formats.tied_head import read_chunks
from quantkit.io.containers.gguf import Header


def scalar_value(weight: Weight) -> float:
    if isinstance(weight.encoding, Constant):
        return weight.encoding.value
    [stored, *_] = weight.parts.values()
    if weight.encoding.quantized or stored.dtype not in FLOATS:
        raise refuse("wrong-dtype", weight.name, f"is {weight.encoding.label}, where a float is needed")
    if not isfinite(value := float(struct.unpack("<f", next(read_chunks(stored, as_float32=True)))[0])):
        raise refuse("damaged-file", weight.name, "is NaN or infinite")
    return value


def read_scalars(header: Header, architecture: Architecture, origin: str) -> Iterator[Weight]:
    """Yield each scalar as bf16 if that holds it exactly, and else as float32."""
    anywhere = header.tensors[EMBEDDING]  # a constant ignores the bytes that it points to
    for layer, slot in architecture.scalar_slots():
        stated = header.metadata[slot.tensor].data if slot.tensor in header.metadata else None
        value = stated[layer] if isinstance(stated, list) and len(stated) == architecture.layers else stated
        if not (isinstance(value, float) and abs(value) < 3e38):
            raise Settings({slot.tensor: stated}, origin).wrong(slot.tensor, "a number for each layer")
        like = StoredTensor(
            anywhere.path, anywhere.offset, "F32" if any(struct.pack("<f", value)[:2]) else "BF16", slot.shape
        )
        yield full_like(architecture.saved_name(slot.name), like, value)
