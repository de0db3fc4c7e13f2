"""Layers for multi-token prediction (MTP), which a GGUF file stores as further blocks after the model's own."""

from quantkit.architectures.gguf.architecture import MTP_COUNT, Architecture
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.names import without_wrappers
from quantkit.io.containers.gguf import Metadata, Value


def find_source_mtp_layers(checkpoint: Checkpoint, architecture: Architecture) -> None:
    """Make the architecture take those MTP layers of a source for which llama.cpp has a place."""
    names = set(map(without_wrappers, checkpoint.weights))
    architecture.find_mtp_layers(lambda slot: without_wrappers(architecture.saved_name(slot.name)) in names)


def with_mtp_layers(metadata: Metadata, name: str, kept: int) -> Metadata:
    """Return a file's keys as they would be with only `kept` MTP layers: with fewer blocks, and shorter lists."""
    blocks, stated = (metadata.get(f"{name}.{key}", Value("u32", 0)).data for key in ("block_count", MTP_COUNT))
    if not (isinstance(blocks, int) and isinstance(stated, int) and kept < stated <= blocks):
        return metadata
    count = blocks - stated + kept
    cut = {
        key: value._replace(data=value.data[:count])
        for key, value in metadata.items()
        if key.startswith(f"{name}.") and isinstance(value.data, list) and len(value.data) == blocks
        if not key.endswith("dimension_sections")
    }
    keys = metadata | cut | {f"{name}.block_count": Value("u32", count), f"{name}.{MTP_COUNT}": Value("u32", kept)}
    return {key: value for key, value in keys.items() if kept or key != f"{name}.{MTP_COUNT}"}
