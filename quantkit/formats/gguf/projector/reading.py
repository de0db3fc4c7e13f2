"""Join a language model with the projector in its folder, which gives the whole multimodal model again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from quantkit.architectures.config import compute_dtype, model_type
from quantkit.architectures.gguf import lookup
from quantkit.architectures.settings import Settings
from quantkit.architectures.towers import TOWERS
from quantkit.architectures.towers.tower import Tower
from quantkit.core.checkpoint import Checkpoint, Json, Omission, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import CheckpointError, refuse
from quantkit.formats.gguf.projector.naming import KIND, projector_beside
from quantkit.formats.gguf.projector.writing import PROCESSOR_FILES, STORED_FILE, is_always_f32
from quantkit.formats.gguf.slots import slot_weights, tensor_shapes
from quantkit.io.containers.ggml_types import is_quantized
from quantkit.io.containers.gguf import Header, read_header
from quantkit.io.files import CONFIG
from quantkit.io.json_files import read_json

_SET_BY_THE_WRITER = ("architectures", "tie_word_embeddings", "dtype", "torch_dtype")


def without_projector(checkpoint: Checkpoint, model: Path, on_hub: Sequence[Omission]) -> Checkpoint:
    """For a source that is a single file, report the projectors beside it or in its hub repository as dropped."""
    if on_hub:
        return replace(checkpoint, dropped=[*checkpoint.dropped, *on_hub])
    projector = projector_beside(model)
    reason = "a projector is read only if the source is a folder that holds it and one model"
    return _leave_out(checkpoint, [projector] if projector.is_file() else [], reason)


def with_projector(checkpoint: Checkpoint, model: Path) -> Checkpoint:
    """Add the tower from the projector that is named for `model`, or else from the only one in its folder."""
    found = sorted(path for path in model.parent.glob("[!.]*.gguf") if KIND in path.name.lower())
    chosen = projector_beside(model) if projector_beside(model) in found else found[0] if len(found) == 1 else None
    if not chosen:
        return _leave_out(checkpoint, found, f"several projectors are here, and none is {projector_beside(model).name}")
    assert isinstance(checkpoint.native, Header)
    try:
        header = read_header(chosen)
    except CheckpointError as error:
        if chosen == projector_beside(model):
            raise
        return _leave_out(checkpoint, found, str(error).rstrip("."))
    files = {
        name: str(value.data).encode("utf-8", "surrogateescape")
        for name in (CONFIG, *PROCESSOR_FILES)
        if (value := header.metadata.get(STORED_FILE + name))
    }
    config = read_json(files.pop(CONFIG, b"{}"), f"The config in {chosen}")
    if not (record := TOWERS.get(model_type(config))):
        return _leave_out(checkpoint, found, "quantkit reads only the projectors that it wrote")
    same_name = header.metadata.get("general.name") == checkpoint.native.metadata.get("general.name")
    if not (same_name and _has_language_model(config, checkpoint.config)):
        return _leave_out(checkpoint, found, f"it was not written with {model.name}")
    tower = record(Settings(config, str(chosen)))
    weights = [*(_within(tower, each) for each in checkpoint.weights.values()), *_read_tower(tower, header, chosen)]
    weights_by_name = {weight.name: weight for weight in weights}
    return replace(checkpoint, config=config, weights=weights_by_name, side_files=checkpoint.side_files | files)


def _leave_out(checkpoint: Checkpoint, files: Sequence[Path], reason: str) -> Checkpoint:
    return replace(checkpoint, dropped=[*checkpoint.dropped, *(Omission(path.name, reason) for path in files)])


def _has_language_model(whole: Json, text: Json) -> bool:
    stated = lookup.language_config(whole)
    return all(text.get(key) == value for key, value in stated.items() if key not in _SET_BY_THE_WRITER)


def _within(tower: Tower, weight: Weight) -> Weight:
    """Give a weight of the language model the name that it has in the whole model."""
    if weight.name.startswith("model."):
        return weight._replace(name=tower.language_prefix + weight.name.removeprefix("model."))
    return weight._replace(name=tower.head) if weight.name == Tower.head else weight


def _read_tower(tower: Tower, header: Header, path: Path) -> Iterator[Weight]:
    dtype = compute_dtype(dict(tower.config.values))
    for slot in tower.slots():
        for name, shape in tensor_shapes(slot).items():
            if (found := header.tensors.get(name)) is None:
                raise refuse("missing-tensor", name, f"is missing from {path}")
            if found.shape != shape:
                raise refuse("wrong-shape", name, f"in {path} is {list(found.shape)}, where {list(shape)} is needed")
            if found.type not in FLOATS and not (is_quantized(found.type) and len(shape) == 2):
                raise refuse("unknown-dtype", name, f"in {path} is {found.type}, which this tensor cannot be")
        is_widened = all(is_always_f32(*each) for each in tensor_shapes(slot).items())
        yield from slot_weights(slot, header.tensors, dtype if is_widened else None)
