"""The codebook search and the decoder on a CPU. In the search, each lane holds a different block.

An entry's cost is the sum of the costs of its two halves. A half has at most 81 patterns of levels, whose costs are put
in a table first. Entries with the same first half are tried in bundles, so each takes little more than one load.
"""

import numpy as np

from quantkit.kernels.ggml.cpu_blocks import nearest_integer, reciprocal
from quantkit.kernels.ggml.cpu_search import error_weights
from quantkit.kernels.ggml.search_settings import SMALLEST_HALF
from quantkit.kernels.iq.block_types import GROUP, HEADROOM, SHIFT, IqType
from quantkit.kernels.minifloats import to_half
from quantkit.kernels.simd import (
    LANES,
    Array,
    Lanes,
    fabs,
    fma,
    inlined,
    kernel,
    load,
    load_transposed,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    where,
)

PATTERNS, BUNDLE = 81, 4
# `state` is [STATE_ROWS, lanes]. The two tables of patterns come first, and each quantity below starts at its own row.
_STEP = 2 * PATTERNS  # one row for each sub-block
_SIGNS = _STEP + 16  # one row for each group
_ENTRY = _SIGNS + 32  # one row for each value of an entry
_SCALE, _INDEX, _D, STATE_ROWS = range(_ENTRY + GROUP, _ENTRY + GROUP + 4)


@inlined
def _estimate_steps(x: Array, w: Array, sub_size: int, factor: float, state: Array) -> Lanes:
    """Stage 1: store each sub-block's estimated step, and return the largest."""
    peak = largest = splat(0.0)
    for i in range(len(x)):
        peak = maximum(fabs(load(x, i)), peak)
    inverse = reciprocal(peak)
    for sub in range(len(x) // sub_size):
        powers = sum_w = splat(0.0)
        for i in range(sub * sub_size, (sub + 1) * sub_size):
            power = load(x, i) * inverse
            power = power * power
            power = power * power
            powers, sum_w = fma(power * power, load(w, i), powers), sum_w + load(w, i)
        step = sqrt(sqrt(sqrt(powers / sum_w))) * peak * factor
        store(state, _STEP + sub, step)
        largest = maximum(step, largest)
    return largest


@inlined
def _take_signs(x: Array, w: Array, start: int, is_even: bool) -> Lanes:
    """Stage 2: multiply a group of `x` by its signs, and return their bits."""
    product, least, cheapest, bits = splat(1.0), splat(np.inf), splat(0.0), splat(0.0)
    for j in range(GROUP):
        value = load(x, start + j)
        cost = load(w, start + j) * fabs(value)
        product = product * where(value < 0.0, -1.0, 1.0)
        cheapest, least = where(cost < least, j, cheapest), minimum(cost, least)
    flipped = where(product < 0.0, cheapest, -1.0) if is_even else splat(-1.0)
    for j in range(GROUP):
        value = load(x, start + j)
        sign = where(value < 0.0, -1.0, 1.0) * where(fabs(flipped - j) > 0.0, 1.0, -1.0)
        store(x, start + j, value * sign)
        bits += where(sign < 0.0, 1 << j, 0.0)
    return bits


@inlined
def _choose_shift(x: Array, w: Array, start: int, count: int, step: Lanes) -> Lanes:
    """Return the shift that would suit these weights better if every ternary pattern were in the codebook."""
    difference, inverse, one = splat(0.0), 1.0 / step, splat(1.0)
    for i in range(start, start + count):
        up, down = fma(load(x, i), inverse, -SHIFT), fma(load(x, i), inverse, SHIFT)
        up, down = up - nearest_integer(up, one, 0.0 - one, one), down - nearest_integer(down, one, 0.0 - one, one)
        difference = fma(up * up - down * down, load(w, i), difference)
    return where(difference > 0.0, -SHIFT, SHIFT)


@inlined
def _tabulate(
    x: Array, w: Array, start: int, size: int, levels: Array, step: Lanes, shift: Lanes, state: Array
) -> None:
    """Store the cost of each pattern of each half. A pattern's digits are its levels, the first weight's lowest."""
    for half in range(2):
        table, count = half * PATTERNS, 1
        store(state, table, splat(0.0))
        for i in range(start + half * size // 2, start + (half + 1) * size // 2):
            for digit in range(len(levels) - 1, -1, -1):
                error = load(x, i) - step * (shift + levels[digit])
                cost = error * error * load(w, i)
                for pattern in range(table, table + count):
                    store(state, pattern + digit * count, load(state, pattern) + cost)
            count *= len(levels)


@inlined
def _best_bundle(bundles: Array, state: Array) -> tuple[Lanes, Lanes]:
    """Return the least cost of any entry, and the number of its bundle."""
    least, best, number = splat(np.inf), splat(0.0), splat(0.0)
    for i in range(len(bundles)):
        bundle = bundles[i]
        a = minimum(load(state, bundle[1]), load(state, bundle[2]))
        b = minimum(load(state, bundle[3]), load(state, bundle[4]))
        cost = minimum(a, b) + load(state, bundle[0])
        best, least, number = where(cost < least, number, best), minimum(cost, least), number + 1.0
    return least, best


@inlined
def _fetch_entries(bundles: Array, entries: Array, best: Lanes, state: Array) -> None:
    """Store the index and the values of the best entry in each lane's bundle."""
    store(state, _INDEX, best)
    for lane in range(LANES):
        bundle, chosen = bundles[int(state[_INDEX, lane])], 1
        for member in range(2, 1 + BUNDLE):
            chosen = member if state[bundle[member], lane] < state[bundle[chosen], lane] else chosen
        state[_INDEX, lane] = index = bundle[chosen + BUNDLE]
        for j in range(entries.shape[1]):
            state[_ENTRY + j, lane] = entries[index, j]


@kernel
def search(
    values: Array,
    importance: Array,
    kind: IqType,
    factor: float,
    emphasis: float,
    gain: float,
    levels: Array,
    bundles: Array,
    entries: Array,
    x: Array,
    w: Array,
    state: Array,
    is_d_given: bool,
    d: Array,
    records: Array,
) -> None:
    """Fill `records`, uint16 [blocks, groups, 4], except for their d, and unless it is given, float32 `d`.

    `values` and `importance` are [blocks, block size]. A row of `bundles` has the rows in `state` of a first half and
    of four second halves, and then the indices of those four entries.
    """
    size, one = kind.entry_size, splat(1.0)
    for first in range(0, len(values), LANES):
        lanes = min(LANES, len(values) - first)
        load_transposed(values, first, x)
        load_transposed(importance, first, w)
        nan_flag = error_weights(x, w, True, emphasis)
        largest = _estimate_steps(x, w, kind.sub_size, factor, state)
        store(state, _D, to_half(maximum(largest * (HEADROOM / kind.unit / (2 * kind.scale_high + 1)), SMALLEST_HALF)))
        for lane in range(lanes if is_d_given else 0):
            state[_D, lane] = d[first + lane]
        inverse = reciprocal(load(state, _D) * kind.unit)
        for i in range(len(x)):
            store(x, i, load(x, i) * inverse)
        for group in range(len(x) // GROUP if kind.sign_bits else 0):
            store(state, _SIGNS + group, _take_signs(x, w, group * GROUP, kind.sign_bits < GROUP))

        xx = xq = qq = shift = splat(0.0)
        span = max(kind.window, 1)
        for sub in range(len(x) // kind.sub_size):  # stage 3, whose last trial repeats the best and records it
            lowest = (load(state, _STEP + sub) * inverse - span) * 0.5
            lowest = best_s = nearest_integer(lowest, one, splat(0.0), splat(kind.scale_high + 1 - span))
            best = splat(np.inf)
            for trial in range(kind.window + 1):
                s = lowest + trial if trial < kind.window else best_s
                step, cost = fma(s, 2.0, 1.0), splat(0.0)
                for start in range(sub * kind.sub_size, (sub + 1) * kind.sub_size, size):
                    if kind.shift_size and start % kind.shift_size == 0:
                        shift = _choose_shift(x, w, start, kind.shift_size, step)
                    _tabulate(x, w, start, size, levels, step, shift, state)
                    least, bundle = _best_bundle(bundles, state)
                    cost += least
                    if trial < kind.window:
                        continue
                    _fetch_entries(bundles, entries, bundle, state)
                    for j in range(size):
                        value, q = load(x, start + j), step * (load(state, _ENTRY + j) + shift)
                        wx, wq = value * load(w, start + j), q * load(w, start + j)
                        xx, xq, qq = fma(wx, value, xx), fma(wx, q, xq), fma(wq, q, qq)
                    group = start // GROUP
                    signs = load(state, _SIGNS + group) if kind.sign_bits else where(shift < 0.0, 1.0, 0.0)
                    store(state, _SCALE, fma(s, 256.0, signs))
                    for lane in range(lanes):
                        records[first + lane, group, start % GROUP // size] = state[_INDEX, lane]
                        records[first + lane, group, 2] = state[_SCALE, lane]
                best_s, best = where(cost < best, s, best_s), minimum(cost, best)

        fit = xq / qq  # stage 4
        store(state, _D, fma(load(state, _D), fit * fma(1.0 - fit * xq * reciprocal(xx), gain, 1.0), nan_flag))
        for lane in range(0 if is_d_given else lanes):
            d[first + lane] = state[_D, lane]


@kernel
def dequantize(records: Array, d: Array, kind: IqType, entries: Array, signs: Array, out: Array) -> None:
    """`records` are uint16 [blocks, groups, 4], and `out` is [blocks, groups, 8]. `signs` has a row for each byte."""
    scale_mask, sign_mask = -kind.sub_size // GROUP, -max(kind.shift_size, GROUP) // GROUP
    for block in range(len(records)):
        for group in range(records.shape[1]):
            step = d[block] * np.float32(kind.unit * (2 * (records[block, group & scale_mask, 2] >> 8) + 1))
            byte = records[block, group & sign_mask, 2] & 255
            first, second = records[block, group, 0], records[block, group, 1]
            if kind.shift_size:
                for j in range(GROUP):
                    out[block, group, j] = step * (entries[first, j] + np.float32(-SHIFT if byte else SHIFT))
            elif kind.entry_size == GROUP:
                for j in range(GROUP):
                    out[block, group, j] = step * entries[first, j] * signs[byte, j]
            else:
                for j in range(4):
                    out[block, group, j] = step * entries[first, j] * signs[byte, j]
                    out[block, group, j + 4] = step * entries[second, j] * signs[byte, j + 4]
