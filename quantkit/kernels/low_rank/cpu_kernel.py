"""The low-rank update on a CPU. A tile of 4 rows by 2 vectors stays in registers."""

import numpy as np

from quantkit.kernels.simd import LANES, Array, fma, kernel, load, splat, store

_WIDTH = 2 * LANES
_HEIGHT = 32  # the rows that use a panel while it is in the L1 cache


def add_low_rank(weights: Array, left: Array, right: Array, scaling: float) -> Array:
    """`weights` are float32, or bf16 as uint16. The factors and the result are float32."""
    columns = weights.shape[1]
    if padding := -columns % _WIDTH:
        weights, right = (np.pad(each, ((0, 0), (0, padding))) for each in (weights, right))
    # Each tile's part of `right` becomes contiguous. Rows that lie a power of two apart would evict each other.
    panels = np.ascontiguousarray(right.reshape(len(right), -1, _WIDTH).swapaxes(0, 1))
    _add(weights, left, panels, scaling, out := np.empty(weights.shape, np.float32))
    return np.ascontiguousarray(out[:, :columns])


@kernel
def _add(weights: Array, left: Array, panels: Array, scaling: float, out: Array) -> None:
    rows, vectors, ranks = weights.shape[0], weights.shape[1] // LANES, left.shape[1]
    for top in range(0, rows, _HEIGHT):
        for column in range(0, vectors, 2):
            for a in range(top, min(top + _HEIGHT, rows), 4):
                b, c, d = min(a + 1, rows - 1), min(a + 2, rows - 1), min(a + 3, rows - 1)
                a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0.0)
                for rank in range(ranks):
                    index = column * ranks + 2 * rank
                    first, second = load(panels, index), load(panels, index + 1)
                    a0, a1 = fma(left[a, rank], first, a0), fma(left[a, rank], second, a1)
                    b0, b1 = fma(left[b, rank], first, b0), fma(left[b, rank], second, b1)
                    c0, c1 = fma(left[c, rank], first, c0), fma(left[c, rank], second, c1)
                    d0, d1 = fma(left[d, rank], first, d0), fma(left[d, rank], second, d1)
                for row, first, second in ((a, a0, a1), (b, b0, b1), (c, c0, c1), (d, d0, d1)):
                    index = row * vectors + column
                    store(out, index, fma(scaling, first, load(weights, index)))
                    store(out, index + 1, fma(scaling, second, load(weights, index + 1)))
