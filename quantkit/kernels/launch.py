"""Launch Triton kernels safely from several threads. Importing this module imports neither torch nor Triton."""

import threading
from typing import Any

_launching = threading.Lock()  # so that threads which miss Triton's cache together compile a kernel once


def run_kernel(kernel: Any, programs: int, *arguments: Any, **settings: Any) -> None:
    """Launch any Triton kernel on the current stream of its first argument's device. This is thread-safe."""
    import torch

    device = arguments[0].device
    with _launching, torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[(programs,)](*arguments, **settings)
