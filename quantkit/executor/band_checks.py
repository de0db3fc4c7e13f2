"""What every encoder does around its kernel: check a band's scales and shared parts, and read its importance."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import DTYPES
from quantkit.core.encoding import Encoding
from quantkit.core.errors import CheckpointError, PluginError
from quantkit.core.layout import Importance
from quantkit.core.stored_tensor import StoredTensor
from quantkit.executor import tensor_io
from quantkit.executor.finite import all_finite, not_finite_error
from quantkit.executor.tasks import Step, Task
from quantkit.executor.zero_scales import ZeroScaleGuard
from quantkit.kernels.arrays import as_float32

BandBytes = Mapping[str, tensor_io.Bytes]
"""The bytes of each part of a band."""


@lru_cache(maxsize=256)
def scale_keys(encoding: Encoding, shape: tuple[int, int]) -> list[str]:
    return encoding.scale_keys(shape)


@lru_cache(maxsize=256)
def _shared_keys(encoding: Encoding, shape: tuple[int, int]) -> list[str]:
    return [key for key, part in encoding.parts(shape).items() if not part.covers_rows]


class BandChecks:
    """Checks the bands that one worker encodes. It keeps state between bands, so workers must not share one."""

    def __init__(self) -> None:
        self._read_importance = lru_cache(maxsize=1)(_read_importance)  # a streamed source would fetch it for each band
        self._shared: dict[str, tuple[StoredTensor, bytes]] = {}
        self._zero_scales = ZeroScaleGuard()

    def importance(self, task: Task) -> NDArray[np.float32] | None:
        return self._read_importance(task.job.importance) if task.job.importance else None

    def check_scales(self, task: Task, source: Weight, data: BandBytes) -> None:
        """Refuse the scales that the error sums cannot reveal: a zero, and a global scale that divides by infinity."""
        for key in source.parts if task.step == Step.WIDEN else scale_keys(source.encoding, source.matrix_shape):
            dtype = source.parts[key].dtype
            if len(data[key]) == DTYPES[dtype].itemsize and not all_finite(data[key], dtype):
                raise not_finite_error(source.name)
            if task.job.scales_of:
                self._zero_scales.check(task.job.scales_of, data[key], dtype)

    def check_error(self, task: Task, error: float, squares: float) -> None:
        """Refuse weights that are not of the kind that the target's encoding is made for."""
        encoding = task.job.target.encoding
        if (tolerance := encoding.tolerance) and error > tolerance[0] ** 2 * squares:
            raise CheckpointError(
                f"{task.job.source.name} would change by {(error / squares) ** 0.5:.0%} in {encoding.label}, which "
                f"holds only {tolerance[1]}. Choose another type."
            )

    def parts_to_write(self, task: Task, target: Weight, data: BandBytes) -> Mapping[str, StoredTensor]:
        """Return the parts that this band writes. A part that all bands share is written only by the first."""
        shared = _shared_keys(target.encoding, target.matrix_shape)
        for key in shared:
            self._check_shared(key, target.parts[key], data[key].tobytes(), target.encoding)
        return {key: part for key, part in target.parts.items() if key not in shared} if task.start else target.parts

    def _check_shared(self, key: str, stored: StoredTensor, data: bytes, encoding: Encoding) -> None:
        earlier_stored, earlier_data = self._shared.get(key, (None, data))
        if earlier_stored == stored and earlier_data != data:
            raise PluginError(
                f"{encoding.label} gives the bands of one matrix different values for {key}, which they share. "
                "Its plugin must make that part from `Statistics` alone."
            )
        self._shared[key] = stored, data


def _read_importance(importance: Importance) -> NDArray[np.float32]:
    """Scale the importance to a mean of 1. All zeros, from an expert that saw no token, become all ones."""
    stored = importance.tensor
    sums = np.empty(stored.shape, DTYPES[stored.dtype].numpy_name)
    tensor_io.read(stored, sums.view(np.uint8))
    if importance.norm_offset is not None:
        # A weight that is not finite is refused by the job that writes the norm.
        sums = np.square(np.nan_to_num(as_float32(sums) + np.float32(importance.norm_offset)).clip(-1e9, 1e9))
        sums = np.maximum(sums, np.median(sums))  # a tied embedding needs the other columns too
    if not (np.isfinite(sums) & (sums >= 0)).all():
        raise CheckpointError(f"{stored.path} holds importances that are negative or not finite. Compute it again.")
    mean = sums.mean(dtype=np.float64)
    return (sums / mean).astype(np.float32) if mean else np.ones_like(sums)
