"""Multiply a band by its job's smoothing factors before it is encoded."""

import torch
from torch import Tensor

from quantkit.core.encoding import Band
from quantkit.encodings.dense import VALUES, Dense
from quantkit.executor.tasks import Task


def rescaled(band: Band, task: Task) -> Band:
    """Return the task's source band with the job's `Rescaling` applied, in float32, or as it is if there is none."""
    if not (rescaling := task.job.rescaling):
        return band
    values = band.decode()

    def factors(stored: bytes) -> Tensor:
        return torch.frombuffer(bytearray(stored), dtype=torch.float32)

    if rescaling.offset:
        values = values + rescaling.offset
    if rescaling.columns:
        values = values * factors(rescaling.columns).to(values.device)
    if rescaling.rows:
        values = values * factors(rescaling.rows)[task.start : task.stop, None].to(values.device)
    if rescaling.offset:
        values = values - rescaling.offset
    return Band(Dense("F32"), band.shape, {VALUES: values.contiguous()})
