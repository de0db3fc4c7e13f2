"""Measures how far apart pairs of stored weights are, a band at a time."""

from collections import defaultdict
from collections.abc import Sequence
from math import fsum, isfinite

import torch
from torch import Tensor

from quantkit.core.errors import CheckpointError
from quantkit.executor.buffer import BandBuffer
from quantkit.executor.devices import Device
from quantkit.executor.outcome import Progress, WeightError
from quantkit.executor.scan import flat_values, sweep
from quantkit.executor.tasks import Job, Task


def measure_distances(
    jobs: Sequence[Job], names: tuple[str, str], device: Device, budget_bytes: int, progress: Progress | None
) -> dict[str, WeightError]:
    """Each job's target against its source. `names` are what messages call the two sides."""

    def measure(task: Task, buffer: BandBuffer) -> tuple[float, float]:
        first, second = (flat_values(buffer.load(each)) for each in buffer.place(task.source, task.target))
        return _distance(first, second, task.job.source.name, names)

    errors: dict[str, WeightError] = defaultdict(WeightError)  # an empty tensor has no job
    for name, bands in sweep(jobs, measure, device, budget_bytes, progress).items():
        errors[name] = WeightError(*map(fsum, zip(*bands, strict=True)))
    return errors


def _distance(first: Tensor, second: Tensor, tensor: str, names: tuple[str, str]) -> tuple[float, float]:
    difference = second - first
    squared_error, squared_values = torch.stack([difference.dot(difference), first.dot(first)]).tolist()
    if isfinite(squared_error + squared_values) and squared_values > 1e-30:
        return squared_error, squared_values
    # Either float32 cannot hold the squares, or some value is not finite. Equal infinities are masks.
    masks = first.isinf() & (first == second)
    first, second = (side.double().masked_fill(masks, 0.0) for side in (first, second))
    for side, name in zip((first, second), names, strict=True):
        if not side.isfinite().all():
            raise CheckpointError(f"{tensor} of {name} holds NaN or infinity in its values or scales.")
    return float((second - first).square().sum()), float(first.square().sum())
