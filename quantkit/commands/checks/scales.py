"""Check the values of static activation and KV-cache scales, which are invalid if their calibration never ran."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import TYPE_CHECKING

from quantkit.core.errors import Finding
from quantkit.core.stored_tensor import StoredTensor
from quantkit.io import remote

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_CHUNK_ELEMENTS = 1 << 22


def read_floats(tensor: StoredTensor) -> Iterator[NDArray[np.float32]]:
    """Yield a tensor's values as flat float32 chunks, without importing torch."""
    import numpy as np

    from quantkit.executor import tensor_io

    if tensor.strides and len(tensor.shape) > 2:
        for index in range(tensor.shape[0]):
            yield from read_floats(tensor.at(index))
        return
    if not tensor.strides:
        tensor = tensor.reshaped((prod(tensor.shape), 1))
    height = max(1, _CHUNK_ELEMENTS // max(tensor.shape[-1], 1))
    for top in range(0, tensor.shape[0], height):
        chunk = tensor.rows(top, min(top + height, tensor.shape[0]))
        tensor_io.read(chunk, data := np.empty(chunk.nbytes, np.uint8))
        if tensor.dtype == "BF16":
            yield (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        elif tensor.dtype == "F8_E8M0":
            yield np.where(data == 255, np.nan, np.exp2(data - 127.0)).astype(np.float32)
        else:
            yield data.view({"F16": "<f2", "F32": "<f4", "F64": "<f8"}[tensor.dtype]).astype(np.float32)


def read_scalar(tensor: StoredTensor) -> float:
    return float(next(read_floats(tensor))[0])


def check_static_scales(scales: Mapping[str, StoredTensor]) -> Iterator[Finding]:
    remote.prefetch_ranges((each.path, each.offset, each.nbytes) for each in scales.values())
    for name, tensor in scales.items():
        if tensor.dtype not in ("BF16", "F16", "F32", "F64", "F8_E8M0"):
            yield Finding("scale-dtype", name, f"{name} is {tensor.dtype}, not a float.", "Export the model again.")
            continue
        for chunk in read_floats(tensor):
            if not (abs(chunk) < float("inf")).all():
                yield Finding("not-finite", name, f"{name} holds NaN or infinity.", "Calibrate the model again.")
            elif (chunk <= 0).any():
                message = f"{name} is {chunk.min():g}, and engines divide by it."
                remedy = "Calibrate the model again, or convert it, which drops such scales."
                yield Finding("scale-not-positive", name, message, remedy, repairable=True)
