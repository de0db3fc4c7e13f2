"""Run the numba kernels on numpy arrays, without torch. `values` are contiguous float32 or bf16."""

from functools import cache

import numpy as np

from quantkit.kernels.arrays import as_float32
from quantkit.kernels.ggml import cpu_blocks
from quantkit.kernels.ggml.cpu_arrays import Array, field_runs, scratch
from quantkit.kernels.iq import block_types, cpu_kernels
from quantkit.kernels.iq.block_types import BLOCK, GROUP, IQ_TYPES, IqType, codebook, layout, step_factor


def encode(name: str, values: Array, importance: Array | None, out: Array) -> tuple[float, float]:
    """Encode into uint8 `out`. Return the sums of squared errors and of squared values."""
    records, errors = np.empty(values.shape, np.uint8), np.empty(values.shape, np.float32)
    search(name, IQ_TYPES[name], values := as_float32(values), importance, None, records)
    pack(name, records, out)
    dequantize(name, records.reshape(-1, BLOCK), errors)
    with np.errstate(all="ignore"):
        errors -= values
        return float(np.square(errors, errors).sum()), float(np.square(values, errors).sum())


def search(name: str, kind: IqType, values: Array, importance: Array | None, d: Array | None, records: Array) -> None:
    """Fill `records`. If `d` is given, each row is one block, whatever its length."""
    size = BLOCK if d is None else values.shape[1]
    blocks, words = values.reshape(-1, size), records.view(np.uint16).reshape(-1, size // GROUP, 4)
    columns = np.ones((1, size), np.float32) if importance is None else importance.reshape(-1, size)
    settings = kind, step_factor(name), block_types.EMPHASIS[importance is not None], block_types.GAIN
    work = scratch(size), scratch(size), scratch(cpu_kernels.STATE_ROWS)
    scales = np.empty(len(blocks), np.float32) if d is None else d.astype(np.float32)
    cpu_kernels.search(blocks, columns, *settings, *_tables(name), codebook(name), *work, d is not None, scales, words)
    with np.errstate(over="ignore", invalid="ignore"):
        words.view(np.float16)[:, 0, 3] = scales


def pack(name: str, records: Array, out: Array) -> None:
    items = records.view(np.int8).reshape(-1, BLOCK)
    out.fill(0)
    cpu_blocks.pack_field(items, field_runs(layout(name)), 0, out.reshape(len(items), -1))


def decode(name: str, stored: Array, out: Array) -> None:
    records = np.empty((out.size // BLOCK, BLOCK), np.int8)
    cpu_blocks.unpack_field(stored.reshape(len(records), -1), field_runs(layout(name)), 0, records)
    dequantize(name, records, out)


def dequantize(name: str, records: Array, out: Array) -> None:
    """Each row of `records` is one block."""
    kind, words = IQ_TYPES[name], records.view(np.uint16).reshape(len(records), -1, 4)
    d = words.view(np.float16)[:, 0, 3].astype(np.float32)
    cpu_kernels.dequantize(words, d, kind, codebook(name), _signs(kind.sign_bits), out.reshape(len(d), -1, GROUP))


@cache
def _tables(name: str) -> tuple[Array, Array]:
    """Return the codebook's levels, and its entries in bundles. A short bundle repeats its members."""
    entries = codebook(name)
    digits = (levels := np.unique(entries)).searchsorted(entries).reshape(len(entries), 2, -1)
    halves = digits @ len(levels) ** np.arange(digits.shape[2]) + (0, cpu_kernels.PATTERNS)
    bundles = []
    for first in np.unique(halves[:, 0]):
        members = np.flatnonzero(halves[:, 0] == first)
        for bundle in np.resize(members, (-(-len(members) // cpu_kernels.BUNDLE), cpu_kernels.BUNDLE)):
            bundles.append([first, *halves[bundle, 1], *bundle])
    return levels, np.array(bundles, np.uint16)


@cache
def _signs(sign_bits: int) -> Array:
    bits = np.arange(256)[:, None] >> np.arange(GROUP) & 1
    if sign_bits < GROUP:
        bits[:, -1] = bits[:, :-1].sum(1) % 2
    return (1 - 2 * bits).astype(np.float32)
