"""ggml's IQ1, IQ2 and IQ3 types as data: their codebooks, where they store their bits, and how they are searched.

A super-block of 256 weights has a float16 d, and each of its sub-blocks an integer s. A group of 8 weights is
d·unit·(2s + 1) times one codebook entry of 8 values, or two of 4. IQ2 and IQ3 entries are magnitudes, to which the
group adds signs. IQ1 entries are ternary, and are shifted up or down by 1/8. All of this is exact in float32.

The kernels hold a group unpacked, as a record of 8 bytes. Its fields start at the bits below. A field that several
groups share is read from the first of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from quantkit.kernels.ggml.grids import Field, Piece

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

BLOCK, GROUP = 256, 8
STRIP = 32
"""The columns that GPTQ rounds at once: whole sub-blocks in every type, so that s can be chosen with the entries."""
SHIFT = 0.125
_INDEX, _SECOND_INDEX, _SIGNS, _SCALE, _D = 0, 16, 32, 40, 48

HEADROOM = 1.2
"""d is chosen so that the largest s gives this multiple of the largest estimated step in the super-block."""
GAIN = 0.5
"""The share of the shrinkage of least squares that stage 4 gives back."""
EMPHASIS = {False: 0.1, True: 0.05}
"""The emphasis on large weights, without and with importance."""


class IqType(NamedTuple):
    entry_size: int
    sub_size: int
    scale_high: int  # the largest s
    unit: float
    sign_bits: int  # with 7, the eighth sign makes the count of negative weights even
    shift_size: int  # the weights that share the direction of IQ1's shift, or 0
    window: int  # how many values of s around its estimate the search tries
    stretch: float  # a sub-block's estimated step: this many times its 8-norm, over that of the codebook


IQ_TYPES = {
    "IQ1_S": IqType(8, 32, 7, 1.0, 0, 32, 3, 0.85),
    "IQ1_M": IqType(8, 16, 7, 1.0, 0, 8, 3, 0.85),
    "IQ2_XXS": IqType(8, 32, 15, 0.125, 7, 0, 6, 1.0),
    "IQ2_XS": IqType(8, 16, 15, 0.125, 7, 0, 6, 1.0),
    "IQ2_S": IqType(8, 16, 15, 0.125, 8, 0, 6, 1.0),
    "IQ3_XXS": IqType(4, 32, 15, 0.25, 7, 0, 6, 1.15),
    "IQ3_S": IqType(4, 32, 15, 1.0, 8, 0, 6, 1.15),
}


@cache
def codebook(name: str) -> NDArray[np.float32]:
    """Return the entries as float32 [entries, entry size], from the `gguf` package."""
    from gguf import quants

    kind = getattr(quants, "IQ1_S" if name == "IQ1_M" else name)
    kind.init_grid()
    entries: NDArray[np.float32] = kind.grid.reshape(kind.grid_shape).astype("float32")
    return entries


@cache
def step_factor(name: str) -> float:
    """Return the factor from a sub-block's 8-norm, taken as a mean, to its estimated step."""
    return IQ_TYPES[name].stretch / float((codebook(name).astype("float64") ** 8).mean() ** 0.125)


_Run = tuple[int, int, int, Callable[[int], int]]
"""Some bits of a field: how many times a block has them, their first bit in a record, their count, and a function from
the number of the occurrence to its first bit in the block."""

_D_FIRST: _Run = 1, _D, 16, lambda _: 0
_RUNS: dict[str, list[_Run]] = {
    "IQ1_S": [
        _D_FIRST,
        (32, _INDEX, 8, lambda i: 16 + 8 * i),
        (32, _INDEX + 8, 3, lambda i: 272 + i // 4 * 16 + i % 4 * 3),
        (8, _SCALE, 3, lambda i: 284 + 16 * i),
        (8, _SIGNS, 1, lambda i: 287 + 16 * i),
    ],
    "IQ1_M": [
        (32, _INDEX, 8, lambda i: 8 * i),
        (32, _INDEX + 8, 3, lambda i: 256 + 4 * i),
        (32, _SIGNS, 1, lambda i: 259 + 4 * i),
        (16, _SCALE, 3, lambda i: 384 + i // 4 * 16 + i % 4 * 3),
        (1, _D, 4, lambda _: 396),
        (1, _D + 4, 4, lambda _: 412),
        (1, _D + 8, 4, lambda _: 428),
        (1, _D + 12, 4, lambda _: 444),
    ],
    "IQ2_XXS": [
        _D_FIRST,
        (32, _INDEX, 8, lambda i: 16 + i // 4 * 64 + i % 4 * 8),
        (32, _SIGNS, 7, lambda i: 48 + i // 4 * 64 + i % 4 * 7),
        (8, _SCALE, 4, lambda i: 76 + 64 * i),
    ],
    "IQ2_XS": [
        _D_FIRST,
        (32, _INDEX, 9, lambda i: 16 + 16 * i),
        (32, _SIGNS, 7, lambda i: 25 + 16 * i),
        (16, _SCALE, 4, lambda i: 528 + 4 * i),
    ],
    "IQ2_S": [
        _D_FIRST,
        (32, _INDEX, 8, lambda i: 16 + 8 * i),
        (32, _SIGNS, 8, lambda i: 272 + 8 * i),
        (32, _INDEX + 8, 2, lambda i: 528 + 2 * i),
        (16, _SCALE, 4, lambda i: 592 + 4 * i),
    ],
    "IQ3_XXS": [
        _D_FIRST,
        (32, _INDEX, 8, lambda i: 16 + 16 * i),
        (32, _SECOND_INDEX, 8, lambda i: 24 + 16 * i),
        (32, _SIGNS, 7, lambda i: 528 + i // 4 * 32 + i % 4 * 7),
        (8, _SCALE, 4, lambda i: 556 + 32 * i),
    ],
    "IQ3_S": [
        _D_FIRST,
        (32, _INDEX, 8, lambda i: 16 + 16 * i),
        (32, _SECOND_INDEX, 8, lambda i: 24 + 16 * i),
        (32, _INDEX + 8, 1, lambda i: 528 + 2 * i),
        (32, _SECOND_INDEX + 8, 1, lambda i: 529 + 2 * i),
        (32, _SIGNS, 8, lambda i: 592 + 8 * i),
        (8, _SCALE, 4, lambda i: 848 + 4 * i),
    ],
}


@cache
def layout(name: str) -> Field:
    """Return the bit layout of a block. Its items are the 256 bytes of the block's records."""
    return Field(
        tuple(
            piece
            for times, first_bit, count, place in _RUNS[name]
            for i in range(times)
            for piece in _pieces(8 * BLOCK // times * i + first_bit, place(i), count)
        )
    )


def _pieces(source: int, target: int, count: int) -> Iterator[Piece]:
    """Cut a run of bits wherever it crosses from one byte to the next, on either side."""
    while count:
        taken = min(count, 8 - source % 8, 8 - target % 8)
        yield Piece(*divmod(source, 8), *divmod(target, 8), 2**taken - 1)
        source, target, count = source + taken, target + taken, count - taken
