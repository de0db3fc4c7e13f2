"""Map an architecture's slots to the tensors of a GGUF file, and to the Hugging Face weights that they hold."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from quantkit.architectures.embeddings import ties_embeddings
from quantkit.architectures.experts import separate_experts
from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.gguf.transforms import UNCHANGED
from quantkit.architectures.roles import is_mtp_tensor
from quantkit.architectures.slots import EMBEDDING, OUTPUT, Slot
from quantkit.core.checkpoint import Checkpoint, Omission, Weight, as_matrix_shape
from quantkit.core.encoding import Encoding
from quantkit.core.errors import CheckpointError, refuse
from quantkit.core.names import natural_key, some_of, without_wrappers
from quantkit.core.stored_tensor import Shape, StoredTensor
from quantkit.encodings.dense import VALUES, Dense, dense_weight, is_dense
from quantkit.encodings.ggml_writable import ggml_encoding
from quantkit.encodings.rearranged import Rearranged
from quantkit.formats.gguf.mixes import INDICES, is_index_table
from quantkit.formats.gguf.scalars import scalar_value
from quantkit.io.containers.ggml_types import is_quantized
from quantkit.io.containers.gguf import Metadata, TensorInfo, Value
from quantkit.io.files import MODULES

_LOADS_SCALE = re.compile(
    r"blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_(in|out|alpha|beta))\.weight"
)


def tensor_shapes(slot: Slot) -> dict[str, Shape]:
    """Return the name and shape of each GGUF tensor that stores the slot."""
    if slot.pieces:
        return dict(slot.pieces)
    shape = slot.shape
    if slot.transform and len(shape) == 2:
        [shape] = slot.transform.stored_shapes(as_matrix_shape(shape))
    return {slot.tensor: (slot.experts, *shape) if slot.experts else shape}


def weight_names(slot: Slot) -> list[str]:
    return [slot.name.format(expert) for expert in range(slot.experts)] or [slot.name]


def slot_weights(
    slot: Slot, tensors: Mapping[str, TensorInfo], float_dtype: str | None = None, expert_bytes: int | None = None
) -> Iterator[Weight]:
    """Yield the slot's weight, or one per expert, as views of the file. `float_dtype` is the dtype before storing.

    `expert_bytes` is the distance from one expert to the next, if other rows lie between them.
    """
    stored = [tensors[name] for name in tensor_shapes(slot)]
    steps = [expert_bytes or each.nbytes // max(slot.experts, 1) for each in stored]
    for expert, name in enumerate(weight_names(slot)):
        slices = [each._replace(offset=each.offset + expert * step) for each, step in zip(stored, steps, strict=True)]
        yield _view_as_weight(name, slot, slices, float_dtype or stored[0].type)


def _view_as_weight(name: str, slot: Slot, stored: Sequence[TensorInfo], float_dtype: str) -> Weight:
    inner: tuple[Encoding, ...] = tuple(
        ggml_encoding(each.type) if is_quantized(each.type) else Dense(each.type) for each in stored
    )
    encoding, first = inner[0], stored[0]
    if slot.transform or (float_dtype != first.type and not encoding.quantized):
        encoding = Rearranged(slot.transform or UNCHANGED, inner, float_dtype)
    elif not encoding.quantized:
        return dense_weight(name, StoredTensor(first.path, first.offset, first.type, slot.shape))
    layout = zip(encoding.parts(as_matrix_shape(slot.shape)).items(), stored, strict=True)
    parts = {key: StoredTensor(each.path, each.offset, part.dtype, part.shape) for (key, part), each in layout}
    return Weight(name, slot.shape, encoding, parts)


class Assignment(NamedTuple):
    slots: dict[Slot, list[Weight]]
    """The weight for each slot, or one weight for each expert."""
    dropped: list[Omission]
    tied: bool
    copied_head: bool
    """Whether `output.weight` is a copy of the tied embedding, for an architecture that requires both tensors."""
    vocab_size: int
    unplaced_head: Weight | None
    """A stored head that the architecture has no place for."""
    keys: Metadata
    """The weights that the file holds in its metadata."""
    stand_ins: list[str]
    """The weights that the source lacks, and that the file holds copies for."""
    scalable: set[str]
    """The tensors that llama.cpp multiplies by a `.scale` tensor if there is one."""


def assign_weights(checkpoint: Checkpoint, architecture: Architecture) -> Assignment:
    """Assign the checkpoint's weights to the architecture's slots. Refuse a missing, misshapen or unexpected weight."""
    weights = separate_experts(checkpoint.weights)
    unused = {_slot_name(name, architecture): weight for name, weight in weights.items()}

    names = {slot.tensor: slot.name for slot in architecture.outer_slots(0)}
    tied = ties_embeddings(checkpoint.config, checkpoint.weights)
    if tied and names[EMBEDDING] not in unused and names[OUTPUT] in unused:
        unused[names[EMBEDDING]] = unused.pop(names[OUTPUT])
    # Where llama.cpp allows it, a stored head is kept even if tied: transformers uses it whenever it differs.
    unplaced_head = unused.pop(names[OUTPUT], None) if architecture.head == "never" else None
    # An embedding model needs no head, so llama.cpp may take the embedding for one.
    tied = tied or unplaced_head is not None or (MODULES in checkpoint.side_files and names[OUTPUT] not in unused)
    embedding = unused.get(names[EMBEDDING])
    copied_head = tied and architecture.head == "always" and names[OUTPUT] not in unused
    if copied_head and embedding:
        unused[names[OUTPUT]] = embedding._replace(name=names[OUTPUT])
    architecture.config.require(tied or architecture.head != "never", "tie_word_embeddings", "always ties them")

    stand_ins = {name: unused[other] for name, other in architecture.stand_ins().items() if other in unused}
    stand_ins = {name: weight for name, weight in stand_ins.items() if name not in unused}
    unused |= {name: weight._replace(name=architecture.saved_name(name)) for name, weight in stand_ins.items()}

    vocab_size = embedding.shape[0] if embedding and embedding.shape else 0
    slots = {}
    for slot in architecture.slots(vocab_size):
        if not slot.optional or slot.name in unused or (slot.tensor == OUTPUT and not tied):
            slots[slot] = [_take_weight(name, slot, unused, architecture) for name in weight_names(slot)]
    keys: Metadata = {key: Value("f32", []) for key in architecture.scalar_keys}
    for _, slot in architecture.scalar_slots():
        keys[slot.tensor].data.append(scalar_value(_take_weight(slot.name, slot, unused, architecture)))
    reasons = {weight.name: architecture.reason_to_drop(name) for name, weight in unused.items()}
    if unknown := sorted((name for name, reason in reasons.items() if not reason), key=natural_key):
        raise CheckpointError(
            f"llama.cpp's {architecture.name} architecture has no place for {some_of(unknown)}, and the model would "
            "not be the same without it. Check that config.json belongs to these weights."
        )
    dropped = [Omission(name, str(reason)) for name, reason in reasons.items()]
    taken = {slot.tensor.removesuffix(".scale") + ".weight" for slot in slots}  # Gemma 4's experts have a scale already
    scalable = {slot.tensor for slot in slots if _takes_scale(slot, architecture)} - taken
    return Assignment(slots, dropped, tied, copied_head, vocab_size, unplaced_head, keys, list(stand_ins), scalable)


def _takes_scale(slot: Slot, architecture: Architecture) -> bool:
    match = _LOADS_SCALE.fullmatch(slot.tensor)
    return bool(match and not slot.pieces and match[1] not in architecture.unscaled_tensors)


def _slot_name(name: str, architecture: Architecture) -> str:
    name = without_wrappers(name)
    for other, usual in architecture.other_names.items():
        name = name.replace(other, usual)
    return name


def _take_weight(name: str, slot: Slot, unused: dict[str, Weight], architecture: Architecture) -> Weight:
    saved = architecture.saved_name(name)
    weight = unused.pop(name, None) or unused.pop(without_wrappers(saved), None)
    if weight is None and slot.tensor == OUTPUT:
        raise CheckpointError(
            f"The source lacks {saved}, as a classifier does. For GGUF, name a model that generates text, or an "
            f"embedding model with sentence-transformers' {MODULES}."
        )
    if weight is None and is_mtp_tensor(name, architecture.layers):
        raise CheckpointError(f"The source lacks {saved}, of its MTP layer. Leave that layer out with -o mtp=false.")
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
    return _as_indices(weight) if is_index_table(slot.tensor) else weight


def _as_indices(weight: Weight) -> Weight:
    """View a table of small integers as int32, which for int64 is each entry's low half."""
    if not is_dense(weight) or (table := weight.parts[VALUES]).dtype not in (INDICES, "I64"):
        raise refuse("wrong-dtype", weight.name, f"is {weight.encoding.label}, where int32 or int64 is needed")
    words = 2 if table.dtype == "I64" else 1
    steps = tuple(words * step for step in table.steps)
    return dense_weight(weight.name, table._replace(dtype=INDICES).view(0, table.shape, steps))
