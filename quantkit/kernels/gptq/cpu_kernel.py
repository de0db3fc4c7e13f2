"""GPTQ's inner loop in numba. It takes the arguments of the reference, as numpy arrays."""

import numpy as np

from quantkit.kernels.simd import LANES, Array, Lanes, fabs, fma, inlined, kernel, load, splat, store, where

_VECTORS = 4  # independent sums, which hide the latency of a multiply-add
_ROWS = _VECTORS * LANES  # that are taken through the whole block together


@inlined
def _nearest(scaled: Lanes, levels: Array, edges: Array) -> tuple[Lanes, Lanes]:
    """Return the nearest level and its index. Comparing 16 values with every edge is faster than a search for each."""
    level, index = splat(levels[0]), splat(0.0)
    for i in range(len(edges)):
        above = scaled > edges[i]
        level, index = where(above, levels[i + 1], level), where(above, i + 1, index)
    return level, index


@kernel
def quantize_block(
    targets: Array,
    weights: Array,
    scales: Array,
    updates: Array,
    levels: Array,
    edges: Array,
    indices: Array,
    errors: Array,
) -> None:
    """The number of rows is a multiple of `_ROWS`, and `errors` is float32 scratch of [columns, `_ROWS`]."""
    columns, vectors = len(targets), targets.shape[1] // LANES
    for first in range(0, vectors, _VECTORS):
        for k in range(columns):
            at = k * vectors + first
            a, b, c, d = load(targets, at), load(targets, at + 1), load(targets, at + 2), load(targets, at + 3)
            for j in range(k):
                update, earlier = updates[k, j], j * _VECTORS
                a, b = fma(load(errors, earlier), update, a), fma(load(errors, earlier + 1), update, b)
                c, d = fma(load(errors, earlier + 2), update, c), fma(load(errors, earlier + 3), update, d)
            for i in range(_VECTORS):
                scale, target = load(scales, at + i), a if i == 0 else b if i == 1 else c if i == 2 else d
                level, index = _nearest(target * where(fabs(scale) > 0.0, 1.0 / scale, 0.0), levels, edges)
                error = load(weights, at + i) - level * scale
                store(errors, k * _VECTORS + i, error)
                store(weights, at + i, error)
                store(indices, at + i, index)


def launch(
    targets: Array, weights: Array, scales: Array, updates: Array, levels: Array, edges: Array, indices: Array
) -> None:
    columns, rows = targets.shape
    if missing := -rows % _ROWS:
        padded = [np.pad(each, ((0, 0), (0, missing))) for each in (targets, weights, scales, indices)]
        launch(padded[0], padded[1], padded[2], updates, levels, edges, padded[3])
        weights[:], indices[:] = padded[1][:, :rows], padded[3][:, :rows]
        return
    errors = np.empty((columns, _ROWS), np.float32)
    quantize_block(targets, weights, scales, np.ascontiguousarray(updates), levels, edges, indices, errors)
