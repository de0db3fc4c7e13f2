"""Rounding, packing and decoding on a GPU. Rows past the end of a tile repeat the last, so nothing needs a mask.

Bits move by table. For each byte to pack, or item to unpack, a table has a column with the pieces that make it up.
"""

import triton
import triton.language as tl

from quantkit.kernels.ggml.triton_numbers import (
    INFINITY,
    level_of,
    nearest_integer,
    nearest_level,
    reciprocal,
    to_half,
)
from quantkit.kernels.triton_numbers import widen

TABLE_WIDTH = tl.constexpr(256)


@triton.jit
def _plain_code(x: tl.tensor, d: tl.tensor, dmin: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """As ggml rounds where it does not search: by the factors before they become float16, and not to even."""
    inverse = tl.div_rn(1.0, d)
    quotient = (x + dmin[:, None]) * tl.where(tl.abs(inverse) < INFINITY, inverse, 0.0)[:, None]
    if GRID.low == -GRID.high:
        code = tl.floor(tl.abs(quotient) + 0.49999997)  # 0.5 would carry the float below it up
        code = tl.where(quotient < 0, -code, code)
    else:
        code = tl.floor(quotient + (0.5 - GRID.low)) + GRID.low
    return tl.minimum(tl.maximum(code, GRID.low), GRID.high)


@triton.jit
def round_codes(
    values: tl.tensor,
    factors: tl.tensor,
    multipliers: tl.tensor,
    codes: tl.tensor,
    sums: tl.tensor,
    blocks: tl.tensor,
    GRID: tl.constexpr,
    PLAIN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Round TILE blocks, and leave their squared error and squared values in `sums`."""
    groups: tl.constexpr = GRID.size // GRID.group_size
    wanted = tl.program_id(0).to(tl.int64) * (TILE * groups) + tl.arange(0, TILE * groups)
    group = tl.minimum(wanted, blocks.to(tl.int64) * groups - 1)
    block, place = group // groups, group[:, None] * GRID.group_size + tl.arange(0, GRID.group_size)[None, :]
    x = widen(tl.load(values + place), False)
    d, dmin = tl.load(factors + 2 * block), tl.load(factors + 2 * block + 1)
    step = to_half(d) * tl.load(multipliers + block * groups + group).to(tl.float32)
    offset = to_half(dmin) * tl.load(multipliers + (block + 1) * groups + group).to(tl.float32)
    if PLAIN:
        code = _plain_code(x, d, dmin, GRID)
        level = code
    elif GRID.nonlinear:
        level, code = nearest_level(x * reciprocal(step)[:, None])
    else:
        code = nearest_integer((x + offset[:, None]) * reciprocal(step)[:, None], GRID.low, GRID.high)
        level = code
    tl.store(codes + place, code.to(tl.int8))
    error = step[:, None] * level - offset[:, None] - x
    tl.store(sums + 2 * tl.program_id(0), tl.sum(tl.where(wanted == group, tl.sum(error * error, 1), 0.0), 0))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(tl.where(wanted == group, tl.sum(x * x, 1), 0.0), 0))


@triton.jit
def _gather(rows: tl.tensor, table: tl.tensor, column: tl.tensor, BIAS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Assemble values from pieces of what `rows` points to. An entry's bytes are an index, two shifts and a mask."""
    result = 0
    for layer in tl.static_range(DEPTH):
        entry = tl.load(table + layer * TABLE_WIDTH + column)
        source = tl.load(rows + (entry & 255)).to(tl.int32) + BIAS
        result |= (source >> (entry >> 8 & 7) & (entry >> 24 & 255)) << (entry >> 16 & 7)
    return result


@triton.jit
def _pack_field(
    items: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    ITEMS: tl.constexpr,
    NBYTES: tl.constexpr,
    FIELD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The tile is flat, so that neighbouring threads take neighbouring bytes in every version of Triton."""
    index = tl.arange(0, TILE * FIELD.padded_bytes)
    block = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + index // FIELD.padded_bytes, blocks - 1)
    byte = tl.minimum(index % FIELD.padded_bytes, FIELD.nbytes - 1) + FIELD.first_byte
    packed = _gather(items + block * ITEMS, table, byte, FIELD.bias, FIELD.depth)
    tl.store(out + block * NBYTES + byte, packed.to(tl.uint8))


@triton.jit
def _store_half(place: tl.tensor, value: tl.tensor) -> None:
    """Whole, since ptxas 12.8 can compile the low byte of a float16 as a conversion of its value to uint8."""
    tl.store(place.to(tl.pointer_type(tl.float16)), value.to(tl.float16))


@triton.jit
def _load_half(place: tl.tensor) -> tl.tensor:
    bits = tl.load(place).to(tl.int32) | tl.load(place + 1).to(tl.int32) << 8
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit(do_not_specialize=["blocks"])
def pack(
    codes: tl.tensor,
    factors: tl.tensor,
    multipliers: tl.tensor,
    out: tl.tensor,
    code_table: tl.tensor,
    multiplier_table: tl.tensor,
    blocks: tl.tensor,
    GRID: tl.constexpr,
    LAYOUT: tl.constexpr,
    CODES: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    groups: tl.constexpr = GRID.size // GRID.group_size
    block = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), blocks - 1)
    start = out + block * LAYOUT.nbytes
    _pack_field(codes, code_table, out, blocks, GRID.size, LAYOUT.nbytes, CODES, TILE)
    if groups > 1:
        _pack_field(multipliers, multiplier_table, out, blocks, 2 * groups, LAYOUT.nbytes, MULTIPLIERS, TILE)
    _store_half(start + LAYOUT.d_at, tl.load(factors + 2 * block))
    if GRID.affine:
        _store_half(start + LAYOUT.d_at + 2, tl.load(factors + 2 * block + 1) * (1.0 if groups > 1 else -1.0))


@triton.jit
def _unpack_field(start: tl.tensor, table: tl.tensor, item: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return (_gather(start[:, None], table, item[None, :], 0, FIELD.depth) - FIELD.bias).to(tl.int8)


@triton.jit(do_not_specialize=["blocks", "stored"])
def decode(
    stored: tl.tensor,
    out: tl.tensor,
    code_table: tl.tensor,
    multiplier_table: tl.tensor,
    blocks: tl.tensor,
    GRID: tl.constexpr,
    LAYOUT: tl.constexpr,
    CODES: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    groups: tl.constexpr = GRID.size // GRID.group_size
    block = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), blocks - 1)
    start, column = stored + block * LAYOUT.nbytes, tl.arange(0, GRID.size)
    code = _unpack_field(start, code_table, column, CODES)
    value = _load_half(start + LAYOUT.d_at)[:, None] * (level_of(code) if GRID.nonlinear else code.to(tl.float32))
    if groups > 1:
        group = column // GRID.group_size
        value *= _unpack_field(start, multiplier_table, group, MULTIPLIERS).to(tl.float32)
        if GRID.affine:
            m = _unpack_field(start, multiplier_table, group + groups, MULTIPLIERS).to(tl.float32)
            value -= _load_half(start + LAYOUT.d_at + 2)[:, None] * m
    elif GRID.affine:
        value += _load_half(start + LAYOUT.d_at + 2)[:, None]
    tl.store(out + block[:, None] * GRID.size + column[None, :], value)
