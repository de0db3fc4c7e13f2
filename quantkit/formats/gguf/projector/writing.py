"""Plan the projector's file, or say why a source's towers are left out."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from quantkit.architectures.config import compute_dtype, model_dtype_of, model_type, with_compute_dtype
from quantkit.architectures.embeddings import find_embedding
from quantkit.architectures.roles import tower_of
from quantkit.architectures.settings import Settings
from quantkit.architectures.side_files import side_json, side_text
from quantkit.architectures.slots import Slot
from quantkit.architectures.towers import TOWERS
from quantkit.architectures.towers.tower import Tower
from quantkit.core.checkpoint import Checkpoint, Omission, Weight
from quantkit.core.errors import CheckpointError, UsageError
from quantkit.core.layout import Layout, OutputFile, Transfer
from quantkit.core.names import natural_key, some_of, without_wrappers
from quantkit.core.stored_tensor import Shape
from quantkit.formats.base import Request
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.mix_rules import type_with_fallback
from quantkit.formats.gguf.projector.naming import KIND, PREFIX, projector_name
from quantkit.formats.gguf.slots import slot_weights, tensor_shapes
from quantkit.io.containers.ggml_types import is_quantized
from quantkit.io.containers.gguf import Metadata, TensorInfo, Value, lay_out_file, read_header
from quantkit.io.files import CONFIG
from quantkit.io.json_files import dump_json

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
STORED_FILE = "quantkit.file."
_ALONE = "the output is the language model alone"
# llama.cpp convolves with these, indexes them or transposes them, which its other types do not allow everywhere.
_ALWAYS_F32 = re.compile(r"patch_embd|position_embd|token_embd|input_projection|patch_merger")
_AUDIO = re.compile(r"audio|speech|acoustic|^apm$")
_NOT_RUN = re.compile(r"vision_tower\.head\.|\.(inv_freq|position_ids)$")


def lay_out_projector(
    checkpoint: Checkpoint, weights: Mapping[str, Weight], mix: str, model: Metadata, request: Request
) -> tuple[Layout, list[str]]:
    """Return the layout, and the tower's `differences`.

    `weights` are those outside the language model, and `model` is its metadata.
    A tower that cannot be written stops the conversion only if the user has asked for a projector, or can fix it.
    """
    chosen = request.options_as(mixes.GgufOptions).mmproj
    audio_names = {name for name in weights if _AUDIO.search(tower_of(name) or name)}
    audio = [Omission(name, "quantkit writes no audio projector") for name in weights if name in audio_names]
    vision = {name: weight for name, weight in weights.items() if name not in audio_names}
    reason = f"-o mmproj=none was given, so {_ALONE}"
    if not vision and chosen not in (None, "none"):
        raise UsageError(f"-o mmproj={chosen} asks for a projector, but the source has no vision tower. Leave it out.")
    if vision and chosen != "none":
        try:
            tower, type = _find_tower(checkpoint), chosen or (mix if mix in ("f32", "bf16") else "f16")
            layout = _lay_out(checkpoint, tower, vision, type, model, request)
            return replace(layout, dropped=layout.dropped + audio), tower.differences
        except CheckpointError as error:
            cause = (error.findings[0].message if error.findings else str(error)).rstrip(".")
            if chosen or _is_damaged_processor(error):
                remedy = "Fix that file, or use" if _is_damaged_processor(error) else "Use"
                message = f"No projector can be written. {cause}. {remedy} -o mmproj=none."
                raise CheckpointError(message, error.findings) from None
            reason = f"no projector can be written, so {_ALONE}. {cause}"
    return Layout([], [], dropped=[Omission(name, reason) for name in vision] + audio), []


def _is_damaged_processor(error: CheckpointError) -> bool:
    """Whether the image processor's file is at fault for any loader, and not only for llama.cpp."""
    return any(each.subject.endswith(PROCESSOR_FILES) and not each.engines for each in error.findings)


def _find_tower(checkpoint: Checkpoint) -> Tower:
    if not (record := TOWERS.get(kind := model_type(checkpoint.config))):
        raise CheckpointError(f"quantkit does not know the tower of the model type {kind!r:.60}")
    return record(Settings(checkpoint.config, CONFIG))


def _lay_out(
    checkpoint: Checkpoint, tower: Tower, weights: Mapping[str, Weight], type: str, model: Metadata, request: Request
) -> Layout:
    if request.stem.lower().startswith(PREFIX):
        raise UsageError(f"{request.stem}.gguf is named like a projector. Name the model's file, and both are written.")
    processor, warnings = _image_processor(checkpoint, tower)
    metadata: Metadata = {
        "general.architecture": Value("string", "clip"),
        "general.type": Value("string", KIND),
        **{key: model[key] for key in ("general.name", "general.quantization_version") if key in model},
        "general.file_type": Value("u32", mixes.MIXES[type].file_type),
        **{f"clip.{key}": value for key, value in tower.describe(processor).items()},
        **{key: model[key] for key in ("quantkit.version", "quantkit.provenance")},
        **_originals(checkpoint),
    }
    sources, dropped = _assign_weights(tower, weights)
    sources |= _token_embeddings(checkpoint, tower, model)
    tensors = {
        name: TensorInfo(_tensor_type(name, shape, mixes.MIXES[type].base), shape)
        for slot in sources
        for name, shape in tensor_shapes(slot).items()
    }
    head, size, header = lay_out_file(name := projector_name(request.stem), metadata, tensors)
    transfers = [
        Transfer(source, target._replace(name=source.name))
        for slot, source in sources.items()
        for target in slot_weights(slot, header.tensors)
    ]
    quantizes = is_quantized(mixes.MIXES[type].base)
    ragged = [name for name, each in tensors.items() if quantizes and each.type == "F16"]
    return Layout(
        [OutputFile(name, size, head, read_header)],
        transfers,
        options={"mmproj": type},
        kept=[Omission(name, "its rows do not divide into blocks") for name in ragged],
        dropped=dropped,
        notes=[f"The vision tower is in {name}, as {type}. Give it to llama.cpp with --mmproj."],
        warnings=warnings,
    )


def is_always_f32(name: str, shape: Shape) -> bool:
    return len(shape) != 2 or bool(_ALWAYS_F32.search(name))


def _tensor_type(name: str, shape: Shape, base: str) -> str:
    return "F32" if is_always_f32(name, shape) else type_with_fallback(base, shape[1])


def _image_processor(checkpoint: Checkpoint, tower: Tower) -> tuple[Settings, list[str]]:
    """Return the image processor's settings, from the file that transformers would read, and warnings."""
    nested, separate, _ = PROCESSOR_FILES
    if stated := Settings(side_json(checkpoint, nested), nested).section("image_processor").values:
        return Settings({**tower.processor_defaults, **stated}, nested), []
    if separate in checkpoint.side_files:
        return Settings(tower.processor_defaults | side_json(checkpoint, separate), separate), []
    warning = (
        f"The source has no {separate}, so the projector prepares images as this family's published models do. "
        "If this model was trained otherwise, add that file and convert again."
    )
    return Settings(tower.processor_defaults | tower.usual_processor, separate), [warning]


def _originals(checkpoint: Checkpoint) -> Metadata:
    """Return the keys that hold the whole model's config, less its audio tower, and the processor's files."""
    config = checkpoint.config
    config = config if compute_dtype(config) else with_compute_dtype(config, model_dtype_of(checkpoint))
    config = config | ({"audio_config": None} if "audio_config" in config else {})
    files = {name: side_text(checkpoint, name) for name in PROCESSOR_FILES if name in checkpoint.side_files}
    files[CONFIG] = dump_json(config).decode()
    return {STORED_FILE + name: Value("string", text) for name, text in files.items()}


def _assign_weights(tower: Tower, weights: Mapping[str, Weight]) -> tuple[dict[Slot, Weight], list[Omission]]:
    unused, sources = {without_wrappers(name): weight for name, weight in weights.items()}, {}
    for slot in tower.slots():
        if (weight := unused.pop(without_wrappers(slot.name), None)) is None:
            raise CheckpointError(f"The source lacks {slot.name}, which its config.json calls for")
        if weight.shape != slot.shape:
            raise CheckpointError(
                f"{weight.name} is {list(weight.shape)}, and config.json calls for {list(slot.shape)}"
            )
        sources[slot] = weight
    if unknown := sorted((each.name for name, each in unused.items() if not _NOT_RUN.search(name)), key=natural_key):
        raise CheckpointError(f"llama.cpp's {tower.name} projector has no place for {some_of(unknown)}")
    return sources, [Omission(each.name, "the image embeddings do not depend on it") for each in unused.values()]


def _token_embeddings(checkpoint: Checkpoint, tower: Tower, model: Metadata) -> Iterator[tuple[Slot, Weight]]:
    embedding, stated = find_embedding(checkpoint.weights), model.get("tokenizer.ggml.tokens")
    tokens = stated.data if stated and isinstance(stated.data, list) else []
    for tensor, token in tower.token_embeddings.items():
        row = tokens.index(token) if token in tokens else None
        if not (embedding and row is not None and row < embedding.shape[0]):
            raise CheckpointError(f"The tokenizer has no {token} token, whose embedding the projector must hold")
        if embedding.encoding.row_alignment(embedding.matrix_shape) > 1:
            raise CheckpointError(
                f"The row for {token} cannot be copied from an embedding in {embedding.encoding.label}"
            )
        source = embedding.rows(row, row + 1)._replace(name=f"{embedding.name}[{row}]")
        yield Slot(source.name, tensor, source.shape, pieces=((tensor, source.shape[1:]),)), source
