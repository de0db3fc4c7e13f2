"""Floats in numpy arrays, where uint16 stands for bf16. Importing this module does not import numba."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Widen bf16 or float16, and return float32 as it is."""
    if values.dtype == np.uint16:
        bits: NDArray[np.uint32] = np.left_shift(values, 16, dtype=np.uint32)
        return bits.view(np.float32)
    return values.astype(np.float32, copy=False)


def store_floats(values: NDArray[np.float32], out: NDArray[Any]) -> None:
    """Copy float32 values that the dtype of `out` holds exactly."""
    np.copyto(out, values.view(np.uint32) >> 16 if out.dtype == np.uint16 else values, "unsafe")


def absmax(values: NDArray[Any]) -> float:
    """Return the largest magnitude of bf16 or float32 values, or NaN if any of them is NaN."""
    size = values.dtype.itemsize
    # As integers, the signed maximum is the largest positive value and the unsigned one the largest negative value.
    bits = max(int(values.view(f"i{size}").max()), int(values.view(f"u{size}").max()) % (1 << 8 * size - 1))
    return float(np.uint32(bits << 32 - 8 * size).view(np.float32))
