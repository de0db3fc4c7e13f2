"""Read the header of a GGUF file as a `Checkpoint` with Hugging Face tensor names, config and tokenizer files."""

import struct
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from math import isfinite, prod
from operator import ne
from pathlib import Path

from quantkit.architectures.config import compute_dtype, with_compute_dtype
from quantkit.architectures.embeddings import has_lm_class
from quantkit.architectures.gguf import lookup, rope
from quantkit.architectures.gguf.architecture import MTP_COUNT, MTP_LAYER, Architecture, GgufContents
from quantkit.architectures.roles import Role, role_of
from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import EMBEDDING, MTP_PROJECTION, OUTPUT, Slot
from quantkit.core import limits
from quantkit.core.checkpoint import Checkpoint, Json, Omission, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import FETCH_AGAIN, Finding, refusal, refuse
from quantkit.core.names import natural_key, some_of, without_indices
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.attention import CAUSAL
from quantkit.formats.gguf.fused import Unfused, fused_parts, unfuse
from quantkit.formats.gguf.mix_rules import layer_of
from quantkit.formats.gguf.mtp import with_mtp_layers
from quantkit.formats.gguf.originals import STAND_INS, restore_originals
from quantkit.formats.gguf.pooling import import_pooling
from quantkit.formats.gguf.scalars import read_scalars
from quantkit.formats.gguf.slots import slot_weights, tensor_shapes
from quantkit.formats.gguf.tensor_scales import TensorScales
from quantkit.formats.gguf.unknown_keys import check_weights_are_plain
from quantkit.io.containers.ggml_types import is_quantized
from quantkit.io.containers.gguf import Header, TensorInfo
from quantkit.io.containers.gguf_parts import read_parts
from quantkit.io.files import opened
from quantkit.io.unreadable import adapter_error


def read_checkpoint(path: Path) -> Checkpoint:
    header, origin = read_parts(path), str(path)
    values = {key: value.data for key, value in header.metadata.items()}
    _check_is_language_model(values, header.tensors, origin)
    family = lookup.by_name(values.get("general.architecture"), origin)
    check_weights_are_plain(header, origin)
    config, side_files, float32, warnings = restore_originals(header.metadata, origin)
    config = config or _rebuild_config(family, header, origin)
    if not side_files:
        from quantkit.formats.gguf.tokenizer.importing import import_tokenizer

        side_files, token_ids, tokenizer_warnings = import_tokenizer(header.metadata)
        config, warnings = config | token_ids, warnings + tokenizer_warnings
    if values.get(f"{family.name}.{CAUSAL}") is False:
        config = config | {"is_causal": False}
    architecture = lookup.for_config(config, origin)
    side_files = side_files | import_pooling(values, family.name, architecture.hidden)

    architecture.find_mtp_layers(lambda slot: slot.tensor in header.tensors)
    stored = {name: tensor for name, tensor in header.tensors.items() if name not in rope.TENSORS}
    slots = [_adapt_slot(slot, stored) for slot in architecture.slots(header.tensors[EMBEDDING].shape[0])]
    expected = {name: shape for slot in slots for name, shape in tensor_shapes(slot).items()}
    unfused = unfuse(family, stored, expected)
    scales = TensorScales(family, stored, slots)
    unused = unfused.tensors.keys() - expected - scales.names
    has_mtp = values.get(f"{family.name}.{MTP_COUNT}")
    mtp = {name for name in unused if has_mtp and layer_of(name) >= architecture.layers}
    if unknown := sorted(unused - mtp, key=natural_key):
        message = f"{path} holds {some_of(unknown)}, which quantkit does not expect in a {family.name} model."
        raise refusal(Finding("unexpected-tensor", unknown[0], message, "Convert from the original model."))
    weights = {}
    for slot in slots:
        for weight in scales.apply(
            slot, _read_weights(slot, unfused, compute_dtype(config) or "BF16", float32, origin)
        ):
            name = architecture.saved_name(weight.name)
            weights[name] = weight._replace(name=name)
    weights |= {weight.name: weight for weight in read_scalars(header, architecture, origin)}
    if values.get("quantkit.copied_head") and (config.get("tie_word_embeddings") or not has_lm_class(config)):
        weights.pop("lm_head.weight", None)
    for name in architecture.stand_ins().keys() & str(values.get(STAND_INS, "")).split():
        weights.pop(architecture.saved_name(name), None)
    return Checkpoint(
        format=f"gguf:{_mix_name(header)}",
        config=config,
        weights=weights,
        side_files=dict(side_files),
        dropped=[Omission(name, MTP_LAYER) for name in sorted(mtp)] + scales.dropped,
        warnings=warnings,
        native=header,
    )


def _check_is_language_model(values: Json, tensors: Mapping[str, TensorInfo], origin: str) -> None:
    file_kind = values.get("general.type")
    if file_kind == "adapter" or "adapter.type" in values:
        raise adapter_error(origin)
    if file_kind == "mmproj" or values.get("general.architecture") == "clip":
        remedy = "Name the language model's file that was published with it."
        raise refuse("no-weights", origin, "is a multimodal projector (mmproj), not a language model", remedy)
    if file_kind == "imatrix":
        raise refuse("no-weights", origin, "is an importance matrix, not a model", "Give it to --imatrix.")
    if EMBEDDING not in tensors:
        message = f"{origin} is not a language model: it has no {EMBEDDING}."
        raise refusal(Finding("missing-tensor", EMBEDDING, message, "Name the model's own file."))
    if len(shape := tensors[EMBEDDING].shape) != 2 or 0 in shape:
        raise refuse("wrong-shape", EMBEDDING, f"in {origin} is {list(shape)}, where a matrix is needed")


def _mix_name(header: Header) -> str:
    """Return the name of the mix in `general.file_type`, or else of the type that stores the most weights."""
    stated = header.metadata.get("general.file_type")
    name = stated and isinstance(stated.data, int) and mixes.FILE_TYPE_NAMES.get(stated.data)
    if name == "mxfp4_moe" and any(
        each.type == "MXFP4" and "_exps." not in key for key, each in header.tensors.items()
    ):
        return "mxfp4"  # llama.cpp has one file type for both
    return name or _main_type(header).lower()


def _main_type(header: Header) -> str:
    counts: Counter[str] = Counter()
    for tensor in header.tensors.values():
        counts[tensor.type] += prod(tensor.shape)
    return counts.most_common(1)[0][0]


def _rebuild_config(family: type[Architecture], header: Header, origin: str) -> Json:
    prefix, vocab_size = f"{family.name}.", header.tensors[EMBEDDING].shape[0]
    metadata = with_mtp_layers(header.metadata, family.name, 0)
    keys = {key.removeprefix(prefix): value.data for key, value in metadata.items() if key.startswith(prefix)}
    names = {*header.tensors, *(part for _, parts in fused_parts(family, header.tensors) for part in parts)}
    vectors = {name: _read_vector(name, header.tensors[name]) for name in rope.TENSORS if name in header.tensors}
    config = family.rebuild_config(GgufContents(Settings(keys | {"vocab_size": vocab_size}, origin), names, vectors))
    if mtp_layers := sum(name.endswith(MTP_PROJECTION) for name in names):
        config[family.mtp_key] = mtp_layers
    config = {
        "architectures": [lookup.class_name(config)],
        "pad_token_id": None,  # or transformers assumes the published model's, which may be beyond the vocabulary
        **config,
        **rope.legacy_rope_keys(config.get("rope_parameters", {})),
        "vocab_size": vocab_size,
        "tie_word_embeddings": OUTPUT not in header.tensors,
    }
    return with_compute_dtype(config, main if (main := _main_type(header)) in FLOATS else "BF16")


def _read_vector(name: str, tensor: TensorInfo) -> tuple[float, ...]:
    if tensor.type != "F32" or prod(tensor.shape) > limits.GGUF_ROTARY.max // 2:
        fault = f"in {tensor.path} is {tensor.type} {list(tensor.shape)}, not a short F32 vector"
        raise refuse("wrong-shape", name, fault)
    with opened(Path(tensor.path)) as (file, _):
        file.seek(tensor.offset)
        values = struct.unpack(f"<{prod(tensor.shape)}f", file.read(tensor.nbytes))
    if not all(map(isfinite, values)):
        raise refuse("damaged-file", name, f"in {tensor.path} holds NaN or infinity")
    return values


def _adapt_slot(slot: Slot, tensors: Collection[str]) -> Slot:
    """Take a weight whole if the file has not split it into the slot's pieces, as older files store MLA's attn_kv_b."""
    whole = len(slot.pieces) > 1 and slot.tensor in tensors and slot.tensor not in dict(slot.pieces)
    return slot._replace(transform=None, pieces=()) if whole else slot


def _read_weights(
    slot: Slot, file: Unfused, model_dtype: str, float32: list[str] | None, origin: str
) -> Iterable[Weight]:
    """Check the slot's tensors and return its weights. `float32` is as in `Originals`."""
    tensors, shapes = file.tensors, tensor_shapes(slot)
    if slot.optional and shapes.keys().isdisjoint(tensors):
        return ()
    view = partial(slot_weights, slot, tensors, expert_bytes=file.expert_bytes.get(slot.tensor))
    for name, shape in shapes.items():
        if (found := tensors.get(name)) is None:
            message = f"{origin} lacks {name}, which its keys call for."
            raise refusal(Finding("missing-tensor", name, message, FETCH_AGAIN))
        # ggml ignores leading axes of length 1, and converters differ in whether they write them.
        if prod(found.shape) != prod(shape) or any(map(ne, found.shape[::-1], shape[::-1])):
            fault = f"in {origin} is {list(found.shape)}, where its keys call for {list(shape)}"
            raise refuse("wrong-shape", name, fault)
        holds_weights = found.type in FLOATS or (is_quantized(found.type) and len(slot.shape) == 2)
        if not (found.type == mixes.INDICES if mixes.is_index_table(name) else holds_weights):
            raise refuse("unknown-dtype", name, f"in {origin} is {found.type}, which this tensor cannot be")
    is_state = role_of(next(view())) == Role.STATE
    kept_f32 = (is_state or mixes.is_always_f32(name, len(shape)) for name, shape in shapes.items())
    if not (all(kept_f32) and all(tensors[name].type == "F32" for name in shapes)):
        return view()
    # GGUF stores these tensors as F32. Other converters record no original dtype, so it is guessed by role.
    was_float32 = is_state if float32 is None else without_indices(slot.tensor) in float32
    return view("F32" if was_float32 else model_dtype)
