"""A model's float dtype: the one that its config names, and the one that its tensors are stored in."""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any

from quantkit.architectures.config import text_config
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.dtypes import FLOATS
from quantkit.core.stored_tensor import Shape

_DTYPE_KEYS = ("dtype", "torch_dtype")
_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def compute_dtype(config: Json) -> str | None:
    """Return the dtype that engines will compute in, if the config names one."""
    names = [settings.get(key) for settings in (config, text_config(config)) for key in _DTYPE_KEYS]
    return next((dtype for name in names for dtype, known in _DTYPE_NAMES.items() if name == known), None)


def with_compute_dtype(config: Json, dtype: str) -> Json:
    """Return the config with all its dtype keys set, sub-configs' too. Add `dtype` if the top level has none."""

    def update(settings: Json) -> Json:
        return {key: new_value(key, value) for key, value in settings.items()}

    def new_value(key: str, value: Any) -> Any:
        if key in _DTYPE_KEYS and value is not None:
            return _DTYPE_NAMES[dtype]
        return update(value) if key.endswith("_config") and isinstance(value, dict) else value

    named = any(config.get(key) for key in _DTYPE_KEYS)
    return update(config) if named else {**update(config), "dtype": _DTYPE_NAMES[dtype]}


def main_dtype(tensors: Iterable[tuple[str | None, Shape]]) -> str | None:
    """Return the float dtype that has the most elements among these tensors."""
    counts: Counter[str] = Counter()
    for dtype, shape in tensors:
        if dtype in FLOATS:
            counts[str(dtype)] += prod(shape)
    return max(counts, key=counts.__getitem__, default=None)


def stored_dtype(checkpoint: Checkpoint) -> str:
    """Return the dtype of most unquantized elements, or BF16 if there are none."""
    return main_dtype((weight.encoding.value_dtype, weight.shape) for weight in checkpoint.weights.values()) or "BF16"


def model_dtype_of(checkpoint: Checkpoint) -> str:
    """Return the dtype that engines compute in: the config's, or else the stored one."""
    return compute_dtype(checkpoint.config) or stored_dtype(checkpoint)
