"""The block types as data: the values that each can hold, and where their bits lie.

In every type a weight is d·s·level(code) − dmin·m. A block has two float16 factors, d and dmin, and each group
of weights in it has two integer multipliers, s and m. Types whose block is a single group store no multipliers:
both are 1. Every product above is exact in float32, so only the subtraction rounds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What the codes of the nonlinear types stand for. In the other types a code is its own level."""


class Grid(NamedTuple):
    size: int
    """Weights in a block."""
    group_size: int
    low: int
    high: int
    """The smallest and the largest code."""
    scale_low: int = 1
    scale_high: int = 1
    """The range of s, and of m where there is one."""
    affine: bool = False
    """Without it, dmin is 0."""
    nonlinear: bool = False

    @property
    def groups(self) -> int:
        return self.size // self.group_size


class Piece(NamedTuple):
    """Adjacent bits of one code or multiplier, and their place in the block."""

    item: int
    item_shift: int
    byte: int
    byte_shift: int
    mask: int


class Field(NamedTuple):
    """Where a block keeps its codes, or its multipliers (every s, then every m). Each is stored plus `bias`."""

    pieces: tuple[Piece, ...] = ()
    bias: int = 0


class BlockType(NamedTuple):
    grid: Grid
    nbytes: int
    d_at: int
    """The first byte of d. In affine types dmin follows it, negated if the block is a single group."""
    codes: Field
    multipliers: Field = Field()
    plain_rule: bool = False
    """Whether ggml encodes it without a search, so that there are bytes to match."""


def _plane(first_byte: int, bits: int, run: int, items: int = 256, item_shift: int = 0) -> tuple[Piece, ...]:
    """`bits` bits of each item. Runs of items lie over the same bytes, each above the last, until those are full."""
    layers = 8 // bits
    return tuple(
        Piece(i, item_shift, first_byte + i // (run * layers) * run + i % run, i // run % layers * bits, 2**bits - 1)
        for i in range(items)
    )


def _six_bit_multipliers(first_byte: int) -> Field:
    """Groups 0 to 3 take a byte each for s and for m. Groups 4 to 7 take its top two bits and a nibble."""
    pieces = []
    for which in range(2):
        for group in range(4):
            item, byte = 8 * which + group, first_byte + 4 * which + group
            pieces.append(Piece(item, 0, byte, 0, 63))
            pieces.append(Piece(item + 4, 0, first_byte + 8 + group, 4 * which, 15))
            pieces.append(Piece(item + 4, 4, byte, 6, 3))
    return Field(tuple(pieces))


def _five_bit_codes(first_byte: int, bias: int) -> Field:
    return Field(_plane(first_byte + 4, 4, 16, 32) + _plane(first_byte, 1, 1, 32, 4), bias)


BLOCK_TYPES = {
    "Q8_0": BlockType(Grid(32, 32, -127, 127), 34, 0, Field(_plane(2, 8, 1, 32)), plain_rule=True),
    "Q4_0": BlockType(Grid(32, 32, -8, 7), 18, 0, Field(_plane(2, 4, 16, 32), 8), plain_rule=True),
    "Q4_1": BlockType(Grid(32, 32, 0, 15, affine=True), 20, 0, Field(_plane(4, 4, 16, 32)), plain_rule=True),
    "Q5_0": BlockType(Grid(32, 32, -16, 15), 22, 0, _five_bit_codes(2, 16), plain_rule=True),
    "Q5_1": BlockType(Grid(32, 32, 0, 31, affine=True), 24, 0, _five_bit_codes(4, 0), plain_rule=True),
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
    "Q4_K": BlockType(
        Grid(256, 32, 0, 15, 0, 63, affine=True), 144, 0, Field(_plane(16, 4, 32)), _six_bit_multipliers(4)
    ),
    "Q5_K": BlockType(
        Grid(256, 32, 0, 31, 0, 63, affine=True),
        176,
        0,
        Field(_plane(48, 4, 32) + _plane(16, 1, 32, item_shift=4)),
        _six_bit_multipliers(4),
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
    """Everything in the blocks of a matrix but their codes. `grids` says what the numbers mean."""

    type: str
    factors: Tensor
    """d and dmin, float32 [rows × blocks in a row, 2]. Packing rounds them to float16."""
    multipliers: Tensor
    """s and m, int8 [rows × blocks in a row, 2, groups]."""
    plain: bool = False
    """Whether they come from ggml's rule without a search, whose way of rounding then applies too."""

    @property
    def grid(self) -> Grid:
        return BLOCK_TYPES[self.type].grid

    def steps_and_offsets(self, rows: int) -> tuple[Tensor, Tensor]:
        """Float32 [rows, groups in a row], twice: a weight decodes to exactly step × level − offset."""
        products = self.factors.half().float()[:, :, None] * self.multipliers
        return products[:, 0].reshape(rows, -1), products[:, 1].reshape(rows, -1)
