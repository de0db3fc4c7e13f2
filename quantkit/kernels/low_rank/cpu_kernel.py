"""The low-rank update on a CPU. A tile of 4 rows by 2 vectors stays in registers."""

import numpy as np

from quantkit.kernels.simd import LANES, Array, fma, kernel, load, splat, store

_WIDTH = 2 * LANES


def add_low_rank(weights: Array, left: Array, right: Array, scaling: float) -> Array:
    """`weights` are float32, or bf16 as uint16. The factors and the result are float32."""
    columns = weights.shape[1]
    if padding := -columns % _WIDTH:
        weights, right = (np.pad(each, ((0, 0), (0, padding))) for each in (weights, right))
    out, panel = np.empty(weights.shape, np.float32), np.empty((len(right), _WIDTH), np.float32)
    _add(weights, left, right, scaling, panel, out)
    return np.ascontiguousarray(out[:, :columns])


@kernel
def _add(weights: Array, left: Array, right: Array, scaling: float, panel: Array, out: Array) -> None:
    rows, vectors = weights.shape[0], weights.shape[1] // LANES
    for top in range(0, rows, 32):
        for column in range(0, vectors, 2):
            for rank in range(len(right)):  # rows of `right` that lie a power of two apart would evict each other
                store(panel, 2 * rank, load(right, rank * vectors + column))
                store(panel, 2 * rank + 1, load(right, rank * vectors + column + 1))
            for a in range(top, min(top + 32, rows), 4):
                b, c, d = min(a + 1, rows - 1), min(a + 2, rows - 1), min(a + 3, rows - 1)
                a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0.0)
                for rank in range(len(right)):
                    first, second = load(panel, 2 * rank), load(panel, 2 * rank + 1)
                    a0, a1 = fma(left[a, rank], first, a0), fma(left[a, rank], second, a1)
                    b0, b1 = fma(left[b, rank], first, b0), fma(left[b, rank], second, b1)
                    c0, c1 = fma(left[c, rank], first, c0), fma(left[c, rank], second, c1)
                    d0, d1 = fma(left[d, rank], first, d0), fma(left[d, rank], second, d1)
                for row, first, second in ((a, a0, a1), (b, b0, b1), (c, c0, c1), (d, d0, d1)):
                    index = row * vectors + column
                    store(out, index, fma(scaling, first, load(weights, index)))
                    store(out, index + 1, fma(scaling, second, load(weights, index + 1)))
