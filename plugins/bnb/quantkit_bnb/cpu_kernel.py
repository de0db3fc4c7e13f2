"""Decode 4-bit blocks on a CPU."""

from quantkit.api.simd import Array, kernel, load, store, to_dtype


@kernel
def decode(codes: Array, absmax: Array, levels: Array, rounding: int, table: Array, out: Array) -> None:
    """`codes` and `out` have a row for each block. A block has only 16 values, which are computed into `table`."""
    for block in range(len(absmax)):
        store(table, 0, to_dtype(load(levels, 0) * absmax[block], rounding))
        for index in range(codes.shape[1]):
            out[block, 2 * index] = table[codes[block, index] >> 4]
            out[block, 2 * index + 1] = table[codes[block, index] & 15]
