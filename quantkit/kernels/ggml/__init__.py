"""Encode and decode ggml's block types. This module picks the backend for a device.

`encode` chooses scales, rounds each weight to its nearest code, and packs both. To round in another way, as GPTQ does,
call `choose_scales`, round to the grid that `Scales.steps_and_offsets` and `Scales.grid` describe, and call `pack`.

`values` is a float32, bfloat16 or float16 matrix whose rows are whole blocks. Each block is encoded on its own, so any
slice of rows, or of whole blocks of columns, gives the same result. A block that holds NaN or infinity, or whose d or
dmin overflows float16, gets a d or dmin that is not finite.

`importance` is the imatrix entry, float32 [columns]: the mean square of each input. Only ratios within a block matter.
Q8_0 takes its scales from a block's extreme values by ggml's legacy rule, as do Q4_0, Q4_1, Q5_0 and Q5_1 without
importance. All other scales are searched.

The CPU backend is numba and the GPU backend is Triton. Both are imported on first use. They decode alike, and write the
same bytes under the legacy rule; the GPU's search tries more candidates.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from quantkit.kernels.ggml.grids import BLOCK_TYPES, LEVELS, Grid, Scales

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = ["BLOCK_TYPES", "LEVELS", "Grid", "Scales", "backend_for", "choose_scales", "decode", "encode", "pack"]


class Backend(Protocol):
    def encode(
        self, values: Tensor, importance: Tensor | None, scales: Scales, codes: Tensor, out: Tensor
    ) -> Tensor: ...
    def choose_scales(self, values: Tensor, importance: Tensor | None, out: Scales) -> None: ...
    def pack(self, scales: Scales, codes: Tensor, out: Tensor) -> None: ...
    def decode(self, name: str, stored: Tensor, out: Tensor) -> None: ...


def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        from quantkit.kernels.ggml import triton_launch

        return triton_launch
    from quantkit.kernels.ggml import cpu_launch

    return cpu_launch


def is_searched(name: str, weighted: bool) -> bool:
    return name in BLOCK_TYPES and name != "Q8_0" and (weighted or not BLOCK_TYPES[name].legacy)


def encode(name: str, values: Tensor, importance: Tensor | None, out: Tensor) -> Tensor:
    """Encode into uint8 [rows, row bytes]. Return float32 [n, 2] partial sums of squared errors and squared values."""
    import torch

    importance, scales = _allocate_scales(name, values, importance)
    _check_buffer("bytes", out, torch.uint8, len(scales.dm) * BLOCK_TYPES[name].nbytes)
    codes = values.new_empty(values.shape, dtype=torch.int8)
    return backend_for(values.device).encode(values.contiguous(), importance, scales, codes, out)


def choose_scales(name: str, values: Tensor, importance: Tensor | None = None) -> Scales:
    importance, scales = _allocate_scales(name, values, importance)
    backend_for(values.device).choose_scales(values.contiguous(), importance, scales)
    return scales


def pack(scales: Scales, codes: Tensor, out: Tensor) -> None:
    """Pack scales, and int8 codes between `Grid.low` and `Grid.high`, into uint8 [rows, row bytes]."""
    import torch

    codes = codes.contiguous()
    _check_buffer("codes", codes, torch.int8, len(scales.dm) * scales.grid.size)
    _check_buffer("bytes", out, torch.uint8, len(scales.dm) * BLOCK_TYPES[scales.type].nbytes)
    backend_for(codes.device).pack(scales, codes, out)


def decode(name: str, stored: Tensor) -> Tensor:
    """Decode uint8 [rows, row bytes] to float32 [rows, columns]."""
    import torch

    kind, (rows, row_bytes) = BLOCK_TYPES[name], stored.shape
    if row_bytes % kind.nbytes:
        raise ValueError(f"{name} has blocks of {kind.nbytes} bytes, which do not fill a row of {row_bytes}")
    out = stored.new_empty(rows, row_bytes // kind.nbytes * kind.grid.size, dtype=torch.float32)
    backend_for(stored.device).decode(name, stored.contiguous(), out)
    return out


def _allocate_scales(name: str, values: Tensor, importance: Tensor | None) -> tuple[Tensor | None, Scales]:
    """Check the shapes. Return the importance as the kernels take it, and uninitialized scales."""
    import torch

    grid, columns = BLOCK_TYPES[name].grid, values.shape[1]
    if columns % grid.size:
        raise ValueError(f"{name} takes rows that are multiples of {grid.size}, not of length {columns}")
    if importance is not None and importance.shape != (columns,):
        raise ValueError(f"importance has shape {tuple(importance.shape)}, for rows of length {columns}")
    blocks = values.numel() // grid.size
    dm = values.new_empty(blocks, 2, dtype=torch.float32)
    scales_mins = values.new_empty(blocks, 2, grid.sub_blocks, dtype=torch.int8)
    scales = Scales(name, dm, scales_mins, not is_searched(name, importance is not None))
    return None if importance is None or scales.legacy_rule else importance.float().contiguous(), scales


def _check_buffer(what: str, tensor: Tensor, dtype: torch.dtype, count: int) -> None:
    """Refuse a tensor of the wrong size, dtype or strides, since the kernels do not check bounds."""
    if (tensor.dtype, tensor.numel()) != (dtype, count) or not tensor.is_contiguous():
        raise ValueError(f"expected {count} contiguous {what} as {dtype}, not {tensor.numel()} as {tensor.dtype}")
