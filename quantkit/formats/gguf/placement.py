"""Map an architecture's slots to the tensors of a GGUF file, and to the Hugging Face weights that they hold."""

from collections.abc import Iterator, Mapping, Sequence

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
    """Return the name and shape of each GGUF tensor that stores the slot."""
    if slot.pieces:
        return dict(slot.pieces)
    shape = slot.shape
    if slot.transform and len(shape) == 2:
        [shape] = slot.transform.stored_shapes(as_matrix_shape(shape))
    return {slot.tensor: (slot.experts, *shape) if slot.experts else shape}


def weight_names(slot: Slot) -> list[str]:
    return [slot.name.format(expert) for expert in range(slot.experts)] or [slot.name]


def slot_weights(slot: Slot, tensors: Mapping[str, TensorInfo], float_dtype: str | None = None) -> Iterator[Weight]:
    """Yield the slot's weight, or one per expert, as views of the file. `float_dtype` is the dtype before storing."""
    stored = [tensors[name] for name in tensors_of(slot)]
    for expert, name in enumerate(weight_names(slot)):
        slices = [each._replace(offset=each.offset + expert * each.nbytes // max(slot.experts, 1)) for each in stored]
        yield _view_as_weight(name, slot, slices, float_dtype or stored[0].type)


def _view_as_weight(name: str, slot: Slot, stored: Sequence[TensorInfo], float_dtype: str) -> Weight:
    inner: tuple[Encoding, ...] = tuple(
        Ggml(each.type) if is_quantized(each.type) else Dense(each.type) for each in stored
    )
    encoding, first = inner[0], stored[0]
    if slot.transform or (float_dtype != first.type and not encoding.quantized):
        encoding = Rearranged(slot.transform or UNCHANGED, inner, float_dtype)
    elif not encoding.quantized:
        return dense_weight(name, StoredTensor(first.path, first.offset, first.type, slot.shape))
    layout = zip(encoding.parts(as_matrix_shape(slot.shape)).items(), stored, strict=True)
    parts = {key: StoredTensor(each.path, each.offset, part.dtype, part.shape) for (key, part), each in layout}
    return Weight(name, slot.shape, encoding, parts)
