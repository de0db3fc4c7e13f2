"""The reference implementation of the kernels, in plain torch. It defines the results.

    scale = round_scales(max(amax, min_amax) / max_code)      all in float32
    code  = round_to_nearest_even(clamp(value × (1 / scale), ±max_code))

Work is done in place on per-thread scratch memory: on bands that fit the cache, page faults on fresh temporaries would
cost more than the arithmetic.
"""

import threading

import torch
from torch import Tensor

from quantkit.kernels.operand import FP8_MAX, TENSOR, Block, Operand

NAME = "torch"

_EXPONENT = 0x7F800000
_MANTISSA = 0x007FFFFF


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[tuple[str, torch.device], Tensor] = {}

    def take(self, name: str, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        key, count = (name, like.device), like.numel()
        if key not in self.buffers or len(self.buffers[key]) < count:
            self.buffers[key] = torch.empty(count, dtype=dtype, device=like.device)
        return self.buffers[key][:count].view(like.shape)


_scratch = _Scratch()


def decode(source: Operand) -> Tensor:
    return _decode_into(torch.empty_like(source.values, dtype=torch.float32), source)


def amax(source: Operand) -> Tensor:
    return _decode_into(_scratch.take("values", source.values), source).abs_().amax(1)


def transcode(source: Operand, out: Operand, amax: float | None) -> Tensor:
    values = _decode_into(_scratch.take("values", source.values), source)
    work = _scratch.take("work", values)
    if out.scales is None:
        out.values.copy_(values)
    else:
        absmax = _block_absmax(values, work, source, out, amax)
        scales = round_scales(absmax.clamp_min(out.min_amax) / absmax.new_tensor(out.max_code), out)
        out.scales.copy_(scales)
        multiply(values, scales.reciprocal(), out.block, work).clamp_(-out.max_code, out.max_code)
        out.values.copy_(work if out.values.is_floating_point() else work.round_())
    error = _decode_into(work, out, may_hold_nan=False).sub_(values).view(-1)
    flat = values.view(-1)
    return torch.stack([error.dot(error), flat.dot(flat)])[None]


def _block_absmax(values: Tensor, work: Tensor, source: Operand, out: Operand, amax: float | None) -> Tensor:
    """Return the absmax that each scale of `out` must cover."""
    if out.block == TENSOR:
        return values.new_tensor([[amax]])
    absmax = block_max(block_max(torch.abs(values, out=work), 0, out.block.rows), 1, out.block.columns)
    if source.scales is not None and out.keeps_scales_of(source):
        old = source.scales.float()
        absmax = torch.where(old.view(torch.int32) & _MANTISSA == 0, old.abs() * out.max_code, absmax)
    return absmax


def block_max(magnitudes: Tensor, axis: int, size: int | None) -> Tensor:
    if size is None:
        return magnitudes.amax(axis, keepdim=True)
    if size == 1:
        return magnitudes
    if padding := -magnitudes.shape[axis] % size:
        magnitudes = torch.nn.functional.pad(magnitudes, (0, padding) if axis else (0, 0, 0, padding))
    return torch.unflatten(magnitudes, axis, (-1, size)).amax(axis + 1)


def round_scales(scales: Tensor, out: Operand) -> Tensor:
    """Round float32 scales to values that the stored dtype holds, so that codes are chosen for the stored scale."""
    assert out.scales is not None
    if out.power_of_two:
        return ((scales.view(torch.int32) + _MANTISSA) & _EXPONENT).view(torch.float32)
    stored = scales.to(out.scales.dtype)
    if stored.dtype == torch.float16:
        # Most scales are subnormal in float16, where rounding down could clip or reach zero.
        stored = (stored.view(torch.int16) + (stored.float() < scales)).view(torch.float16)
    return stored.float()


def _decode_into(result: Tensor, source: Operand, may_hold_nan: bool = True) -> Tensor:
    if source.values.dtype == torch.float8_e4m3fn:
        _widen_fp8(result, source.values, may_hold_nan)
    else:
        result.copy_(source.values)
    if source.scales is not None:
        multiply(result, source.scales.float(), source.block, result)
    return result


def _widen_fp8(result: Tensor, codes: Tensor, may_hold_nan: bool) -> None:
    """Do `result.copy_(codes)` ten times faster: a code's bits, shifted into a float16, equal its value / 256."""
    bits = _scratch.take("bits", codes, torch.int16).copy_(codes.view(torch.int8))
    bits.mul_(1 << 7).bitwise_and_(~0x4000)  # sign extension has put the sign in two bits; keep the top one
    result.copy_(bits.view(torch.float16)).mul_(256.0)
    if may_hold_nan and (result.max() > FP8_MAX or result.min() < -FP8_MAX):  # the NaN codes read as ±480
        result.copy_(codes)


def multiply(values: Tensor, scales: Tensor, block: Block, result: Tensor) -> Tensor:
    """Multiply each value by the scale of its block, into `result`."""
    rows, columns = values.shape
    if block.rows == 1 and block.columns and columns % block.columns == 0:
        groups = (rows, -1, block.columns)
        torch.mul(values.view(groups), scales[:, :, None], out=result.view(groups))
        return result
    if block.columns:
        scales = scales.repeat_interleave(min(block.columns, columns), dim=1)[:, :columns]
    height = block.rows or rows
    whole = rows // height
    split = whole * height
    bands = (whole, height, columns)
    torch.mul(values[:split].view(bands), scales[:whole, None], out=result[:split].view(bands))
    if split < rows:
        torch.mul(values[split:], scales[whole:], out=result[split:])
    return result
