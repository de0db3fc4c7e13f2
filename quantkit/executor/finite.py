"""Find NaN and infinity in stored bytes, without torch."""

import numpy as np

from quantkit.core.dtypes import DTYPES
from quantkit.core.encoding import Packing
from quantkit.core.errors import CheckpointError, Finding, refusal
from quantkit.executor.tensor_io import Bytes

_INFINITY = {"F8_E5M2": 0x7C, "BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80 << 16, "F64": 0x7FF0 << 48}
_FIRST_NAN = {dtype: bits + 1 for dtype, bits in _INFINITY.items()} | {"F8_E4M3": 0x7F}
_ONLY_NAN = {"F8_E8M0": 0xFF, "F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80}
_MASK_OR_BOUND = frozenset({"mask", "masked", "min", "max", "bound", "bounds", "limit", "clip", "clamp"})


def not_finite_error(name: str) -> CheckpointError:
    message = f"{name} holds NaN or infinity in its values or scales."
    return refusal(Finding("not-finite", name, message, "Fetch or export the model again."))


def may_be_infinite(name: str) -> bool:
    """Return whether this is an attention mask or a clipping bound, where infinity is valid. NaN is never valid."""
    return not _MASK_OR_BOUND.isdisjoint(name.rpartition(".")[2].split("_"))


def blocks_are_finite(data: Bytes, packing: Packing) -> bool:
    """Return whether the scales of all complete blocks in `data` are finite."""
    size = packing.block_bytes
    blocks = data[: len(data) // size * size].reshape(-1, size)
    return not any(
        np.all([blocks[:, byte] & mask == mask for byte, mask in masks.items()], axis=0).any()
        for masks in packing.exponents
    )


def all_finite(data: Bytes, dtype: str, allow_infinity: bool = False) -> bool:
    """Return whether `data` is free of NaN and, unless it is allowed, of infinity.

    The test reads the bits as integers: the signed maximum finds positive cases, the unsigned maximum negative ones.
    """
    if dtype in _ONLY_NAN:
        return not (data == _ONLY_NAN[dtype]).any()
    dtype = "F32" if dtype == "C64" else dtype
    if dtype not in _FIRST_NAN:
        return True
    limit = _FIRST_NAN[dtype] if allow_infinity else _INFINITY.get(dtype, _FIRST_NAN[dtype])
    size = DTYPES[dtype].itemsize
    sign = 1 << (8 * size - 1)
    return int(data.view(f"i{size}").max()) < limit and int(data.view(f"u{size}").max()) < sign | limit
