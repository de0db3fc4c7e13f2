"""From the header of a GGUF file to a `Checkpoint` under Hugging Face names."""

import re
import struct
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from math import isfinite, prod
from pathlib import Path

from quantkit.architectures.gguf import lookup, rope
from quantkit.architectures.gguf.architecture import EMBEDDING, MTP_LAYER, OUTPUT, Architecture, Found, Slot
from quantkit.architectures.gguf.settings import Settings
from quantkit.architectures.precision import compute_dtype, with_compute_dtype
from quantkit.architectures.roles import Role, role_of
from quantkit.core import limits
from quantkit.core.checkpoint import Checkpoint, Json, Omission, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import FETCH_AGAIN, Finding, refusal, refuse
from quantkit.core.names import natural_key, some_of, without_indices
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.originals import restore_originals
from quantkit.formats.gguf.placement import same_shape, tensors_of, weights_of
from quantkit.io.containers.ggml_types import is_quantized
from quantkit.io.containers.gguf import Header, TensorInfo
from quantkit.io.containers.gguf_parts import read_parts
from quantkit.io.files import opened
from quantkit.io.unreadable import an_adapter

_EXTRA = "nextn_predict_layers"


def read_checkpoint(path: Path) -> Checkpoint:
    header, origin = read_parts(path), str(path)
    values = {key: value.data for key, value in header.metadata.items()}
    _require_model(values, header.tensors, origin)
    kind = lookup.by_name(values.get("general.architecture"), origin)
    config, side_files, float32, warnings = restore_originals(header.metadata, origin)
    config = config or _rebuild_config(kind, header, origin)
    if not side_files:
        from quantkit.formats.gguf.tokenizer.importing import import_tokenizer

        side_files, token_ids, more = import_tokenizer(header.metadata)
        config, warnings = config | token_ids, warnings + more
    architecture, _ = lookup.for_config(config, origin)

    if values.get(f"{kind.name}.attention.causal") is False:
        warnings.append(f"{path} turns causal attention off. Only another GGUF file keeps that.")

    tensors = {name: tensor for name, tensor in header.tensors.items() if name not in rope.TENSORS}
    slots = [_as_stored(slot, tensors) for slot in architecture.slots(header.tensors[EMBEDDING].shape[0])]
    left = tensors.keys() - {name for slot, _ in slots for name in tensors_of(slot)}
    extra = {name for name in left if _layer(name) >= architecture.layers and values.get(f"{kind.name}.{_EXTRA}")}
    if unknown := sorted(left - extra, key=natural_key):
        message = f"{path} holds {some_of(unknown)}, which quantkit cannot place in a {kind.name} model."
        raise refusal(Finding("unexpected-tensor", unknown[0], message, "Convert from the original model."))
    weights = {}
    for slot, rows in slots:
        for weight in _weights(slot, tensors, compute_dtype(config) or "BF16", float32, origin):
            name = architecture.saved_name(weight.name)
            weights[name] = (weight.rows(*rows) if rows else weight)._replace(name=name)
    if values.get("quantkit.copied_head") and config.get("tie_word_embeddings"):
        weights.pop("lm_head.weight", None)
    return Checkpoint(
        format=f"gguf:{_label(header)}",
        config=config,
        weights=weights,
        side_files=dict(side_files),
        dropped=[Omission(name, MTP_LAYER) for name in sorted(extra)],
        warnings=warnings,
        native=header,
    )


def _require_model(values: Json, tensors: Mapping[str, TensorInfo], origin: str) -> None:
    purpose = values.get("general.type")
    if purpose == "adapter" or "adapter.type" in values:
        raise an_adapter(origin)
    if purpose == "mmproj" or values.get("general.architecture") == "clip":
        remedy = "Name the language model's file that was published with it."
        raise refuse("no-weights", origin, "is a multimodal projector (mmproj), not a language model", remedy)
    if purpose == "imatrix":
        raise refuse("no-weights", origin, "is an importance matrix, not a model", "Give it to --imatrix.")
    if EMBEDDING not in tensors:
        message = f"{origin} is not a language model: it has no {EMBEDDING}."
        raise refusal(Finding("missing-tensor", EMBEDDING, message, "Name the model's own file."))
    if len(shape := tensors[EMBEDDING].shape) != 2 or 0 in shape:
        raise refuse("wrong-shape", EMBEDDING, f"in {origin} is {list(shape)}, where a matrix is needed")


def _layer(name: str) -> int:
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else -1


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
    config = kind.rebuild_config(Found(Settings(keys | {"vocab_size": vocabulary}, origin), header.tensors, vectors))
    config = {
        "architectures": [kind.models[config["model_type"]].class_name],
        **config,
        **rope.older_spelling(config.get("rope_parameters", {})),
        "vocab_size": vocabulary,
        "tie_word_embeddings": OUTPUT not in header.tensors,
    }
    return with_compute_dtype(config, main if (main := _main_type(header)) in FLOATS else "BF16")


def _read_vector(name: str, tensor: TensorInfo) -> tuple[float, ...]:
    if tensor.type != "F32" or prod(tensor.shape) > limits.GGUF_ROTARY.most // 2:
        fault = f"in {tensor.path} is {tensor.type} {list(tensor.shape)}, not a short F32 vector"
        raise refuse("wrong-shape", name, fault)
    with opened(Path(tensor.path)) as (file, _):
        file.seek(tensor.offset)
        values = struct.unpack(f"<{prod(tensor.shape)}f", file.read(tensor.nbytes))
    if not all(map(isfinite, values)):
        raise refuse("damaged-file", name, f"in {tensor.path} holds NaN or infinity")
    return values


def _as_stored(slot: Slot, tensors: Collection[str]) -> tuple[Slot, tuple[int, int] | None]:
    """The slot as other writers may fill it, and which of its rows are wanted if not all."""
    if len(slot.pieces) > 1 and slot.tensor in tensors:  # whole, in an older file
        return slot._replace(transform=None, pieces=()), None
    for half, name in enumerate(("ffn_gate_exps", "ffn_up_exps")):
        if name in slot.tensor and (fused := slot.tensor.replace(name, "ffn_gate_up_exps")) in tensors:
            rows, columns = slot.shape
            return slot._replace(tensor=fused, shape=(2 * rows, columns)), (half * rows, (half + 1) * rows)
    return slot, None


def _weights(
    slot: Slot, tensors: Mapping[str, TensorInfo], model_dtype: str, float32: list[str] | None, origin: str
) -> Iterable[Weight]:
    if slot.optional and slot.tensor not in tensors:
        return ()
    shapes = tensors_of(slot)
    for name, shape in shapes.items():
        if (found := tensors.get(name)) is None:
            message = f"{origin} lacks {name}, which its keys call for."
            raise refusal(Finding("missing-tensor", name, message, FETCH_AGAIN))
        if not same_shape(found.shape, shape):
            raise refuse(
                "wrong-shape", name, f"in {origin} is {list(found.shape)}, where its keys call for {list(shape)}"
            )
        if found.type not in FLOATS and (not is_quantized(found.type) or len(slot.shape) != 2):
            raise refuse("unknown-dtype", name, f"in {origin} is {found.type}, which no model has for it")
    if not all(tensors[name].type == "F32" and mixes.is_always_f32(name, len(shapes[name])) for name in shapes):
        return weights_of(slot, tensors)
    # GGUF widens these whatever they were. A foreign file does not say, so the role decides.
    is_state = role_of(next(weights_of(slot, tensors))) == Role.STATE
    was_float32 = is_state if float32 is None else without_indices(slot.tensor) in float32
    return weights_of(slot, tensors, "F32" if was_float32 else model_dtype)
