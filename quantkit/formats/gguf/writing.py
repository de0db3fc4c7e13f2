"""Plan a GGUF output, as one file or split into several: its metadata, and where each weight goes."""

import struct
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from quantkit.architectures.config import model_dtype_of
from quantkit.architectures.gguf import lookup
from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.gguf.rows import importance_names
from quantkit.architectures.gguf.transforms import Plus
from quantkit.architectures.settings import Description
from quantkit.architectures.side_files import TOKENIZER, side_json
from quantkit.architectures.slots import EMBEDDING, OUTPUT, OUTPUT_NORM
from quantkit.core.checkpoint import Checkpoint, Omission, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import CheckpointError, Finding
from quantkit.core.layout import Importance, Layout, Transfer
from quantkit.core.losses import HEAD_LOST, MODEL_DIFFERS, TOKENIZER_DIFFERS, accept_losses
from quantkit.core.names import some_of
from quantkit.core.stored_tensor import StoredTensor
from quantkit.core.units import Unit
from quantkit.encodings.dense import is_dense
from quantkit.encodings.ggml_writable import ggml_encoding
from quantkit.formats.base import Request
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.attention import fit_attention
from quantkit.formats.gguf.card_keys import card_keys
from quantkit.formats.gguf.language_model import assign_language_model, split_language_model
from quantkit.formats.gguf.mix_rules import layer_of, needs_importance
from quantkit.formats.gguf.mtp import find_source_mtp_layers, with_mtp_layers
from quantkit.formats.gguf.originals import store_originals
from quantkit.formats.gguf.pooling import export_pooling
from quantkit.formats.gguf.projector.writing import lay_out_projector
from quantkit.formats.gguf.repair import header_to_repair, lay_out_copy, with_source_tensor_keys
from quantkit.formats.gguf.replacing import old_output_files
from quantkit.formats.gguf.slots import Assignment, slot_weights, tensor_shapes
from quantkit.formats.gguf.tensor_scales import TensorScales, with_scales
from quantkit.formats.gguf.tensor_types import choose_tensor_types, free_units, model_traits, nearest_mix
from quantkit.formats.gguf.tokenizer.exporting import export_tokenizer
from quantkit.formats.gguf.tokenizer.special import safe_name, with_missing_stop_tokens
from quantkit.formats.gguf.tokenizer.vocabulary import PREFIX, TokenizerMismatch
from quantkit.formats.tied_head import is_copy
from quantkit.io.containers.ggml_types import is_quantized
from quantkit.io.containers.gguf import Header, Metadata, TensorInfo, Value
from quantkit.io.containers.gguf_parts import lay_out_parts
from quantkit.io.files import CARD, CONFIG, GENERATION_CONFIG
from quantkit.io.model_card import read_card

_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_NOT_CARRIED_OVER = ("split.", "quantize.", "quantkit.", "general.alignment")


class _Model(NamedTuple):
    architecture: Architecture
    description: Description
    assigned: Assignment
    towers: Mapping[str, Weight]


def _assign(checkpoint: Checkpoint, request: Request) -> _Model:
    text, towers = split_language_model(checkpoint)
    architecture = lookup.for_config(lookup.language_config(checkpoint.config), CONFIG)
    if request.options_as(mixes.GgufOptions).mtp:
        find_source_mtp_layers(text, architecture)
    description = architecture.describe()
    return _Model(architecture, description, assign_language_model(checkpoint, text, architecture), towers)


def units(checkpoint: Checkpoint, request: Request) -> list[Unit]:
    return list(free_units(_assign(checkpoint, request).assigned, request, model_dtype_of(checkpoint)))


def lay_out(checkpoint: Checkpoint, request: Request) -> Layout:
    """Plan the model's files and any projector. Without a variant, `--size` or `--recipe` gives the types."""
    mix = mixes.ALIASES.get(request.variant, request.variant)
    to_repair = header_to_repair(checkpoint, mix, request) if mix else None
    config = lookup.language_config(checkpoint.config)
    architecture, description, assigned, towers = model = _assign(checkpoint, request)
    mix = mix or nearest_mix(assigned, request, model_dtype_of(checkpoint))
    pooling = export_pooling(checkpoint, architecture.name)
    is_gguf = isinstance(checkpoint.native, Header)
    if not is_gguf:  # llama.cpp runs a GGUF source's keys as they are, so carrying them over loses nothing
        fit_attention(architecture, description, request.allow)

    metadata, key_warnings = _standard_keys(checkpoint, model, request)
    metadata |= pooling.keys | assigned.keys
    metadata["general.file_type"] = Value("u32", mixes.MIXES[mix].file_type)
    metadata["general.quantization_version"] = Value("u32", 2)
    if to_repair:
        metadata = with_source_tensor_keys(metadata, to_repair, architecture.name)
    if config is not checkpoint.config:
        class_name = lookup.class_name(dict(architecture.config.values))
        config = config | {"architectures": [class_name], "tie_word_embeddings": assigned.tied}
    elif assigned.unplaced_head:
        config = config | {"tie_word_embeddings": True}
    metadata |= store_originals(checkpoint, config, assigned, metadata, request.provenance)

    if to_repair:
        layout = lay_out_copy(to_repair, mix, metadata, request)
    else:
        layout = _lay_out_mix(checkpoint, model, mix, metadata, request)
    head_losses, head_notes = _check_unplaced_head(architecture, assigned)
    projector, in_tower = lay_out_projector(checkpoint, towers, mix, metadata, request)
    in_images = [*description.image_differences, *in_tower] if projector.files else []
    losses = [*head_losses, *pooling.losses, *([] if is_gguf else _differences(description, in_images, key_warnings))]
    warnings = [*accept_losses(losses, request.allow), *description.warnings, *key_warnings, *layout.warnings]
    *parts, first = layout.files
    notes = [f"The output is split into {1 + len(parts)} files. Give llama.cpp {first.name}."] if parts else []
    source_name = request.provenance.get("source", {}).get("name", "")
    files = [*projector.files, *layout.files]
    replaces = partial(old_output_files, request.stem, [file.name for file in files], source_name)
    return Layout(
        [*files[:-1], first._replace(replaces=replaces)],
        layout.transfers + projector.transfers,
        options=projector.options,
        kept=layout.kept + projector.kept,
        dropped=layout.dropped + projector.dropped,
        notes=[*notes, *projector.notes, *head_notes, *pooling.notes, *layout.notes],
        warnings=list(dict.fromkeys([*warnings, *projector.warnings])),
        types=layout.types,
        needs_calibration=layout.needs_calibration,
    )


def _check_unplaced_head(architecture: Architecture, assigned: Assignment) -> tuple[list[Finding], list[str]]:
    """Return the loss of a trained head that the file has no place for, or the note for a copy of the embedding."""
    if not (head := assigned.unplaced_head):
        return [], []
    [embedding] = next(weights for slot, weights in assigned.slots.items() if slot.tensor == EMBEDDING)
    if is_copy(head, embedding):
        return [], [f"{head.name} is a copy of the embedding, so it is stored once."]
    message = (
        f"{head.name} differs from {embedding.name}, and llama.cpp's {architecture.name} has no place for a head of "
        "its own, so the GGUF is another model."
    )
    return [Finding(HEAD_LOST, head.name, message, "A safetensors format keeps the head.")], []


def _differences(description: Description, in_images: list[str], tokenizer_warnings: list[str]) -> Iterator[Finding]:
    remedy = "A safetensors format keeps the model as it is."
    for message in description.differences:
        yield Finding(MODEL_DIFFERS, CONFIG, message, remedy)
    for message in in_images:
        yield Finding(MODEL_DIFFERS, CONFIG, message, "For the language model alone, pass -o mmproj=none.")
    for message in tokenizer_warnings:
        if isinstance(message, TokenizerMismatch):
            yield Finding(TOKENIZER_DIFFERS, TOKENIZER, str(message), remedy)


def _lay_out_mix(checkpoint: Checkpoint, model: _Model, mix: str, metadata: Metadata, request: Request) -> Layout:
    architecture, description, assigned, _ = model
    imatrix = request.importance
    traits = model_traits(architecture, description, assigned, bool(imatrix) or request.calibrated)
    tensors, kept, warnings = choose_tensor_types(mix, assigned, traits, request, model_dtype_of(checkpoint))
    if request.imatrix:
        metadata["quantize.imatrix.file"] = Value("string", request.imatrix.name)
        metadata["quantize.imatrix.entries_count"] = Value("u32", len(imatrix))

    vectors = {name: struct.pack(f"<{len(values)}f", *values) for name, values in description.vectors.items()}
    files, placed = lay_out_parts(request.stem, metadata, vectors, with_scales(tensors), request.max_shard_bytes)
    transfers = list(_transfers(assigned, placed, TensorScales(type(architecture), placed, assigned.slots), imatrix))
    coarse = _coarse_tensors(assigned, tensors, mix, transfers, architecture.layers)
    if request.imatrix:
        warnings += _imatrix_warnings(request.imatrix, imatrix, tensors)
        if missing := [name for name in coarse if not _is_per_head(name)]:
            raise CheckpointError(
                f"{request.imatrix.name} gives no importances for {some_of(missing)}, and {tensors[missing[0]].type} "
                "is too coarse without them. Use --calibrate auto in its place, or pin a finer type with -o types."
            )
    elif coarse and request.plain_rounding:
        warnings.append("These types lose much more without calibration. llama-quantize refuses to write them so.")
    scales = [Omission(name, "GGUF has no place for it") for name in checkpoint.calibrated_scales]
    return Layout(
        files,
        transfers,
        kept=kept,
        dropped=assigned.dropped + scales,
        warnings=warnings,
        types=mixes.recipe_types(tensors),
        needs_calibration=tensors[coarse[0]].type if coarse and not request.imatrix else None,
    )


def _coarse_tensors(
    assigned: Assignment, tensors: Mapping[str, TensorInfo], mix: str, transfers: list[Transfer], layers: int
) -> list[str]:
    """Return the tensors that would be rounded to a type which needs importances, and have none.

    MTP layers do not count. They only draft tokens, and no calibration runs them.
    """
    plain = {
        each.source.name for each in transfers if each.source.encoding != each.target.encoding and not each.importance
    }
    return [
        name
        for slot, weights in assigned.slots.items()
        for name in tensor_shapes(slot)
        if needs_importance(name, tensors[name].type, mix) and weights[0].name in plain and layer_of(name) < layers
    ]


def _is_per_head(name: str) -> bool:
    """Whether the tensor has a matrix for each head or group, which one row of importances cannot describe."""
    return any(part in name for part in (".attn_k_b.", ".attn_v_b.", ".attn_output_a."))


def _transfers(
    assigned: Assignment, placed: Mapping[str, TensorInfo], scales: TensorScales, imatrix: Mapping[str, StoredTensor]
) -> Iterator[Transfer]:
    """Pair each source weight with its place in the output, and with its row of the importance matrix."""
    head = OUTPUT if OUTPUT in placed else EMBEDDING
    for slot, sources in assigned.slots.items():
        name = next((each for each in importance_names(slot) if each in imatrix), "")
        if sums := imatrix.get(name):
            expected = len(sources), placed[name].shape[-1]
            if sums.shape[0] != expected[0] * expected[1]:
                raise CheckpointError(
                    f"{sums.path} has {sums.shape[0]:,} values for {name}, which needs "
                    f"{expected[0] * expected[1]:,}. It was made for another model."
                )
            sums = sums.reshaped(expected)
        for index, (source, target) in enumerate(
            zip(sources, scales.apply(slot, slot_weights(slot, placed)), strict=True)
        ):
            importance = Importance(sums.at(index)) if sums and target.encoding.quantized else None
            if slot.tensor == head and not sums and _is_searched(placed[head], weighted=False):
                importance = _head_importance(assigned, source)
            yield Transfer(source, target._replace(name=source.name), importance=importance)


def _is_searched(tensor: TensorInfo, weighted: bool) -> bool:
    """Whether the encoder searches for this tensor's scales. Only such a search uses the importance."""
    return is_quantized(tensor.type) and ggml_encoding(tensor.type).depends_on_device(weighted)


def _head_importance(assigned: Assignment, head: Weight) -> Importance | None:
    """Estimate the head's importance from the final norm, whose largest weights mark the largest activations."""
    slot = next((slot for slot in assigned.slots if slot.tensor == OUTPUT_NORM), None)
    if slot is None:
        return None
    [norm] = assigned.slots[slot]
    [stored, *others] = norm.parts.values()
    stored = stored.at(0) if len(stored.shape) == 2 else stored  # a GGUF source may hold a vector as one row
    if others or stored.shape != head.shape[1:] or stored.dtype not in FLOATS:
        return None
    adds_offset = is_dense(norm)  # a GGUF source has stored the sum already
    return Importance(stored, slot.transform.amount if adds_offset and isinstance(slot.transform, Plus) else 0.0)


def _imatrix_warnings(path: Path, imatrix: Mapping[str, StoredTensor], tensors: Mapping[str, TensorInfo]) -> list[str]:
    searched = [name for name, each in tensors.items() if _is_searched(each, weighted=True)]
    if not searched:
        return [f"{path.name} changes nothing: none of this output's tensor types uses an importance matrix."]
    if not imatrix.keys() & tensors.keys():
        raise CheckpointError(f"{path} has no entry for any tensor of this model. It was made for another model.")
    unweighted = [name for name in searched if name not in imatrix or _is_per_head(name)]
    unweighted = [name for name in unweighted if name.startswith("blk.")]
    return [f"{path.name} gives no importances for {some_of(unweighted)}."] if unweighted else []


def _standard_keys(checkpoint: Checkpoint, model: _Model, request: Request) -> tuple[Metadata, list[str]]:
    """Return llama.cpp's keys, and warnings. A GGUF source's keys carry over, as they can say more than a config."""
    architecture, description, assigned, _ = model
    keys: Metadata = {
        "general.architecture": Value("string", architecture.name),
        "general.type": Value("string", "model"),
    }
    described = description.keys | {"vocab_size": Value("u32", assigned.vocab_size)}  # for files with no tokenizer
    described = {f"{architecture.name}.{key}": value for key, value in described.items()}
    if isinstance(checkpoint.native, Header):
        source = with_mtp_layers(checkpoint.native.metadata, architecture.name, architecture.mtp_layers)
        carried = {key: value for key, value in source.items() if not key.startswith(_NOT_CARRIED_OVER)}
        if PREFIX + "tokens" not in carried:
            carried.setdefault(PREFIX + "model", Value("string", "none"))  # llama.cpp always requires this key
        if (stated := carried.get(key := f"{architecture.name}.context_length")) and stated.kind == "u32":
            described[key] = stated  # it may have been cut to a sliding window
        if request.is_named:
            carried["general.name"] = Value("string", safe_name(request.model_name, carried))
        return with_missing_stop_tokens(checkpoint, keys | carried | described), []
    tokenizer = export_tokenizer(checkpoint, assigned.vocab_size)
    keys["general.name"] = Value("string", safe_name(request.model_name, tokenizer.metadata))
    card = read_card(checkpoint.side_files.get(CARD))
    keys |= card_keys(card) | _sampling_keys(checkpoint)
    return keys | described | tokenizer.metadata, [*tokenizer.warnings, *filter(None, [card.warning])]


def _sampling_keys(checkpoint: Checkpoint) -> Metadata:
    config = side_json(checkpoint, GENERATION_CONFIG)
    return {
        f"general.sampling.{key}": Value("i32", int(value)) if key == "top_k" else Value("f32", float(value))
        for name, key in _SAMPLING.items()
        if isinstance(value := config.get(name), int | float) and 0 <= value < 1 << 31
    }
