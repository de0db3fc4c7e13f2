"""Multiply a band by its job's smoothing factors before it is encoded."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantkit.executor.tasks import Task


def rescaled(values: Any, task: Task, like_values: Callable[[Any], Any] = lambda factors: factors) -> Any:
    """Apply the job's `Rescaling` to a float32 array or tensor. `like_values` turns an array into the same kind."""
    rescaling = task.job.rescaling
    assert rescaling

    def factors(stored: bytes) -> Any:
        return like_values(np.frombuffer(bytearray(stored), np.float32))

    if rescaling.offset:
        values = values + rescaling.offset
    if rescaling.columns:
        values = values * factors(rescaling.columns)
    if rescaling.rows:
        values = values * factors(rescaling.rows)[task.start : task.stop, None]
    return values - rescaling.offset if rescaling.offset else values
