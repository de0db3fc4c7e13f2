"""The reference implementation of the kernels, in plain torch. It defines the results.

step = the group's scale as float32, divided by the global scale if there is one
code = the element nearest to |value| × (1 / step), ties to even, with the value's sign
"""

from functools import cache

import torch
from torch import Tensor

from quantkit_microscaling.grids import E4M3, EXPONENT_CARRY, Groups, Minifloat

_EXPONENT = 0x7F800000
_CHUNK_ELEMENTS = 1 << 17  # so that the search's temporaries stay in a core's cache


def decode(source: Groups) -> Tensor:
    table = _values_by_byte(source.grid.element).to(source.codes.device)
    values = table.index_select(0, source.codes.reshape(-1).int()).view(torch.float32)
    return values.view(*source.scales.shape, -1).mul_(steps_of(source.scales, source)[..., None]).flatten(1)


def encode(values: Tensor, out: Groups, importance: Tensor | None) -> None:
    height = max(1, _CHUNK_ELEMENTS // values.shape[1])
    for top in range(0, len(values), height):
        rows = slice(top, top + height)
        groups = values[rows].view(*out.scales[rows].shape, -1)
        magnitudes = groups.abs()
        scales = out.scales[rows].copy_(_choose_scales(magnitudes, out, importance))
        codes = _codes(magnitudes.mul_(steps_of(scales, out).reciprocal_()[..., None]), out.grid.element)
        codes.add_(groups.signbit().view(torch.uint8), alpha=1 << (out.grid.element.bits - 1))
        pack(codes.flatten(1), out.codes[rows])


def pack(codes: Tensor, out: Tensor) -> None:
    """Copy uint8 codes into `out`, two to a byte if `out` is half as wide."""
    if codes.shape != out.shape:
        pairs = codes.contiguous().view(torch.int16)
        codes = pairs | pairs >> 4
    out.copy_(codes)


def steps_of(scales: Tensor, groups: Groups) -> Tensor:
    """Decode scale bytes to the float32 step that multiplies each element, including the global scale."""
    if groups.tensor_scale is None:
        return _POWERS_OF_TWO.to(scales.device)[scales.int()]
    steps = values_by_code(E4M3).to(scales.device)[scales.int()]
    return steps / groups.tensor_scale if groups.divides else steps * groups.tensor_scale


@cache
def values_by_code(element: Minifloat) -> Tensor:
    """Return the float32 value of every code, indexed by code."""
    codes = torch.arange(1 << (element.bits - 1), dtype=torch.float64)
    binade = (codes // (1 << element.mantissa_bits) - 1).clamp_min(0)
    spacing = 2 ** (binade + element.min_exponent - element.mantissa_bits)
    values = (codes - binade * (1 << element.mantissa_bits)) * spacing
    values = values.float().masked_fill(values > element.largest, torch.nan)
    return torch.cat([values, -values])


_POWERS_OF_TWO = torch.cat([2 ** torch.arange(-127.0, 128, dtype=torch.float64), torch.tensor([torch.nan])]).float()


@cache
def _values_by_byte(element: Minifloat) -> Tensor:
    """Return a table from byte to value. The two floats of a byte of 4-bit codes are one int64, for a single lookup."""
    values, byte = values_by_code(element), torch.arange(256)
    return (
        values if element.bits == 8 else torch.stack([values[byte & 15], values[byte >> 4]], 1).view(torch.int64)[:, 0]
    )


def _choose_scales(magnitudes: Tensor, out: Groups, importance: Tensor | None) -> Tensor:
    grid, largest = out.grid, magnitudes.amax(2)
    if out.tensor_scale is None:
        default = ((largest.view(torch.int32) + EXPONENT_CARRY) >> 23) - grid.element.max_exponent
    else:
        default = _codes(largest * out.tensor_scale / largest.new_tensor(grid.element.largest), E4M3).int()
    candidates = [(default + offset).clamp_(1, grid.largest_scale_byte) for offset in grid.offsets]
    if len(candidates) == 1:
        return candidates[0]
    best, best_cost, unit = candidates[0], None, steps_of(candidates[0], out)
    for scales in candidates:
        steps = steps_of(scales, out)
        quotients = magnitudes * steps.reciprocal()[..., None]
        shifted, rounders = _add_rounders(quotients.clamp_max(grid.element.largest), grid.element)
        errors = shifted.sub_(rounders).sub_(quotients).square_()
        if importance is not None:
            errors.mul_(importance.view(-1, grid.group))
        cost = errors.sum(2).mul_((steps / unit).square_())  # in default steps, so that nothing overflows
        best, best_cost = (
            (best, cost) if best_cost is None else (scales.where(cost < best_cost, best), cost.minimum(best_cost))
        )
    return best


def _add_rounders(magnitudes: Tensor, element: Minifloat) -> tuple[Tensor, Tensor]:
    """Round in place by adding the power of two that leaves only the element's mantissa bits. Return sum and addend."""
    rounders = magnitudes.clamp_min(2.0**element.min_exponent)
    rounders.view(torch.int32).bitwise_and_(_EXPONENT).add_((23 - element.mantissa_bits) << 23)
    return magnitudes.add_(rounders), rounders


def _codes(magnitudes: Tensor, element: Minifloat) -> Tensor:
    """Return the nearest codes as uint8, overwriting `magnitudes`."""
    shifted, rounders = (
        each.view(torch.int32) for each in _add_rounders(magnitudes.clamp_max_(element.largest), element)
    )
    steps = shifted.sub_(rounders)  # counted from zero, at the spacing of its binade
    binades = rounders.bitwise_right_shift_(23).sub_(150 + element.min_exponent - element.mantissa_bits)
    return steps.add_(binades, alpha=1 << element.mantissa_bits).to(torch.uint8)
