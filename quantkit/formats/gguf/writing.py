"""Laying out a checkpoint as one GGUF file, or as its parts."""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

from quantkit.architectures.config import compute_dtype, with_compute_dtype
from quantkit.checkpoint import Checkpoint, Omission
from quantkit.containers.ggml_types import GGML_TYPES
from quantkit.containers.gguf import Metadata, TensorInfo, Value
from quantkit.containers.gguf_parts import lay_out_parts
from quantkit.errors import CheckpointError, UsageError
from quantkit.format import Request
from quantkit.formats.gguf import catalogue, mixes
from quantkit.formats.gguf.architecture import Architecture
from quantkit.formats.gguf.choices import choose, traits_of
from quantkit.formats.gguf.gathering import Gathered, gather
from quantkit.formats.gguf.imatrix import read_imatrix
from quantkit.formats.gguf.options import GgufOptions
from quantkit.formats.gguf.originals import keep_originals
from quantkit.formats.gguf.placement import tensors_of, weights_of
from quantkit.formats.gguf.rope import Description
from quantkit.formats.gguf.tokenizer import export_tokenizer, safe_name
from quantkit.formats.hf.quantized import stored_dtype, unused_input_scales
from quantkit.inventory import CONFIG
from quantkit.jsonfiles import dump_json, read_json
from quantkit.layout import Layout, Transfer
from quantkit.names import some_of, without_indices
from quantkit.stored import StoredTensor

_GENERATION = "generation_config.json"
_SAMPLING = {
    "temperature": ("temp", "f32"),
    "top_k": ("top_k", "i32"),
    "top_p": ("top_p", "f32"),
    "min_p": ("min_p", "f32"),
}


def lay_out(checkpoint: Checkpoint, request: Request) -> Layout:
    assert isinstance(request.options, GgufOptions)
    mix = mixes.ALIASES.get(request.variant, request.variant)
    if mix == "q2_k_s" and not request.imatrix:
        raise UsageError("gguf:q2_k_s is too coarse to be useful without --imatrix. Give one, or use gguf:q2_k.")
    config = catalogue.language_config(checkpoint.config)
    architecture, class_name = catalogue.for_config(config, CONFIG)
    description = architecture.describe()
    gathered = gather(checkpoint, architecture)
    imatrix = read_imatrix(request.imatrix) if request.imatrix else {}
    traits = traits_of(architecture, description, gathered, bool(imatrix))
    model_dtype = compute_dtype(checkpoint.config) or stored_dtype(checkpoint)
    choices = choose(mix, gathered, traits, request.options, request.skip, model_dtype)

    tokenizer = export_tokenizer(checkpoint, gathered.vocabulary)
    metadata = _general(architecture, mix, safe_name(request.model_name, tokenizer.metadata)) | _sampling(checkpoint)
    description.keys["vocab_size"] = Value("u32", gathered.vocabulary)  # needed where there is no tokenizer
    metadata |= {f"{architecture.name}.{key}": value for key, value in description.keys.items()} | tokenizer.metadata
    if config is not checkpoint.config:
        config = config | {"architectures": [class_name], "tie_word_embeddings": gathered.tied}
    config = config if compute_dtype(config) else with_compute_dtype(config, model_dtype)
    metadata |= keep_originals(checkpoint, config, _float32(gathered), metadata)
    metadata["quantkit.provenance"] = Value("string", dump_json(request.provenance, indent=None).decode())
    if request.imatrix:
        metadata["quantize.imatrix.file"] = Value("string", request.imatrix.name)
        metadata["quantize.imatrix.entries_count"] = Value("u32", len(imatrix))

    shapes = {name: shape for slot in gathered.slots for name, shape in tensors_of(slot).items()}
    tensors = {name: TensorInfo(choices.types[name], shape) for name, shape in shapes.items()}
    files, placed = lay_out_parts(request.stem, metadata, _packed(description), tensors, request.max_shard_bytes)
    reason = "GGUF has no place for it"
    return Layout(
        files,
        list(_transfers(gathered, placed, imatrix)),
        kept=choices.kept,
        dropped=[
            *gathered.dropped,
            *unused_input_scales(checkpoint, reason),
            *(Omission(name, reason) for name in checkpoint.kv_scales),
        ],
        notes=[f"It is split into {len(files)} files. Give llama.cpp {files[-1].name}."] if len(files) > 1 else [],
        warnings=[
            *description.warnings,
            *tokenizer.warnings,
            *choices.warnings,
            *(_imatrix_warnings(request.imatrix, imatrix, tensors) if request.imatrix else ()),
        ],
    )


def _general(architecture: Architecture, mix: str, name: str) -> Metadata:
    return {
        "general.architecture": Value("string", architecture.name),
        "general.type": Value("string", "model"),
        "general.name": Value("string", name),
        "general.file_type": Value("u32", mixes.MIXES[mix].file_type),
        "general.quantization_version": Value("u32", 2),
    }


def _sampling(checkpoint: Checkpoint) -> Metadata:
    config = read_json(checkpoint.side_files.get(_GENERATION, b"{}"), _GENERATION)
    return {
        f"general.sampling.{key}": Value(kind, int(value) if kind == "i32" else float(value))
        for name, (key, kind) in _SAMPLING.items()
        if isinstance(value := config.get(name), int | float) and 0 <= value < 1 << 31
    }


def _packed(description: Description) -> dict[str, bytes]:
    return {name: struct.pack(f"<{len(values)}f", *values) for name, values in description.vectors.items()}


def _float32(gathered: Gathered) -> list[str]:
    slots = (slot for slot, weights in gathered.slots.items() if weights[0].encoding.value_dtype == "F32")
    return sorted({without_indices(slot.tensor) for slot in slots})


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
    searched = [name for name, each in tensors.items() if GGML_TYPES[each.type].block_size > 1 and each.type != "Q8_0"]
    if not searched:
        return [f"{path.name} changes nothing: no tensor of this output has a type that is searched."]
    if not imatrix.keys() & tensors.keys():
        raise CheckpointError(f"{path} has no entry for any tensor of this model. It was made for another.")
    by_head = (".attn_k_b.", ".attn_v_b.")  # their entries are per head, which a row of importances cannot say
    unweighted = [name for name in searched if name not in imatrix or any(part in name for part in by_head)]
    unweighted = [name for name in unweighted if name.startswith("blk.")]
    return [f"{path.name} gives no importances for {some_of(unweighted)}."] if unweighted else []
