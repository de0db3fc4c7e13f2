"""ggml's block types as data: the values that each type can hold, and where it stores their bits.

In every type a weight is d·s·level(code) − dmin·m. A super-block has two float16 scales, d and dmin (`dm`), and each of
its sub-blocks has an integer scale s and an integer min m (`scales_mins`). A type with blocks of 32 counts as one
sub-block whose s and m are 1 and are not stored. The multiplications are exact in float32; only the subtraction rounds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""The codebook of the nonlinear types, IQ4_NL and IQ4_XS. In the other types a code is its own level."""


class Grid(NamedTuple):
    """The sizes and integer ranges of a block type."""

    size: int  # weights in a block or super-block
    sub_size: int  # weights in a sub-block
    low: int  # the smallest code
    high: int  # the largest code
    scale_low: int = 1  # the smallest s or m
    scale_high: int = 1  # the largest s or m
    affine: bool = False  # whether the type has mins; otherwise dmin is 0
    nonlinear: bool = False  # whether the codes index `LEVELS`

    @property
    def sub_blocks(self) -> int:
        return self.size // self.sub_size


class Piece(NamedTuple):
    """Adjacent bits of one item (a code, scale or min), and their position in the block."""

    item: int
    item_shift: int
    byte: int
    byte_shift: int
    mask: int


class Field(NamedTuple):
    """The bit layout of a block's codes, or of all its scales and then all its mins. Items are stored plus `bias`."""

    pieces: tuple[Piece, ...] = ()
    bias: int = 0


class BlockType(NamedTuple):
    grid: Grid
    nbytes: int
    d_offset: int
    """The byte offset of d. In affine types dmin follows it; Q4_1 and Q5_1 store −dmin."""
    codes: Field
    scales_mins: Field = Field()
    legacy: bool = False
    """Whether ggml encodes the type without a search, so that our bytes can match ggml's."""


def _plane(first_byte: int, bits: int, run: int, items: int = 256, item_shift: int = 0) -> tuple[Piece, ...]:
    """Lay out `bits` bits of each item. Each `run` items share their bytes with the next, lowest bits first."""
    layers = 8 // bits
    return tuple(
        Piece(i, item_shift, first_byte + i // (run * layers) * run + i % run, i // run % layers * bits, 2**bits - 1)
        for i in range(items)
    )


def _six_bit_scales(first_byte: int) -> Field:
    """Sub-blocks 0 to 3 use 6 bits of a byte for each s and m. Sub-blocks 4 to 7 use the 2 spare bits and a nibble."""
    pieces = []
    for is_min in range(2):
        for sub in range(4):
            item, byte = 8 * is_min + sub, first_byte + 4 * is_min + sub
            pieces.append(Piece(item, 0, byte, 0, 63))
            pieces.append(Piece(item + 4, 0, first_byte + 8 + sub, 4 * is_min, 15))
            pieces.append(Piece(item + 4, 4, byte, 6, 3))
    return Field(tuple(pieces))


def _five_bit_codes(first_byte: int, bias: int) -> Field:
    return Field(_plane(first_byte + 4, 4, 16, 32) + _plane(first_byte, 1, 1, 32, 4), bias)


BLOCK_TYPES = {
    "Q8_0": BlockType(Grid(32, 32, -127, 127), 34, 0, Field(_plane(2, 8, 1, 32)), legacy=True),
    "Q4_0": BlockType(Grid(32, 32, -8, 7), 18, 0, Field(_plane(2, 4, 16, 32), 8), legacy=True),
    "Q4_1": BlockType(Grid(32, 32, 0, 15, affine=True), 20, 0, Field(_plane(4, 4, 16, 32)), legacy=True),
    "Q5_0": BlockType(Grid(32, 32, -16, 15), 22, 0, _five_bit_codes(2, 16), legacy=True),
    "Q5_1": BlockType(Grid(32, 32, 0, 31, affine=True), 24, 0, _five_bit_codes(4, 0), legacy=True),
    "Q2_K": BlockType(
        Grid(256, 16, 0, 3, 0, 15, affine=True), 84, 80, Field(_plane(16, 2, 32)), Field(_plane(0, 4, 16, 32))
    ),
    "Q3_K": BlockType(
        Grid(256, 16, -4, 3, -32, 31),
        110,
        108,
        Field(_plane(32, 2, 32) + _plane(0, 1, 32, item_shift=2), 4),
        Field(_plane(96, 4, 8, 16) + _plane(104, 2, 4, 16, 4), 32),
    ),
    "Q4_K": BlockType(Grid(256, 32, 0, 15, 0, 63, affine=True), 144, 0, Field(_plane(16, 4, 32)), _six_bit_scales(4)),
    "Q5_K": BlockType(
        Grid(256, 32, 0, 31, 0, 63, affine=True),
        176,
        0,
        Field(_plane(48, 4, 32) + _plane(16, 1, 32, item_shift=4)),
        _six_bit_scales(4),
    ),
    "Q6_K": BlockType(
        Grid(256, 16, -32, 31, -128, 127),
        210,
        208,
        Field(_plane(0, 4, 64) + _plane(128, 2, 32, item_shift=4), 32),
        Field(_plane(192, 8, 1, 16)),
    ),
    "IQ4_NL": BlockType(Grid(32, 32, 0, 15, nonlinear=True), 18, 0, Field(_plane(2, 4, 16, 32))),
    "IQ4_XS": BlockType(
        Grid(256, 32, 0, 15, -32, 31, nonlinear=True),
        136,
        0,
        Field(_plane(8, 4, 16)),
        Field(_plane(4, 4, 1, 8) + _plane(2, 2, 1, 8, 4), 32),
    ),
}


class Scales(NamedTuple):
    """The scales and mins of all blocks of a matrix: everything that is stored besides the codes."""

    type: str
    dm: Tensor
    """d and dmin, float32 [rows × blocks in a row, 2]. Packing rounds them to float16."""
    scales_mins: Tensor
    """s and m, int8 [rows × blocks in a row, 2, sub-blocks]."""
    legacy_rule: bool = False
    """Whether the scales come from ggml's legacy rule, in which case the codes are rounded as ggml rounds them."""

    @property
    def grid(self) -> Grid:
        return BLOCK_TYPES[self.type].grid

    def steps_and_offsets(self, rows: int) -> tuple[Tensor, Tensor]:
        """Return two float32 [rows, sub-blocks in a row]. A weight decodes to exactly step × level − offset."""
        scaled = self.dm.half().float()[:, :, None] * self.scales_mins
        return scaled[:, 0].reshape(rows, -1), scaled[:, 1].reshape(rows, -1)
