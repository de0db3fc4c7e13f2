"""The worker for bytes that stay as they are. It needs no torch, so it runs while torch is still loading."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from quantkit.dtypes import DTYPES
from quantkit.encodings.dense import VALUES
from quantkit.engine import files
from quantkit.engine.plan import Task
from quantkit.errors import CheckpointError

_FIRST_NON_FINITE = {"F8_E4M3": 0x7F, "BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}
# Other tensors are buffers, where infinity can be meant: attention masks, clipping bounds.
_MUST_BE_FINITE = (".weight", ".bias", "_scale", "_proj")


def not_finite(name: str) -> CheckpointError:
    return CheckpointError(f"{name} holds NaN or infinity in its values or scales. Fetch or export the model again.")


class Copier:
    def __init__(self, locate: Callable[[str], Path]) -> None:
        self._locate = locate
        self._buffer = np.empty(0, np.uint8)

    def copy(self, task: Task) -> None:
        source, target = task.source.parts[VALUES], task.target.parts[VALUES]
        if len(self._buffer) < source.nbytes:
            self._buffer = np.empty(source.nbytes, np.uint8)
        data = self._buffer[: source.nbytes]
        files.read(source, data)
        if task.job.source.name.endswith(_MUST_BE_FINITE) and not _is_finite(data, source.dtype):
            raise not_finite(task.job.source.name)
        files.write(self._locate(target.path), target, data)


def _is_finite(data: files.Bytes, dtype: str) -> bool:
    """By bit pattern: the largest signed integer finds positive faults, the largest unsigned negative ones."""
    if (limit := _FIRST_NON_FINITE.get(dtype)) is None:
        return True
    size = DTYPES[dtype].itemsize
    sign = 1 << (8 * size - 1)
    return bool(data.view(f"i{size}").max() < limit and data.view(f"u{size}").max() < sign | limit)
