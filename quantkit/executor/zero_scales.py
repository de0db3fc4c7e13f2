"""Find a scale of zero over codes that are not zero: a damaged block, which would decode to zeros with no error.

Workers only look for a zero among the scale bytes that they hold anyway. The codes are read once one is found.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import TYPE_CHECKING

import numpy as np

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import DTYPES, torch_dtype
from quantkit.core.encoding import CPU_BAND_ELEMENTS, Band, band_height
from quantkit.core.errors import Finding
from quantkit.core.losses import ZERO_SCALE, loss_error
from quantkit.core.stored_tensor import StoredTensor
from quantkit.executor import tensor_io

if TYPE_CHECKING:
    from torch import Tensor

_NEAR_UNDERFLOW = {"F16": 2.0**-20, "F8_E4M3": 2.0**-5}
"""For the types in which the scale of real weights can round to zero: 16 times the smallest positive number."""


class ZeroScaleGuard:
    """Refuses a matrix that has a damaged scale. Each worker has its own, which examines a matrix at most once."""

    def __init__(self) -> None:
        self._examined: set[tuple[StoredTensor, ...]] = set()

    def check(self, matrix: Weight, scales: tensor_io.Bytes, dtype: str) -> None:
        """`scales` holds some of the matrix's scales."""
        if has_zero(scales, dtype) and (key := tuple(matrix.parts.values())) not in self._examined:
            if finding := find_zero_scale(matrix):
                raise loss_error(finding)
            self._examined.add(key)


def has_zero(data: tensor_io.Bytes, dtype: str) -> bool:
    """Whether these floats include 0 or -0."""
    bits = data.view(f"u{DTYPES[dtype].itemsize}")
    return bool(np.count_nonzero(bits + bits) < len(bits))  # doubling drops the sign


def find_zero_scale(matrix: Weight) -> Finding | None:
    for key in matrix.encoding.scale_keys(matrix.matrix_shape):
        if (row := _first_damaged_row(matrix, key)) is not None:
            message = (
                f"{matrix.name} has a scale of zero over codes that are not zero, in row {row:,}, so those weights "
                "would become zeros."
            )
            return Finding(ZERO_SCALE, matrix.name, message, "Fetch or export the model again.")
    return None


def _first_damaged_row(matrix: Weight, key: str) -> int | None:
    """Return the first row that a zero among the scales `key` blanks, unless a quantizer's underflow explains it.

    Weights so small that their scale rounds to zero are no loss. A quantizer that divides by the rounded scale
    saturates their codes. One that rounds the scale last leaves ordinary codes, and the evidence is in the scales.
    """
    stored = matrix.parts[key]
    near_underflow = _NEAR_UNDERFLOW.get(stored.dtype, 0.0)
    damaged, dead, smallest = None, None, inf
    for top, rows in _bands(matrix):
        scales = _read(rows.parts[key]).float().abs()
        zeros = scales == 0
        smallest = min(smallest, float(scales.masked_fill(zeros, inf).min()))
        if damaged is not None or not zeros.any():
            continue
        lost = _values_under(zeros, rows, key)
        levels = np.unique(lost[lost != 0].numpy()).tolist()
        if not levels or (len(levels) <= 2 and (near_underflow or levels[0] < 0 < levels[-1])):
            continue
        blanked = lost.any(1)
        # GPTQ and AWQ store a row's scales far apart. Only a row of tiny weights makes them all zero, and no others.
        if near_underflow and stored.strides and len(zeros) == len(lost) and zeros.shape[1] > 1:
            dead = top + int(blanked.nonzero()[0]) if dead is None else dead
            blanked &= ~zeros.all(1)
        if blanked.any():
            damaged = top + int(blanked.nonzero()[0])
    if smallest <= near_underflow:
        return None
    return dead if smallest == inf and dead is not None else damaged


def _bands(matrix: Weight) -> Iterator[tuple[int, Weight]]:
    rows, columns = shape = matrix.matrix_shape
    height = band_height(CPU_BAND_ELEMENTS, columns, matrix.encoding.row_alignment(shape))
    return ((top, matrix.rows(top, min(top + height, rows))) for top in range(0, rows, height))


def _values_under(zeros: Tensor, rows: Weight, key: str) -> Tensor:
    """Return what the codes, less their zero points, would add if the zero scales were 1. Elsewhere return 0."""
    parts = {name: _read(part) for name, part in rows.parts.items()}

    def decode(scales: Tensor) -> Tensor:
        band = Band(rows.encoding, rows.matrix_shape, parts | {key: scales.float().to(parts[key].dtype)})
        return band.decode().nan_to_num(0.0, 0.0, 0.0)

    return decode(zeros) - decode(zeros & False)


def _read(stored: StoredTensor) -> Tensor:
    import torch

    tensor_io.read(stored, data := np.empty(stored.nbytes, np.uint8))
    return torch.from_numpy(data).view(torch_dtype(stored.dtype)).view(stored.shape)
