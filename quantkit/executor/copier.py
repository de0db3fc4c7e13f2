"""The worker for bytes that stay as they are. It needs no torch, so it runs while torch is still loading."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from quantkit.encodings.dense import VALUES
from quantkit.executor import tensor_io
from quantkit.executor.finite import blocks_are_sound, is_sound, may_be_infinite, not_finite
from quantkit.executor.tasks import Task


class Copier:
    def __init__(self, locate: Callable[[str], Path]) -> None:
        self._locate = locate
        self._buffer = np.empty(0, np.uint8)

    def copy(self, task: Task) -> None:
        name, packing = task.job.source.name, task.job.packing
        # A band of blocks is cut at any byte. Each block is checked with the band in which it ends.
        lead = task.start % packing.block_bytes if packing and not task.job.strided else 0
        source = task.job.source.rows(task.start - lead, task.stop).parts[VALUES]
        if len(self._buffer) < source.nbytes:
            self._buffer = np.empty(source.nbytes, np.uint8)
        data = self._buffer[: source.nbytes]
        tensor_io.read(source, data)
        if not (blocks_are_sound(data, packing) if packing else is_sound(data, source.dtype, may_be_infinite(name))):
            raise not_finite(name)
        target = task.target.parts[VALUES]
        tensor_io.write(self._locate(target.path), target, data[lead:])
