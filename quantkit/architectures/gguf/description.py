"""The keys and small tensors that a model's config gives a GGUF file."""

from dataclasses import dataclass, field

from quantkit.io.containers.gguf import Metadata


@dataclass
class Description:
    keys: Metadata = field(default_factory=dict)
    """Without the architecture's prefix."""
    vectors: dict[str, list[float]] = field(default_factory=dict)
    """Small F32 tensors that come from the config."""
    warnings: list[str] = field(default_factory=list)
