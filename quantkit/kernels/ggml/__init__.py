"""ggml's block types: encoding in three steps, decoding, and the one place that chooses who does the work.

    scales = choose_scales("Q4_K", values, importance)
    codes, sums = round_codes(values, scales)
    pack(scales, codes, out)

Any other rounding may replace the second step: `Scales.steps_and_offsets` gives each group's grid, and
`Scales.grid` the range of its codes. `values` is a float32, bfloat16 or float16 matrix whose rows are whole blocks.
Each block is encoded on its own, so any slice of rows, or of whole blocks of columns, gives the same result.

numba serves the CPU and Triton the GPU. Both are imported on first use. They decode alike, and agree on the bytes
of the plain rule; the GPU searches more widely.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from quantkit.kernels.ggml.grids import BLOCK_TYPES, LEVELS, Grid
from quantkit.kernels.ggml.scales import Scales

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = ["BLOCK_TYPES", "LEVELS", "Grid", "Scales", "backend_for", "choose_scales", "decode", "pack", "round_codes"]


class Backend(Protocol):
    def choose_scales(self, values: Tensor, importance: Tensor | None, out: Scales) -> None: ...
    def round_codes(self, values: Tensor, scales: Scales, codes: Tensor) -> Tensor: ...
    def pack(self, scales: Scales, codes: Tensor, out: Tensor) -> None: ...
    def decode(self, name: str, stored: Tensor, out: Tensor) -> None: ...


def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        from quantkit.kernels.ggml import triton_launch

        return triton_launch
    from quantkit.kernels.ggml import cpu_launch

    return cpu_launch


def is_searched(name: str, weighted: bool) -> bool:
    return name != "Q8_0" and (weighted or not BLOCK_TYPES[name].plain_rule)


def choose_scales(name: str, values: Tensor, importance: Tensor | None = None) -> Scales:
    """`importance` is float32 [columns]: the mean square of each input. Only ratios within a block matter.

    Q8_0 follows ggml's plain rule, as do Q4_0, Q4_1, Q5_0 and Q5_1 without importance. All else is searched.
    A block that holds NaN or infinity, or is too large for float16 factors, gets a factor that is not finite.
    """
    import torch

    kind, columns = BLOCK_TYPES[name], values.shape[1]
    if columns % kind.grid.size:
        raise ValueError(f"{name} takes rows that are multiples of {kind.grid.size}, not of length {columns}")
    if importance is not None and importance.shape != (columns,):
        raise ValueError(f"importance has shape {tuple(importance.shape)}, for rows of length {columns}")
    blocks = values.numel() // kind.grid.size
    factors = values.new_empty(blocks, 2, dtype=torch.float32)
    multipliers = values.new_empty(blocks, 2, kind.grid.groups, dtype=torch.int8)
    scales = Scales(name, factors, multipliers, not is_searched(name, importance is not None))
    importance = None if importance is None or scales.plain else importance.float().contiguous()
    backend_for(values.device).choose_scales(values.contiguous(), importance, scales)
    return scales


def round_codes(values: Tensor, scales: Scales) -> tuple[Tensor, Tensor]:
    """Each weight's nearest code, as int8, and float32 [n, 2] partial sums of squared errors and squared values."""
    import torch

    _check_count("values", values, len(scales.factors) * scales.grid.size)
    codes = values.new_empty(values.shape, dtype=torch.int8)
    return codes, backend_for(values.device).round_codes(values.contiguous(), scales, codes)


def pack(scales: Scales, codes: Tensor, out: Tensor) -> None:
    """Fill contiguous uint8 [rows, bytes in a row] from int8 codes between `Grid.low` and `Grid.high`."""
    import torch

    if (codes.dtype, out.dtype) != (torch.int8, torch.uint8) or not out.is_contiguous():
        raise ValueError(f"int8 codes are packed into contiguous uint8, not {codes.dtype} into {out.dtype}")
    _check_count("codes", codes, len(scales.factors) * scales.grid.size)
    _check_count("bytes", out, len(scales.factors) * BLOCK_TYPES[scales.type].nbytes)
    backend_for(codes.device).pack(scales, codes.contiguous(), out)


def decode(name: str, stored: Tensor) -> Tensor:
    """uint8 [rows, bytes in a row] as float32 [rows, columns]."""
    import torch

    kind, (rows, row_bytes) = BLOCK_TYPES[name], stored.shape
    if row_bytes % kind.nbytes:
        raise ValueError(f"{name} has blocks of {kind.nbytes} bytes, which do not fill a row of {row_bytes}")
    out = stored.new_empty(rows, row_bytes // kind.nbytes * kind.grid.size, dtype=torch.float32)
    backend_for(stored.device).decode(name, stored.contiguous(), out)
    return out


def _check_count(what: str, tensor: Tensor, expected: int) -> None:
    """The kernels do not check bounds."""
    if tensor.numel() != expected:
        raise ValueError(f"these scales go with {expected} {what}, not {tensor.numel()}")
