"""Decide whether a conversion is worth starting a GPU for, and size the CPU's workers for compiled kernels."""

from collections.abc import Sequence

from quantkit.executor.devices import Device
from quantkit.executor.tasks import Job, Step
from quantkit.io.system import count_cores

_GPU_START_SECONDS = 5.0  # for torch, Triton and CUDA
_DISK_BYTES_PER_SECOND = 3e9  # a fast disk, so that a slow one is never the reason to leave a GPU idle
_TORCH_SPEED = 2e7  # weights a second on one core
_MAX_CORES = 32  # more workers would contend for the GIL
_COMPILED_BAND_ELEMENTS = 2 << 20  # large enough that the Python around a kernel costs little


def cpu_keeps_up(jobs: Sequence[Job]) -> bool:
    """Whether the CPU would have encoded everything by the time that a GPU has started and the disk has the output."""
    encodes = (job for job in jobs if job.step != Step.COPY)
    core_seconds = sum(job.source.parameters / (job.compiled_speed or _TORCH_SPEED) for job in encodes)
    disk_seconds = sum(job.target.nbytes for job in jobs) / _DISK_BYTES_PER_SECOND
    return core_seconds / min(count_cores(), _MAX_CORES) <= _GPU_START_SECONDS + disk_seconds


def for_compiled_kernels(cpu: Device) -> Device:
    """Size the CPU's worker pool. Workers wait for the disk, so there are a few more of them than cores."""
    return cpu._replace(workers=min(count_cores(), _MAX_CORES) + 4, band_elements=_COMPILED_BAND_ELEMENTS)
