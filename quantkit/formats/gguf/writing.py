"""Laying out a checkpoint as one GGUF file, or as its parts."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from quantkit.architectures.gguf import lookup
from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.gguf.settings import Description
from quantkit.architectures.precision import model_dtype_of
from quantkit.core.checkpoint import Checkpoint, Omission
from quantkit.core.errors import CheckpointError, UsageError
from quantkit.core.layout import Layout, Transfer
from quantkit.core.names import some_of
from quantkit.core.stored_tensor import StoredTensor
from quantkit.formats.base import Request
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.gathering import Gathered, gather
from quantkit.formats.gguf.metadata import own_keys, standard_keys
from quantkit.formats.gguf.options import GgufOptions
from quantkit.formats.gguf.placement import tensors_of, weights_of
from quantkit.formats.gguf.repair import header_to_repair, lay_out_copy, with_keys_of_tensors
from quantkit.formats.gguf.tensor_types import choose, traits_of
from quantkit.io.containers.ggml_types import is_quantized
from quantkit.io.containers.gguf import Metadata, TensorInfo, Value
from quantkit.io.containers.gguf_parts import lay_out_parts
from quantkit.io.inventory import CONFIG
from quantkit.kernels.ggml import is_searched


def lay_out(checkpoint: Checkpoint, request: Request) -> Layout:
    mix = mixes.ALIASES.get(request.variant, request.variant)
    repaired = header_to_repair(checkpoint, mix, request)
    if mix == "q2_k_s" and not (request.imatrix or request.calibrated or repaired):
        raise UsageError(
            "gguf:q2_k_s is too coarse to be useful without --imatrix or --calibrate. Give one, or use q2_k."
        )
    config = lookup.language_config(checkpoint.config)
    architecture, class_name = lookup.for_config(config, CONFIG)
    description = architecture.describe()
    gathered = gather(checkpoint, architecture)
    model_dtype = model_dtype_of(checkpoint)

    metadata, key_warnings = standard_keys(checkpoint, architecture, description, gathered, request)
    metadata["general.file_type"] = Value("u32", mixes.MIXES[mix].file_type)
    metadata["general.quantization_version"] = Value("u32", 2)
    if repaired:
        metadata = with_keys_of_tensors(metadata, repaired, architecture.name)
    if config is not checkpoint.config:
        config = config | {"architectures": [class_name], "tie_word_embeddings": gathered.tied}
    metadata |= own_keys(checkpoint, config, gathered, model_dtype, metadata, request)

    if repaired:
        layout = lay_out_copy(repaired, mix, metadata, request)
    else:
        layout = _lay_out_mix(checkpoint, architecture, description, gathered, mix, metadata, request)
    files = layout.files
    split = [f"It is split into {len(files)} files. Give llama.cpp {files[-1].name}."] if len(files) > 1 else []
    warnings = [*description.warnings, *key_warnings, *layout.warnings]
    return replace(layout, notes=[*split, *layout.notes], warnings=warnings)


def _lay_out_mix(
    checkpoint: Checkpoint,
    architecture: Architecture,
    description: Description,
    gathered: Gathered,
    mix: str,
    metadata: Metadata,
    request: Request,
) -> Layout:
    imatrix = request.importance
    traits = traits_of(architecture, description, gathered, bool(imatrix) or request.calibrated)
    choices = choose(mix, gathered, traits, request.options_as(GgufOptions), request.skip, model_dtype_of(checkpoint))
    if request.imatrix:
        metadata["quantize.imatrix.file"] = Value("string", request.imatrix.name)
        metadata["quantize.imatrix.entries_count"] = Value("u32", len(imatrix))

    shapes = {name: shape for slot in gathered.slots for name, shape in tensors_of(slot).items()}
    tensors = {name: TensorInfo(choices.types[name], shape) for name, shape in shapes.items()}
    files, placed = lay_out_parts(request.stem, metadata, _packed(description), tensors, request.max_shard_bytes)
    return Layout(
        files,
        list(_transfers(gathered, placed, imatrix)),
        kept=choices.kept,
        dropped=[
            *gathered.dropped,
            *(Omission(name, "GGUF has no place for it") for name in checkpoint.calibrated_scales),
        ],
        warnings=[
            *choices.warnings,
            *(_imatrix_warnings(request.imatrix, imatrix, tensors) if request.imatrix else ()),
        ],
    )


def _packed(description: Description) -> dict[str, bytes]:
    return {name: struct.pack(f"<{len(values)}f", *values) for name, values in description.vectors.items()}


def _transfers(
    gathered: Gathered, placed: Mapping[str, TensorInfo], imatrix: Mapping[str, StoredTensor]
) -> Iterator[Transfer]:
    for slot, sources in gathered.slots.items():
        sums = imatrix.get(slot.tensor) if slot.tensor in placed else None
        if sums:
            expected = len(sources), placed[slot.tensor].shape[-1]
            if sums.shape[0] != expected[0] * expected[1]:
                raise CheckpointError(
                    f"{sums.path} has {sums.shape[0]:,} values for {slot.tensor}, which needs "
                    f"{expected[0] * expected[1]:,}. It was made for another model."
                )
            sums = sums.reshaped(expected)
        for index, (source, target) in enumerate(zip(sources, weights_of(slot, placed), strict=True)):
            importance = sums.at(index) if sums and target.encoding.quantized else None
            yield Transfer(source, target._replace(name=source.name), importance=importance)


def _imatrix_warnings(path: Path, imatrix: Mapping[str, StoredTensor], tensors: Mapping[str, TensorInfo]) -> list[str]:
    searched = [name for name, each in tensors.items() if is_quantized(each.type) and is_searched(each.type, True)]
    if not searched:
        return [f"{path.name} changes nothing: no tensor of this output has a type that is searched."]
    if not imatrix.keys() & tensors.keys():
        raise CheckpointError(f"{path} has no entry for any tensor of this model. It was made for another.")
    by_head = (".attn_k_b.", ".attn_v_b.")  # their entries are per head, which a row of importances cannot say
    unweighted = [name for name in searched if name not in imatrix or any(part in name for part in by_head)]
    unweighted = [name for name in unweighted if name.startswith("blk.")]
    return [f"{path.name} gives no importances for {some_of(unweighted)}."] if unweighted else []
