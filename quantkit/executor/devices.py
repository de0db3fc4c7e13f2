"""Start the compute device, and divide the memory budget among its workers."""

import ctypes
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from quantkit.core.encoding import CPU_BAND_ELEMENTS
from quantkit.core.errors import DeviceError, UsageError
from quantkit.io.system import count_cores

BYTES_PER_ELEMENT = 24
"""Peak bytes that one element of a band takes on the host or the device: source, target and float32 scratch."""

_CUDA_DRIVER, _ROCM_DEVICE = "libcuda.so.1", "/dev/kfd"
_GPU_WORKERS = 8
_ALL_GPU_WORKERS = 16  # more would only shorten the bands, and contend for the GIL
_GPU_BAND_ELEMENTS = 8 << 20  # large enough for PCIe transfers to reach full speed


class Device(NamedTuple):
    name: str
    """The torch device name, such as `cuda:0`."""
    description: str
    kernels: str
    workers: int
    band_elements: int
    warning: str | None = None


def check_device_name(name: str) -> str:
    name = name.strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        several = " Only `convert` takes several." if "," in name else ""
        raise UsageError(f"--device takes one of auto, cpu, cuda and cuda:N, not {name!r}.{several}")
    return name


def check_device_names(names: str) -> tuple[str, ...]:
    """Parse one device, or comma-separated GPUs. A GPU that is listed twice gets twice as many workers."""
    listed = tuple(name.strip().lower() for name in names.split(","))
    if len(listed) == 1:
        return (check_device_name(names),)
    if not all(re.fullmatch(r"cuda:\d+", name) for name in listed):
        raise UsageError(f"A list for --device takes numbered GPUs, such as cuda:0,cuda:1, not {names!r}.")
    return listed


def combine_devices(devices: Sequence[Device]) -> Device:
    """Describe several devices as one, for dividing the memory budget and for the report."""
    if len(devices) == 1:
        return devices[0]
    return devices[0]._replace(
        name=",".join(device.name for device in devices),
        description=" and ".join(sorted({device.description for device in devices})),
        workers=len(devices) * max(_ALL_GPU_WORKERS // len(devices), 2),
    )


def check_same_device_model(models: Iterable[str]) -> None:
    """Refuse a mix of device models. Call this for encodings whose output bytes depend on the device."""
    if len(distinct := sorted(set(models))) > 1:
        raise DeviceError(
            f"The {distinct[0]} and the {distinct[1]} may round this format differently, so the output would "
            "depend on which of them took each band. Use GPUs of one model, or --device cpu."
        )


def open_device(name: str) -> Device:
    """Start the device. For a GPU this takes seconds, so call it while other work is under way."""
    if name == "cpu" or (name == "auto" and not _has_gpu()):
        return _open_cpu()
    try:
        return _open_gpu(name)
    except DeviceError as error:
        if name != "auto":
            raise DeviceError(f"Cannot use {name}: {error}. Use --device cpu.") from None
        return _open_cpu()._replace(warning=f"Ran on the CPU although there is a GPU: {error}.")


def _has_gpu() -> bool:
    """Importing torch takes seconds, so it is asked only on a machine that has a GPU's driver."""
    if "torch" not in sys.modules and not os.path.exists(_ROCM_DEVICE):
        try:
            ctypes.CDLL(_CUDA_DRIVER)
        except OSError:
            return False
    import torch

    return torch.cuda.is_available()


def _open_cpu() -> Device:
    # One worker more than cores keeps every core busy while a worker waits for the disk.
    return Device("cpu", "CPU", "torch", min(count_cores() + 1, 16), CPU_BAND_ELEMENTS)


def has_bf16_instructions() -> bool:
    """Whether this processor multiplies bf16 natively, as Zen 4, Sapphire Rapids and their successors do."""
    from llvmlite.binding import get_host_cpu_features

    return bool(get_host_cpu_features().get("avx512bf16"))


def _open_gpu(name: str) -> Device:
    import torch

    if not torch.cuda.is_available():
        raise DeviceError("torch finds no GPU" if torch.version.cuda else "this build of torch has no CUDA support")
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise DeviceError(f"the GPUs are numbered 0 to {torch.cuda.device_count() - 1}")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise DeviceError("the kernels need compute capability 8.0 or later")
    try:
        from quantkit.kernels.scaled import triton_launch

        triton_launch.start()
    except Exception as error:  # not installed, or without the C compiler and headers that it needs
        raise DeviceError(f"Triton does not start ({error})") from error
    model = torch.cuda.get_device_name(index)
    return Device(f"cuda:{index}", model, triton_launch.NAME, _GPU_WORKERS, _GPU_BAND_ELEMENTS)


def split_budget(device: Device, budget_bytes: int, smallest_band: int) -> tuple[int, int, int]:
    """Return the number of workers, and the elements in a band of a contiguous and of a strided tensor.

    A small budget first shortens the bands and then removes workers, down to one worker with the smallest band.
    """
    elements = budget_bytes // BYTES_PER_ELEMENT
    workers = max(1, min(device.workers, elements // max(smallest_band, 1)))
    return workers, min(device.band_elements, elements // workers), min(_GPU_BAND_ELEMENTS, elements // workers)


@contextmanager
def catch_out_of_memory(device: Device) -> Iterator[None]:
    import torch

    try:
        yield
    except torch.OutOfMemoryError:
        raise DeviceError(f"{device.name} is out of memory. Set a lower --max-memory, or use --device cpu.") from None


@contextmanager
def one_thread_per_operation() -> Iterator[None]:
    """Limit torch to one thread per operation, so that its thread pool does not compete with the workers for cores."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
