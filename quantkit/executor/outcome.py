"""What an execution tells its caller, while it runs and when it ends."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import sqrt

from quantkit.core.errors import CheckpointError
from quantkit.core.reports import Model
from quantkit.executor.devices import Device


class ClusterReport(Model):
    """What did the work under `--ray`."""

    nodes: int
    workers: int
    """Each has a GPU, or some cores."""
    parcels: int
    """Output files, or pieces of one, that were handed out."""


Progress = Callable[[int, int], None]
"""Called with the work done and its total, perhaps from worker threads, one call at a time."""


class SourceReadError(CheckpointError):
    """The source's disk failed. Unlike a fault in its content, that may pass, so the finished work is kept."""


@dataclass
class WeightError:
    squared_error: float = 0.0
    squared_values: float = 0.0


def relative_error(errors: Iterable[WeightError]) -> float:
    """‖written − source‖ / ‖source‖ over these weights. Any change to a source of zeros counts as 1."""
    squared_error = squared_values = 0.0
    for error in errors:
        squared_error += error.squared_error
        squared_values += error.squared_values
    return sqrt(squared_error / squared_values) if squared_values else float(squared_error > 0)


@dataclass(frozen=True)
class Outcome:
    device: Device
    errors: dict[str, WeightError]
    """Of each weight that was encoded rather than copied."""
    resumed_bytes: int
    warnings: list[str]
    cluster: ClusterReport | None = None
