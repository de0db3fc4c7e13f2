"""Rounding, packing and decoding on a GPU. Indices past the last block are clamped to it, so nothing needs a mask.

Packing is table-driven: each byte to pack, or item to unpack, has a column that lists the pieces that make it up.
"""

import triton
import triton.language as tl

from quantkit.kernels.ggml import grids, search_settings
from quantkit.kernels.triton_numbers import widen

TABLE_WIDTH = tl.constexpr(256)
INFINITY = tl.constexpr(float("inf"))
LEVELS = tl.constexpr(grids.LEVELS)
_ROUNDER = tl.constexpr(search_settings.ROUNDER)
_SMALLEST_DIVISOR = tl.constexpr(search_settings.SMALLEST_DIVISOR)


@triton.jit
def reciprocal(a: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(a) > _SMALLEST_DIVISOR, 1.0 / a, 0.0)


@triton.jit
def nearest_integer(a: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """Round and clamp with two additions, one of which fuses into an FMA. A rounding instruction is 8 times slower."""
    return tl.minimum(tl.maximum(a + _ROUNDER, _ROUNDER + LOW), _ROUNDER + HIGH) - _ROUNDER


@triton.jit
def nearest_level(a: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the nearest entry of the nonlinear codebook, and its code."""
    level, code = tl.full(a.shape, LEVELS[0], tl.float32), tl.zeros(a.shape, tl.float32)
    for i in tl.static_range(15):
        above = a > (LEVELS[i] + LEVELS[i + 1]) / 2
        level, code = tl.where(above, LEVELS[i + 1] * 1.0, level), tl.where(above, i + 1.0, code)
    return level, code


@triton.jit
def level_of(code: tl.tensor) -> tl.tensor:
    level = tl.zeros(code.shape, tl.float32)
    for i in tl.static_range(16):
        level = tl.where(code == i, LEVELS[i] * 1.0, level)
    return level


@triton.jit
def to_half(a: tl.tensor) -> tl.tensor:
    return a.to(tl.float16).to(tl.float32)


@triton.jit
def _legacy_code(x: tl.tensor, d: tl.tensor, dmin: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """Round as ggml's legacy rule does: with d and dmin still in float32, and with ties not going to even."""
    inverse = tl.div_rn(1.0, d)
    quotient = (x + dmin[:, None]) * tl.where(tl.abs(inverse) < INFINITY, inverse, 0.0)[:, None]
    if GRID.low == -GRID.high:
        code = tl.floor(tl.abs(quotient) + 0.49999997)  # 0.5 would round up the float below 0.5
        code = tl.where(quotient < 0, -code, code)
    else:
        code = tl.floor(quotient + (0.5 - GRID.low)) + GRID.low
    return tl.minimum(tl.maximum(code, GRID.low), GRID.high)


@triton.jit
def round_codes(
    values: tl.tensor,
    dm: tl.tensor,
    scales_mins: tl.tensor,
    codes: tl.tensor,
    sums: tl.tensor,
    blocks: tl.tensor,
    GRID: tl.constexpr,
    LEGACY_RULE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Round TILE blocks to `codes`, and write their sums of squared errors and squared values to `sums`."""
    sub_blocks: tl.constexpr = GRID.size // GRID.sub_size
    unclamped = tl.program_id(0).to(tl.int64) * (TILE * sub_blocks) + tl.arange(0, TILE * sub_blocks)
    sub = tl.minimum(unclamped, blocks.to(tl.int64) * sub_blocks - 1)
    block, index = sub // sub_blocks, sub[:, None] * GRID.sub_size + tl.arange(0, GRID.sub_size)[None, :]
    x = widen(tl.load(values + index), False)
    d, dmin = tl.load(dm + 2 * block), tl.load(dm + 2 * block + 1)
    step = to_half(d) * tl.load(scales_mins + block * sub_blocks + sub).to(tl.float32)
    offset = to_half(dmin) * tl.load(scales_mins + (block + 1) * sub_blocks + sub).to(tl.float32)
    if LEGACY_RULE:
        code = _legacy_code(x, d, dmin, GRID)
        level = code
    elif GRID.nonlinear:
        level, code = nearest_level(x * reciprocal(step)[:, None])
    else:
        code = nearest_integer((x + offset[:, None]) * reciprocal(step)[:, None], GRID.low, GRID.high)
        level = code
    tl.store(codes + index, code.to(tl.int8))
    error = step[:, None] * level - offset[:, None] - x
    tl.store(sums + 2 * tl.program_id(0), tl.sum(tl.where(unclamped == sub, tl.sum(error * error, 1), 0.0), 0))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(tl.where(unclamped == sub, tl.sum(x * x, 1), 0.0), 0))


@triton.jit
def gather(rows: tl.tensor, table: tl.tensor, column: tl.tensor, BIAS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Assemble values from bit pieces of `rows`. A table entry's four bytes are an index, two shifts and a mask."""
    result = 0
    for layer in tl.static_range(DEPTH):
        entry = tl.load(table + layer * TABLE_WIDTH + column)
        source = tl.load(rows + (entry & 255)).to(tl.int32) + BIAS
        result |= (source >> (entry >> 8 & 7) & (entry >> 24 & 255)) << (entry >> 16 & 7)
    return result


@triton.jit
def pack_field(
    items: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    ITEMS: tl.constexpr,
    NBYTES: tl.constexpr,
    FIELD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Pack a field through a flat tile, so that neighbouring threads take neighbouring bytes in any Triton version."""
    index = tl.arange(0, TILE * FIELD.padded_bytes)
    block = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + index // FIELD.padded_bytes, blocks - 1)
    byte = tl.minimum(index % FIELD.padded_bytes, FIELD.nbytes - 1) + FIELD.first_byte
    packed = gather(items + block * ITEMS, table, byte, FIELD.bias, FIELD.depth)
    tl.store(out + block * NBYTES + byte, packed.to(tl.uint8))


@triton.jit
def _store_half(pointer: tl.tensor, value: tl.tensor) -> None:
    """Store a float16 whole: ptxas 12.8 can miscompile taking its low byte as converting its value to uint8."""
    tl.store(pointer.to(tl.pointer_type(tl.float16)), value.to(tl.float16))


@triton.jit
def _load_half(pointer: tl.tensor) -> tl.tensor:
    bits = tl.load(pointer).to(tl.int32) | tl.load(pointer + 1).to(tl.int32) << 8
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit(do_not_specialize=["blocks"])
def pack(
    codes: tl.tensor,
    dm: tl.tensor,
    scales_mins: tl.tensor,
    out: tl.tensor,
    code_table: tl.tensor,
    scale_table: tl.tensor,
    blocks: tl.tensor,
    GRID: tl.constexpr,
    LAYOUT: tl.constexpr,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sub_blocks: tl.constexpr = GRID.size // GRID.sub_size
    block = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), blocks - 1)
    start = out + block * LAYOUT.nbytes
    pack_field(codes, code_table, out, blocks, GRID.size, LAYOUT.nbytes, CODES, TILE)
    if sub_blocks > 1:
        pack_field(scales_mins, scale_table, out, blocks, 2 * sub_blocks, LAYOUT.nbytes, SCALES, TILE)
    _store_half(start + LAYOUT.d_offset, tl.load(dm + 2 * block))
    if GRID.affine:
        _store_half(start + LAYOUT.d_offset + 2, tl.load(dm + 2 * block + 1) * (1.0 if sub_blocks > 1 else -1.0))


@triton.jit
def _unpack_field(start: tl.tensor, table: tl.tensor, item: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return (gather(start[:, None], table, item[None, :], 0, FIELD.depth) - FIELD.bias).to(tl.int8)


@triton.jit(do_not_specialize=["blocks", "stored"])
def decode(
    stored: tl.tensor,
    out: tl.tensor,
    code_table: tl.tensor,
    scale_table: tl.tensor,
    blocks: tl.tensor,
    GRID: tl.constexpr,
    LAYOUT: tl.constexpr,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sub_blocks: tl.constexpr = GRID.size // GRID.sub_size
    block = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), blocks - 1)
    start, column = stored + block * LAYOUT.nbytes, tl.arange(0, GRID.size)
    code = _unpack_field(start, code_table, column, CODES)
    value = _load_half(start + LAYOUT.d_offset)[:, None] * (level_of(code) if GRID.nonlinear else code.to(tl.float32))
    if sub_blocks > 1:
        sub = column // GRID.sub_size
        value *= _unpack_field(start, scale_table, sub, SCALES).to(tl.float32)
        if GRID.affine:
            m = _unpack_field(start, scale_table, sub + sub_blocks, SCALES).to(tl.float32)
            value -= _load_half(start + LAYOUT.d_offset + 2)[:, None] * m
    elif GRID.affine:
        value += _load_half(start + LAYOUT.d_offset + 2)[:, None]
    tl.store(out + block[:, None] * GRID.size + column[None, :], value)
