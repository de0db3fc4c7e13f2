"""From the header of a GGUF file to a `Checkpoint` under Hugging Face names."""

import struct
from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path

from quantkit.architectures.config import compute_dtype, with_compute_dtype
from quantkit.architectures.roles import Role, role_of
from quantkit.checkpoint import Checkpoint, Json, Omission, Weight
from quantkit.containers.gguf import Header, TensorInfo
from quantkit.containers.gguf_parts import read_parts
from quantkit.dtypes import FLOATS
from quantkit.errors import CheckpointError
from quantkit.formats.gguf import catalogue, mixes, rope
from quantkit.formats.gguf.architecture import EMBEDDING, OUTPUT, Architecture, Found, Slot
from quantkit.formats.gguf.originals import restore_originals
from quantkit.formats.gguf.placement import same_shape, tensors_of, weights_of
from quantkit.formats.gguf.settings import Settings
from quantkit.names import some_of, without_indices

_LONGEST_VECTOR = 4096


def read_checkpoint(path: Path) -> Checkpoint:
    header, origin = read_parts(path), str(path)
    values = {key: value.data for key, value in header.metadata.items()}
    if EMBEDDING not in header.tensors or len(header.tensors[EMBEDDING].shape) != 2:
        what = values.get("general.type") if values.get("general.type") in ("imatrix", "adapter", "mmproj") else None
        raise CheckpointError(
            f"{path} is not a language model: it has no {EMBEDDING}{f', and is an {what}' * bool(what)}."
        )
    kind = catalogue.by_name(values.get("general.architecture"), origin)
    config, side_files, float32, warnings = restore_originals(header.metadata, origin)
    config = config or _rebuild_config(kind, header, origin)
    if not side_files:
        from quantkit.formats.gguf.tokenizer import import_tokenizer

        side_files, token_ids, more = import_tokenizer(header.metadata)
        config, warnings = config | token_ids, warnings + more
    architecture, _ = catalogue.for_config(config, origin)

    tensors = {name: tensor for name, tensor in header.tensors.items() if name not in rope.TENSORS}
    weights = {
        weight.name: weight
        for slot in architecture.slots(header.tensors[EMBEDDING].shape[0])
        for weight in _take(slot, tensors, architecture, compute_dtype(config) or "BF16", float32, origin)
    }
    if config.get("tie_word_embeddings"):
        weights.pop("lm_head.weight", None)  # a copy, for an architecture that cannot tie
    layer_of = {name: name.split(".")[1] if name.startswith("blk.") else "" for name in tensors}
    extra = [name for name, layer in layer_of.items() if layer.isdecimal() and int(layer) >= architecture.layers]
    if unknown := [
        name for name in tensors if name not in extra or not values.get(f"{kind.name}.nextn_predict_layers")
    ]:
        raise CheckpointError(f"{path} holds {some_of(unknown)}, for which its model in transformers has no place.")
    return Checkpoint(
        format=f"gguf:{_label(header)}",
        config=config,
        weights=weights,
        side_files=dict(side_files),
        dropped=[Omission(name, "a layer for multi-token prediction") for name in extra],
        warnings=warnings,
    )


def _label(header: Header) -> str:
    said = header.metadata.get("general.file_type")
    return (said and isinstance(said.data, int) and mixes.LABELS.get(said.data)) or _main_type(header).lower()


def _main_type(header: Header) -> str:
    counts: Counter[str] = Counter()
    for tensor in header.tensors.values():
        counts[tensor.type] += prod(tensor.shape)
    return counts.most_common(1)[0][0]


def _rebuild_config(kind: type[Architecture], header: Header, origin: str) -> Json:
    prefix, vocabulary = f"{kind.name}.", header.tensors[EMBEDDING].shape[0]
    keys = {key.removeprefix(prefix): value.data for key, value in header.metadata.items() if key.startswith(prefix)}
    vectors = {name: _read_vector(name, header.tensors[name]) for name in rope.TENSORS if name in header.tensors}
    config = kind.read_config(Found(Settings(keys | {"vocab_size": vocabulary}, origin), header.tensors, vectors))
    config = {
        "architectures": [kind.models[config["model_type"]].class_name],
        **config,
        "vocab_size": vocabulary,
        "tie_word_embeddings": OUTPUT not in header.tensors,
    }
    return with_compute_dtype(config, main if (main := _main_type(header)) in FLOATS else "BF16")


def _read_vector(name: str, tensor: TensorInfo) -> tuple[float, ...]:
    if tensor.type != "F32" or prod(tensor.shape) > _LONGEST_VECTOR:
        raise CheckpointError(f"{name} in {tensor.path} is {tensor.type} {list(tensor.shape)}, not a short F32 vector.")
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset)
        return struct.unpack(f"<{prod(tensor.shape)}f", file.read(tensor.nbytes))


def _take(
    slot: Slot,
    tensors: dict[str, TensorInfo],
    architecture: Architecture,
    model_dtype: str,
    float32: list[str] | None,
    origin: str,
) -> Iterator[Weight]:
    """Remove the slot's tensors from `tensors`, and give its weights."""
    if len(slot.pieces) > 1 and slot.tensor in tensors:  # an older file, which holds it whole
        slot = slot._replace(transform=None, pieces=())
    shapes = tensors_of(slot)
    if slot.optional and slot.tensor not in tensors:
        return
    for name, shape in shapes.items():
        if name not in tensors:
            raise CheckpointError(f"{origin} lacks {name}, which a {architecture.name} model needs. Fetch it again.")
        found = tensors[name]
        if not same_shape(found.shape, shape):
            raise CheckpointError(f"{name} in {origin} is {list(found.shape)}, where its keys call for {list(shape)}.")
        if (found.type[1:].isdecimal() and found.type not in FLOATS) or (
            len(slot.shape) != 2 and found.type not in FLOATS
        ):
            raise CheckpointError(f"{name} in {origin} is {found.type}, which no model has for it.")
    taken = {name: tensors.pop(name) for name in shapes}
    float_dtype = None
    if all(tensor.type == "F32" and mixes.is_always_f32(name, len(shapes[name])) for name, tensor in taken.items()):
        # GGUF widens these whatever they were. A foreign file does not say, so the role decides.
        is_state = role_of(next(weights_of(slot, taken))) == Role.STATE
        was_float32 = is_state if float32 is None else without_indices(slot.tensor) in float32
        float_dtype = "F32" if was_float32 else model_dtype
    for weight in weights_of(slot, taken, float_dtype):
        yield weight._replace(name=architecture.saved_name(weight.name))
