"""From a slot and the tensors of a file to the model's weights, as views. Reading and writing both use it."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from quantkit.architectures.gguf.architecture import Slot
from quantkit.architectures.gguf.transforms import UNCHANGED
from quantkit.core.checkpoint import Weight, as_matrix_shape
from quantkit.core.encoding import Encoding
from quantkit.core.stored_tensor import Shape, StoredTensor
from quantkit.encodings.dense import Dense, dense_weight
from quantkit.encodings.ggml import Ggml
from quantkit.encodings.rearranged import Rearranged
from quantkit.io.containers.ggml_types import is_quantized
from quantkit.io.containers.gguf import TensorInfo


def tensors_of(slot: Slot) -> dict[str, Shape]:
    """The names and shapes that the slot has in a file."""
    if slot.pieces:
        return dict(slot.pieces)
    shape = slot.shape
    if slot.transform and len(shape) == 2:
        [shape] = slot.transform.stored_shapes(as_matrix_shape(shape))
    return {slot.tensor: (slot.experts, *shape) if slot.experts else shape}


def names_of(slot: Slot) -> list[str]:
    return [slot.name.format(expert) for expert in range(slot.experts)] or [slot.name]


def _encoding(type: str) -> Encoding:
    return Ggml(type) if is_quantized(type) else Dense(type)


def weights_of(slot: Slot, tensors: Mapping[str, TensorInfo], float_dtype: str | None = None) -> Iterator[Weight]:
    """One weight, or one for each expert. `float_dtype` is the type that its values had, if not the stored one."""
    stored = [tensors[name] for name in tensors_of(slot)]
    for expert, name in enumerate(names_of(slot)):
        shares = [each._replace(offset=each.offset + expert * each.nbytes // max(slot.experts, 1)) for each in stored]
        yield _weight(name, slot, shares, float_dtype or stored[0].type)


def _weight(name: str, slot: Slot, stored: Sequence[TensorInfo], float_dtype: str) -> Weight:
    inner, first = tuple(_encoding(each.type) for each in stored), stored[0]
    encoding = inner[0]
    if slot.transform or (float_dtype != first.type and not encoding.quantized):
        encoding = Rearranged(slot.transform or UNCHANGED, inner, float_dtype)
    elif not encoding.quantized:
        return dense_weight(name, StoredTensor(first.path, first.offset, first.type, slot.shape))
    layout = zip(encoding.parts(as_matrix_shape(slot.shape)).items(), stored, strict=True)
    parts = {key: StoredTensor(each.path, each.offset, part.dtype, part.shape) for (key, part), each in layout}
    return Weight(name, slot.shape, encoding, parts)


def same_shape(found: Shape, expected: Shape) -> bool:
    """ggml has no leading axes of length 1: writers differ in whether they spell them."""
    return prod(found) == prod(expected) and all(a == b for a, b in zip(found[::-1], expected[::-1], strict=False))
