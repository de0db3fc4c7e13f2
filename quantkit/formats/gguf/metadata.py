"""The metadata of a file that is being written."""

from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.gguf.settings import Description
from quantkit.architectures.precision import compute_dtype, with_compute_dtype
from quantkit.architectures.side_files import side_json
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.names import without_indices
from quantkit.formats.base import Request
from quantkit.formats.gguf.gathering import Gathered
from quantkit.formats.gguf.originals import holds_tokenizer, keep_originals
from quantkit.formats.gguf.tokenizer.exporting import export_tokenizer
from quantkit.formats.gguf.tokenizer.special import safe_name
from quantkit.formats.gguf.tokenizer.stops import with_missed_stops
from quantkit.formats.gguf.tokenizer.vocabulary import PREFIX
from quantkit.io.containers.gguf import Header, Metadata, Value
from quantkit.io.inventory import GENERATION_CONFIG
from quantkit.io.json_files import dump_json

_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_OF_THE_OLD_FILE = ("split.", "quantize.", "quantkit.", "general.alignment")


def standard_keys(
    checkpoint: Checkpoint, architecture: Architecture, description: Description, gathered: Gathered, request: Request
) -> tuple[Metadata, list[str]]:
    """With warnings. From a GGUF source every key carries over, since it may hold what no config can."""
    keys: Metadata = {
        "general.architecture": Value("string", architecture.name),
        "general.type": Value("string", "model"),
    }
    model = description.keys | {"vocab_size": Value("u32", gathered.vocabulary)}  # needed with no tokenizer
    model = {f"{architecture.name}.{key}": value for key, value in model.items()}
    if isinstance(checkpoint.native, Header):
        stale = (*_OF_THE_OLD_FILE, f"{architecture.name}.nextn_predict_layers")
        carried = {key: value for key, value in checkpoint.native.metadata.items() if not key.startswith(stale)}
        if PREFIX + "tokens" not in carried:
            carried.setdefault(PREFIX + "model", Value("string", "none"))  # llama.cpp needs the key even so
        return with_missed_stops(checkpoint, keys | carried | model), []
    tokenizer = export_tokenizer(checkpoint, gathered.vocabulary)
    keys["general.name"] = Value("string", safe_name(request.model_name, tokenizer.metadata))
    return keys | _sampling(checkpoint) | model | tokenizer.metadata, tokenizer.warnings


def own_keys(
    checkpoint: Checkpoint, config: Json, gathered: Gathered, model_dtype: str, standard: Metadata, request: Request
) -> Metadata:
    slots = (slot for slot, weights in gathered.slots.items() if weights[0].encoding.value_dtype == "F32")
    float32 = sorted({without_indices(slot.tensor) for slot in slots})
    config = config if compute_dtype(config) else with_compute_dtype(config, model_dtype)
    # A tokenizer that was rebuilt from the standard keys is no original.
    with_tokenizer = not isinstance(checkpoint.native, Header) or holds_tokenizer(checkpoint.native.metadata)
    return keep_originals(checkpoint, config, float32, standard, with_tokenizer) | {
        "quantkit.copied_head": Value("bool", gathered.copied_head),
        "quantkit.provenance": Value("string", dump_json(request.provenance, indent=None).decode()),
    }


def _sampling(checkpoint: Checkpoint) -> Metadata:
    config = side_json(checkpoint, GENERATION_CONFIG)
    return {
        f"general.sampling.{key}": Value("i32", int(value)) if key == "top_k" else Value("f32", float(value))
        for name, key in _SAMPLING.items()
        if isinstance(value := config.get(name), int | float) and 0 <= value < 1 << 31
    }
