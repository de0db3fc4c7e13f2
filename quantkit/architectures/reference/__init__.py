"""Compare a checkpoint's tensors with the model that transformers builds for its config.

Importing transformers takes seconds, so it is not asked about a checkpoint that its family's record describes exactly.
"""

import json
from functools import lru_cache

from quantkit.architectures.config import model_type
from quantkit.architectures.embeddings import has_lm_class
from quantkit.architectures.reference.comparison import Comparison, Shapes
from quantkit.architectures.reference.records import matches_record
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.stored_tensor import Shape
from quantkit.io.files import MODULES


def compare_with_transformers(checkpoint: Checkpoint, always: bool = False) -> Comparison | None:
    """Return None if transformers does not define the model or, unless `always`, if a record accounts for it."""
    shapes = frozenset((name, weight.shape) for name, weight in checkpoint.weights.items())
    # An embedding model often names the class that it was trained from, but has dropped that class's head.
    config = checkpoint.config
    if MODULES in checkpoint.side_files and (has_lm_class(config) or "ForMaskedLM" in str(config.get("architectures"))):
        config = config | {"architectures": None}
    return _compare(json.dumps(config), shapes, always) if model_type(config) else None


@lru_cache(maxsize=4)  # the transforms, the checks and the plan all ask
def _compare(config_text: str, shapes: frozenset[tuple[str, Shape]], always: bool) -> Comparison | None:
    config, stored = json.loads(config_text), Shapes(shapes)
    if not always and matches_record(config, stored):
        return None
    from quantkit.architectures.reference.matching import compare

    return compare(config, stored)
